import pickle
from dataclasses import replace

import pytest
import torch
from support import CPU, DEFAULT_DISPATCH, H100

import infiniops
from infiniops import W4Weight
from infiniops.runtime.discovery import load_backends


@pytest.mark.parametrize(("group_size", "groups"), [(32, 4), (48, 3), (128, 1), (-1, 1)])
def test_a_weight_is_code_minus_zero_times_scale(group_size, groups):
    codes, scales, zeros = torch.randint(16, (5, 100)), torch.rand(5, groups), torch.randint(16, (5, groups))
    group = torch.arange(100) // (100 if group_size == -1 else group_size)
    weight = W4Weight.from_codes(codes, scales, zeros, group_size=group_size)
    assert (weight.shape, weight.layout) == ((5, 100), "plain")
    assert torch.equal(weight.dequantize(), (codes - zeros[:, group]) * scales[:, group])
    symmetric = W4Weight.from_codes(codes, scales, group_size=group_size)
    assert torch.equal(symmetric.dequantize(), (codes - 8) * scales[:, group])


@DEFAULT_DISPATCH
def test_a_group_longer_than_the_row_is_the_row(device):
    original, x = torch.randn(5, 100, device=device), torch.randn(40, 100, device=device).half()
    rows, huge = (W4Weight.quantize(original, size).prepack() for size in (-1, 2**31 - 16))
    assert torch.equal(infiniops.linear_w4(x, huge), infiniops.linear_w4(x, rows))
    with pytest.raises(ValueError, match=r"below 2\^31"):
        W4Weight.quantize(original, 2**64)


@pytest.mark.parametrize("symmetric", [False, True])
def test_quantize_is_within_half_a_step(symmetric):
    original = torch.randn(9, 576) * torch.logspace(-3, 3, 9)[:, None]
    original[0], original[1], original[2] = 0, 5, original[2].abs() + 1
    weight = W4Weight.quantize(original, symmetric=symmetric)
    steps = weight.scales.repeat_interleave(128, dim=1)[:, :576]
    assert ((weight.dequantize() - original).abs() <= 0.5001 * steps).all()
    assert (steps <= original.abs().amax(dim=1, keepdim=True) / 7.49 + 1e-37).all()


def packed_in_every_layout(plain):
    """Each layout, with the weight in it. A GPU's layouts pack CPU tensors too."""
    registries = [registry for hardware in (CPU, H100) for registry in load_backends(hardware).values()]
    layouts = {layout.name: layout for registry in registries for layout in registry.layouts}
    assert {"cpu_panels", "mma_fragments", "triton_words"} <= set(layouts)
    for name, layout in layouts.items():
        codes, scales, zeros = (tensor.contiguous() for tensor in layout.pack(plain.stored))
        yield layout, replace(plain, codes=codes, scales=scales, zeros=zeros, layout=name)


@pytest.mark.parametrize("group_size", [16, 32, 48, 128, -1])
@pytest.mark.parametrize("shape", [(64, 256), (1, 1), (17, 100), (130, 576), (0, 32), (3, 0)])
def test_packing_loses_nothing(shape, group_size):
    plain = W4Weight.quantize(torch.randn(shape), group_size)
    for layout, packed in packed_in_every_layout(plain):
        for restored, original in zip(layout.unpack(packed), (plain.codes, plain.scales, plain.zeros), strict=True):
            assert torch.equal(restored, original), layout.name


@pytest.mark.parametrize("act_order", [False, True])
def test_every_layout_takes_at_most_4_4_bits_a_weight(act_order):
    n, k = 1024, 1024
    g_idx = torch.randperm(k) // 128 if act_order else None
    plain = W4Weight.from_codes(torch.randint(16, (n, k)), torch.rand(n, 8), group_size=128, g_idx=g_idx)
    assert plain.nbytes == n * k // 2 + 5 * n * 8 + 4 * k * act_order
    for layout, packed in packed_in_every_layout(plain):
        assert 8 * packed.nbytes / (n * k) <= 4.4, layout.name


@DEFAULT_DISPATCH
def test_a_prepacked_weight_serves_every_backend_and_travels_plain(device):
    plain = W4Weight.quantize(torch.randn(128, 512, device=device))
    packed, x = plain.prepack(), torch.randn(2, 512, device=device).half()
    assert packed.layout != "plain"
    assert packed.prepack() is packed
    assert 8 * packed.nbytes / (128 * 512) <= 4.4
    for backend in infiniops.available_backends(device):
        with infiniops.use_backend(backend):
            torch.testing.assert_close(infiniops.linear_w4(x, packed), infiniops.linear_w4(x, plain))
    assert packed.to(device).layout == packed.layout
    assert packed.to("meta").layout == "plain"
    restored = pickle.loads(pickle.dumps(packed))
    assert restored.layout == "plain"
    assert torch.equal(restored.dequantize(), plain.dequantize())


@pytest.mark.parametrize(
    ("changes", "error", "says"),
    [
        ({"codes": torch.full((2, 64), 16)}, ValueError, "codes must be from 0 to 15"),
        ({"zeros": torch.full((2, 2), -1)}, ValueError, "zeros must be from 0 to 15"),
        ({"zeros": torch.ones(2, 2)}, TypeError, "zeros must be torch.uint8"),
        ({"group_size": 24}, ValueError, "a multiple of 16"),
        ({"group_size": 64}, ValueError, r"scales must be of shape \[2, 1\], got \[2, 2\]"),
        ({"g_idx": torch.zeros(64)}, TypeError, "g_idx must be torch.uint8"),
        ({"g_idx": torch.arange(63) % 2}, ValueError, r"g_idx must be of shape \[64\]"),
        ({"g_idx": torch.arange(64) % 3}, ValueError, "g_idx must be from 0 to 1, got values from 0 to 2"),
        ({"g_idx": torch.full((64,), -1)}, ValueError, "g_idx must be from 0 to 1"),
    ],
)
def test_bad_codes_are_refused(changes, error, says):
    good = {"codes": torch.ones(2, 64, dtype=torch.uint8), "scales": torch.ones(2, 2), "group_size": 32}
    with pytest.raises(error, match=says):
        W4Weight.from_codes(**good | changes)


def test_a_weight_with_nan_is_refused():
    with pytest.raises(ValueError, match="finite"):
        W4Weight.quantize(torch.tensor([[1.0, torch.nan]]))


@pytest.mark.parametrize(("given", "first_group"), [(None, 128), (128, 128), (96, 96)])
def test_gptq_shapes_that_fit_two_group_sizes(given, first_group):
    ones, zeros = torch.full((24, 8), 0x11111111).int(), torch.zeros(2, 1).int()
    weight = W4Weight.from_gptq(ones, zeros, torch.tensor([[1.0], [2.0]]).expand(2, 8), v2=True, group_size=given)
    assert weight.dequantize()[0].tolist() == [1] * first_group + [2] * (192 - first_group)
