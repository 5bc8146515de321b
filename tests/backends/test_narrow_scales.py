"""Integer weights that are prepacked with 16-bit scales: fewer bytes, and not one changed bit."""

import pickle
from dataclasses import replace

import pytest
import torch
from build_kernels import building
from random_weights import random_weight
from support import GPU_TARGETS, H100, assert_rows_close, on

import infiniops
from infiniops.nn import QuantizedLinear

SCHEMES = pytest.mark.parametrize("scheme", ["w4a16", "w8a16"])
SCALE_DTYPES = pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16], ids=str)


def checkpoint_weight(scheme, n, k, device, scale_dtype, group_size=128):
    weight = random_weight(scheme, n, k, device, group_size)
    return replace(weight, scales=weight.scales.to(scale_dtype).float())


@SCHEMES
@SCALE_DTYPES
def test_the_scales_take_half_the_bytes_and_come_back_as_they_were(scheme, scale_dtype):
    plain = checkpoint_weight(scheme, 32, 256, "cpu", scale_dtype)
    with building("cupy", H100):
        narrow = plain.prepack(scale_dtype)
        assert narrow.nbytes == plain.nbytes - plain.scales.nbytes // 2
        for restored in (narrow.unpack(), pickle.loads(pickle.dumps(narrow)), narrow.shard(0, 0, 1)):
            torch.testing.assert_close(restored.tensors, plain.tensors, rtol=0, atol=0)


def test_a_layer_holds_float32_scales_and_so_loads_any_state():
    other = QuantizedLinear.from_weight(random_weight("w4a16", 32, 256, "cpu"))
    state, expected = other.state_dict(), other.dequantize()
    with building("cupy", H100):
        narrow = checkpoint_weight("w4a16", 32, 256, "cpu", torch.bfloat16).prepack(torch.bfloat16)
        layer = QuantizedLinear.from_weight(narrow)
        layer.load_state_dict(state)
        assert torch.equal(layer.dequantize(), expected)


@pytest.mark.parametrize("scale", [1 + 2**-11, 2**-25, 2**16])
def test_scales_that_would_be_rounded_are_refused(scale):
    weight = checkpoint_weight("w4a16", 32, 256, "cpu", torch.float16)
    weight.scales[7, 1] = scale
    with pytest.raises(ValueError, match=r"not exact in torch\.float16"):
        weight.prepack(torch.float16)


@pytest.mark.parametrize("scheme", ["w8a8", "mxfp4"])
def test_other_schemes_ignore_the_dtype_but_check_it(scheme):
    weight = infiniops.quantize_weight(torch.randn(32, 64), scheme)
    assert torch.equal(weight.prepack(scale_dtype=torch.float16).dequantize(), weight.dequantize())
    with pytest.raises(TypeError, match=r"scale_dtype must be .* got 'float16'"):
        weight.prepack("float16")


def test_other_layouts_keep_float32():
    plain = checkpoint_weight("w4a16", 32, 256, "cpu", torch.float16)
    torch.testing.assert_close(plain.prepack(torch.float16).tensors, plain.prepack().tensors, rtol=0, atol=0)


@on(GPU_TARGETS[1:])
@pytest.mark.parametrize(
    ("scheme", "dtype", "group_size"),
    [("w4a16", torch.bfloat16, 128), ("w4a16", torch.float16, 48), ("w8a16", torch.float16, -1)],
    ids=str,
)
@pytest.mark.parametrize(("m", "k"), [(1, 4096), (16, 4096), (5, 1000), (300, 4096)])
def test_each_gemm_reads_them(device, scheme, dtype, group_size, m, k):
    plain, x = checkpoint_weight(scheme, 4800, k, device, dtype, group_size), torch.randn(m, k, device=device).to(dtype)
    assert_rows_close(infiniops.linear(x, plain.prepack(dtype)), x.double() @ plain.dequantize(torch.float64).T)


@on(GPU_TARGETS[1:])
@pytest.mark.parametrize("m", [2, 200])
def test_int8_tokens_and_experts_give_the_same_bits_as_with_float32_scales(device, m):
    def weight(n, k):
        return checkpoint_weight("w4a16", n, k, device, torch.float16)

    x, ids = torch.randn(m, 512, device=device).bfloat16(), torch.rand(m, 4, device=device).argsort()[:, :2].int()
    dense = weight(256, 512)
    stacks = [infiniops.W4Weight.stack([weight(*shape) for _ in range(4)]) for shape in ((512, 512), (512, 256))]
    wide, narrow = (
        (
            infiniops.linear_w4(x, dense.prepack(dtype), activation="int8"),
            infiniops.moe(x, *(each.prepack(dtype) for each in stacks), ids, torch.ones(m, 2, device=device)),
        )
        for dtype in (torch.float32, torch.float16)
    )
    torch.testing.assert_close(narrow, wide, rtol=0, atol=0)
