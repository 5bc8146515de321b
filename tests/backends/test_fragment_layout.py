"""The GPUs' prepacked layouts lose nothing, and CUDA's gives each lane the weights of its part of a fragment."""

import pytest
import torch
from random_weights import WEIGHT_ONLY, random_weight

from infiniops_backends.cupy.formats.fragment_layout import FRAGMENTS
from infiniops_backends.nvidia.gemm.packed_layout import PACKED


def packed(plain, layout=FRAGMENTS):
    tensors = (each.contiguous() for each in layout.pack(plain))
    return plain._with(layout=layout.name, **dict(zip(plain.tensors, tensors, strict=True)))


@pytest.mark.parametrize("scheme", WEIGHT_ONLY)
@pytest.mark.parametrize("shape", [(64, 256), (1, 1), (17, 101), (130, 592), (0, 32), (3, 0)])
@pytest.mark.parametrize("layout", [FRAGMENTS, PACKED], ids=lambda layout: layout.name)
def test_unpacking_restores_every_bit(layout, scheme, shape):
    plain = random_weight(scheme, *shape, "cpu")
    for restored, original in zip(layout.unpack(packed(plain, layout)), plain.tensors.values(), strict=True):
        assert (restored.dtype, restored.shape) == (original.dtype, original.shape)
        assert torch.equal(*(each.flatten().clone().view(torch.uint8) for each in (restored, original)))


@pytest.mark.parametrize("scheme", WEIGHT_ONLY)
def test_packing_adds_no_bytes_to_whole_tiles(scheme):
    plain = random_weight(scheme, 32, 128, "cpu")
    assert packed(plain).nbytes == plain.nbytes


def as_matrix(values):
    """Arrange [tile, part, quad, lane_in_quad, mma, pack, odd] as mma.sync reads its A operands."""
    return values.unflatten(5, (2, 2)).permute(0, 6, 2, 1, 4, 5, 3, 7).flatten(3).flatten(0, 2)


def test_a_lane_finds_its_8_bit_codes():
    plain = random_weight("w8a16", 32, 128, "cpu")
    assert torch.equal(as_matrix(packed(plain).codes.view(torch.uint8).view(2, 4, 8, 4, 2, 4, 2)), plain.codes)


def test_a_lane_finds_its_e2m1_codes_as_bf16_pairs():
    """This repeats the integer instructions of `E2m1Format::fragment_codes`."""
    plain = random_weight("mxfp4", 32, 128, "cpu")
    plain.scales.fill_(1)  # That is 2^-126.
    words = packed(plain).codes.view(2, 2, 8, 4, 4).long() % 2**32
    rotated = [words >> distance | words << (32 - distance) for distance in (0, 3, 6)]
    pairs = torch.stack([*rotated, (words & 0x001B001B) * 0x4108], dim=-1) & 0x81C081C0
    assert torch.equal(as_matrix(pairs.int().unsqueeze(-1).view(torch.bfloat16)).float(), plain.dequantize())
