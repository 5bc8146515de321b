"""What the 8-bit and FP4 weight-only formats store, and how they round."""

import pytest
import torch
from packers import E2M1
from support import FP8, relative_error

from infiniops import QuantizationConfig, QuantizedWeight, linear, quantize_weight
from infiniops.formats.fp4 import MXFP4Weight, NVFP4Weight, decode_e2m1, encode_e2m1
from infiniops.formats.w8 import W8Weight
from infiniops.nn import QuantizedLinear

SCHEMES = ["w8a16", "fp8a16", "mxfp4", "nvfp4"]


@pytest.mark.parametrize(
    ("scheme", "tensors"),
    [
        ("w8a16", {"codes": (torch.uint8, 3, 35), "scales": (torch.float32, 3, 1), "zeros": (torch.uint8, 3, 1)}),
        ("fp8a16", {"codes": (FP8, 3, 35), "scales": (torch.float32, 3)}),
        ("mxfp4", {"codes": (torch.uint8, 3, 18), "scales": (torch.uint8, 3, 2)}),
        ("nvfp4", {"codes": (torch.uint8, 3, 18), "scales": (FP8, 3, 3), "global_scales": (torch.float32, 3)}),
    ],
)
def test_the_stored_tensors(scheme, tensors):
    weight = quantize_weight(torch.randn(3, 35), scheme)
    assert {name: (tensor.dtype, *tensor.shape) for name, tensor in weight.tensors.items()} == tensors


def test_e2m1_rounds_half_to_even():
    assert torch.equal(decode_e2m1(torch.arange(16).byte(), torch.float32).view(torch.int32), E2M1.view(torch.int32))
    ties = (E2M1[:7] + E2M1[1:8]) / 2
    assert encode_e2m1(ties).tolist() == [0, 2, 2, 4, 4, 6, 6]
    assert encode_e2m1(ties.nextafter(torch.tensor(0.0))).tolist() == list(range(7))
    assert encode_e2m1(-ties.nextafter(torch.tensor(9.0))).tolist() == list(range(9, 16))
    assert encode_e2m1(torch.tensor([7, -1e30])).tolist() == [7, 15]


def test_the_even_input_is_in_the_low_nibble():
    codes = torch.tensor([[0x97, 0x02]], dtype=torch.uint8)
    assert MXFP4Weight(codes, torch.tensor([[128]]).byte(), (1, 3)).dequantize().tolist() == [[12, -1, 2]]
    weight = NVFP4Weight(codes, torch.tensor([[1.5]]).to(FP8), torch.tensor([4.0]), (1, 3))
    assert weight.dequantize().tolist() == [[36, -3, 6]]


def test_mxfp4_takes_the_smallest_scale_that_loses_nothing_to_saturation():
    weight = quantize_weight(torch.tensor([[3.49], [3.5], [6.99], [-7], [3.4e38], [0]]), "mxfp4")
    assert weight.scales.flatten().tolist() == [126, 127, 127, 128, 252, 1]
    assert weight.dequantize().flatten().tolist() == [3, 4, 6, -8, 6 * 2.0**125, 0]


def test_nvfp4_has_one_global_scale_across_chunks(monkeypatch):
    original = torch.randn(8, 32) * 2.0 ** torch.arange(8)[:, None]
    whole = quantize_weight(original, "nvfp4")
    monkeypatch.setattr("infiniops.backend.weight._CHUNK", 64)
    assert torch.equal(quantize_weight(original, "nvfp4").dequantize(), whole.dequantize())
    assert len(whole.global_scales.unique()) == 1
    assert 224 <= whole.scales.float().max() <= 448


def test_a_subnormal_nvfp4_scale_does_not_saturate_its_block():
    small = torch.tensor([[2688], [8.8 * 2**-9], [2**-9]])
    assert quantize_weight(small, "nvfp4").dequantize().flatten().tolist() == [2688, 8 * 2**-9, 2**-9]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("size", [2.0**-110, 2.0**120])
def test_the_weights_magnitude_does_not_matter(scheme, size):
    original = torch.randn(4, 70)
    original[1], original[2, :32] = 0, 0
    expected = quantize_weight(original, scheme).dequantize()
    assert not expected[original == 0].any()
    assert torch.equal(quantize_weight(size * original, scheme).dequantize(), size * expected)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("value", [0, 1e-44])
def test_a_vanishing_weight_gives_zeros(scheme, value):
    assert not quantize_weight(torch.full((2, 40), value).float(), scheme).dequantize().any()


@pytest.mark.parametrize("symmetric", [False, True])
def test_w8a16_is_within_half_a_step(symmetric):
    original = torch.randn(4, 100) + 2
    weight = quantize_weight(original, QuantizationConfig("w8a16", 32, symmetric))
    assert weight.is_symmetric() == symmetric
    assert ((weight.dequantize() - original).abs() <= 0.5001 * weight.scales[:, torch.arange(100) // 32]).all()


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_an_fp4_shard_is_exact_or_refused(scheme):
    weight = quantize_weight(torch.randn(4, 15), scheme)
    assert torch.equal(torch.cat([weight.shard(1, rank, 5).dequantize() for rank in range(5)], 1), weight.dequantize())
    with pytest.raises(ValueError, match=r"along its blocks of \d+; world sizes that work, up to 64: 1, .*3, 6, "):
        quantize_weight(torch.randn(4, 96), scheme).shard(1, 0, 4)


def test_joining_nvfp4_keeps_each_global_scale():
    parts = [quantize_weight(size * torch.randn(4, 32), "nvfp4") for size in (1e-4, 1e4)]
    assert torch.equal(QuantizedWeight.concat(parts).dequantize(), torch.cat([part.dequantize() for part in parts]))


def act_order_layer(g_idx):
    codes, scales, zeros = torch.randint(256, (8, 70)), torch.rand(8, 3), torch.randint(256, (8, 3))
    layer = QuantizedLinear.from_weight(W8Weight.from_codes(codes, scales, zeros, group_size=32, g_idx=g_idx))
    return layer, (codes - zeros[:, g_idx]) * scales[:, g_idx]


def test_w8a16_in_act_order():
    (layer, expected), x = act_order_layer(torch.randperm(70) // 32), torch.randn(3, 70)
    assert torch.equal(layer.dequantize(), expected)
    assert relative_error(linear(x, layer.quantized_weight), x @ expected.T) < 1e-5
    assert torch.equal(torch.cat([layer.shard(1, rank, 2).dequantize() for rank in range(2)], 1), expected)
    other, _ = act_order_layer(torch.randperm(70) // 32)
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), layer(x))


def test_a_state_and_its_layer_must_both_have_an_order_or_neither():
    (ordered, _), (plain, _) = act_order_layer(torch.randperm(70) // 32), act_order_layer(torch.arange(70) // 32)
    for source, target in ((ordered, plain), (plain, ordered)):
        with pytest.raises(RuntimeError, match="weight_order must be in both the state and the layer"):
            target.load_state_dict(source.state_dict(), strict=False)
