"""The large-batch tilings of GPUs that have no wgmma. Whichever GPU is here runs them, as if it had none."""

from dataclasses import replace

import pytest
import torch
from random_weights import WEIGHT_ONLY, random_weight
from support import A100, assert_rows_close, on, target

import infiniops
from infiniops.backend import Call, Gemm
from infiniops.backend.tuning import trial
from infiniops.device import Device, describe_device


@on([target("cupy", "cuda")])
@pytest.mark.parametrize("scheme", ["w4a16", *WEIGHT_ONLY])
@pytest.mark.parametrize(("dtype", "most_kilobytes"), [(torch.bfloat16, 227), (torch.float16, 99)], ids=str)
@pytest.mark.parametrize("k", [2328, 8328])
def test_each_large_batch_tiling_is_right(monkeypatch, device, scheme, dtype, most_kilobytes, k):
    gpu = describe_device(torch.device(device, 0))
    gpu = replace(gpu, name="without wgmma", shared_memory=min(gpu.shared_memory, 1024 * most_kilobytes))
    monkeypatch.setattr("infiniops.runtime.operator.describe_device", lambda device: gpu)
    monkeypatch.setattr(Device, "has_wgmma", False)
    x, weight = torch.randn(700, k, device=device).to(dtype), random_weight(scheme, 4600, k, device).prepack()
    bias = torch.randn(4600, device=device)
    exact = x.double() @ weight.dequantize(torch.float64).T + bias
    for index in range(7):  # Any candidates after these are the tilings of small batches.
        with trial(index):
            assert_rows_close(infiniops.linear(x, weight, bias, x.new_full(exact.shape, torch.nan)), exact)


@pytest.mark.parametrize(("m", "tile"), [(32, (32, 48)), (64, (32, 96)), (256, (64, 192)), (4096, (128, 256))])
def test_a_larger_batch_takes_a_larger_tile(m, tile):
    tilings = pytest.importorskip("infiniops_backends.cupy.gemm.mixed_input_tilings")
    call = Call("linear_w4", A100, torch.bfloat16, m, Gemm(5120, 4096), "mma_fragments")
    [tiling] = tilings.choose_tilings(call, m, gathering=False, scheme="w4a16")
    assert (tiling.tokens, tiling.outputs) == tile
