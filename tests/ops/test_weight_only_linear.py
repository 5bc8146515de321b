"""`linear` on the 8-bit and FP4 weight-only formats."""

import pytest
import torch
from support import FP8, on, relative_error, target

from infiniops import linear, quantize_weight
from infiniops.formats.fp4 import MXFP4Weight, NVFP4Weight
from infiniops.formats.w8 import FP8A16Weight, W8Weight

WITH_TRITON = on([target(None, "cpu"), target(None, "cuda"), target("nvidia", "cuda")])
BYTES = torch.arange(256, dtype=torch.uint8)
SQUARE = BYTES.repeat(256, 1)
FINITE_FP8 = BYTES[BYTES % 128 != 127].view(FP8)
EVERY_CODE = {
    "w8a16": W8Weight(SQUARE, torch.ones(256, 1), BYTES[:, None].clone(), (256, 256), -1),
    "fp8a16": FP8A16Weight(FINITE_FP8.repeat(16, 1), torch.ones(16), (16, 254)),
    "mxfp4": MXFP4Weight(SQUARE[:64], (95 + BYTES[:64, None]).repeat(1, 16), (64, 512)),
    "nvfp4": NVFP4Weight(SQUARE[:127], FINITE_FP8[:127, None].repeat(1, 32), torch.ones(127), (127, 512)),
}
"""Each format's every code, under every zero point, every NVFP4 scale, or MXFP4 scales from 2^-32 to 2^31."""


@WITH_TRITON
@pytest.mark.parametrize("scheme", EVERY_CODE)
def test_every_code_is_decoded_exactly(device, scheme):
    weight = EVERY_CODE[scheme].to(device).prepack()
    identity, expected = torch.eye(weight.shape[1], device=device).bfloat16(), weight.dequantize(torch.bfloat16).T
    assert torch.equal(linear(identity, weight), expected)
    assert torch.equal(torch.cat([linear(rows, weight) for rows in identity.split(16)]), expected)


@WITH_TRITON
@pytest.mark.parametrize("scheme", EVERY_CODE)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [1e-5, 1])
def test_the_error_against_float64(device, scheme, dtype, size):
    weight = quantize_weight(size * torch.randn(530, 331, device=device), scheme).prepack()
    for rows in (1, 40):
        x = (10 * torch.randn(rows, 331, device=device) + 10).to(dtype)
        assert relative_error(linear(x, weight), x.double() @ weight.dequantize(torch.float64).T) < 0.006
