"""Plain weights of the weight-only formats that are made from codes and scales, which is quicker than quantizing."""

import torch
from support import FP8

from infiniops.formats.fp4 import MXFP4Weight, NVFP4Weight
from infiniops.formats.nibbles import pack_pairs
from infiniops.formats.w4 import W4Weight
from infiniops.formats.w8 import FP8A16Weight, W8Weight

WEIGHT_ONLY = ("w8a16", "fp8a16", "mxfp4", "nvfp4")


def random_weight(scheme, n, k, device, group_size=128, act_order=False):
    """The last two arguments are for `w4a16` and `w8a16`. No code or scale is NaN."""

    def integers(low, high, columns):
        return torch.randint(low, high, (n, columns), device=device, dtype=torch.uint8)

    def scales(*shape):
        return 1e-4 * 2 ** torch.randn(n, *shape, device=device)

    if scheme in ("w4a16", "w8a16"):
        kind = W4Weight if scheme == "w4a16" else W8Weight
        groups = 1 if group_size == -1 else -(-k // group_size)
        g_idx = torch.randperm(k, device=device) // group_size if act_order else None
        codes, zeros = integers(0, 2**kind.bits, k), integers(0, 2**kind.bits, groups)
        return kind.from_codes(codes, scales(groups), zeros, group_size=group_size, g_idx=g_idx)
    if scheme == "fp8a16":
        return FP8A16Weight((integers(0, 127, k) | integers(0, 2, k) << 7).view(FP8), scales(), (n, k))
    codes = pack_pairs(integers(0, 16, k))
    if scheme == "mxfp4":
        return MXFP4Weight(codes, integers(117, 123, -(-k // 32)), (n, k))
    return NVFP4Weight(codes, integers(80, 127, -(-k // 16)).view(FP8), scales(), (n, k))


def every_value(scheme):
    """A [256, 128] weight with every code and scale byte. Its float scales are powers of two, so nothing is rounded."""
    row, column = torch.arange(256)[:, None], torch.arange(128)
    powers, shape = 2.0 ** (row % 32 - 24), (256, 128)
    if scheme == "w8a16":
        return W8Weight.from_codes((7 * row + 2 * column) % 256, powers, row, group_size=128)
    if scheme == "fp8a16":
        codes = (row + column) % 127 + 128 * (row % 2)
        codes[range(8), range(0, 72, 9)] = torch.tensor([0x7F, 0xFF]).repeat(4)
        return FP8A16Weight(codes.byte().view(FP8), powers[:, 0], shape)
    codes = pack_pairs((row + column + column // 16) % 16)
    if scheme == "nvfp4":
        return NVFP4Weight(codes, (row + 5 * column[:8]).byte().view(FP8), powers[:, 0], shape)
    scales = (row - (row + column[:4]) % 4 * 11).clamp(min=0)
    codes[253:255] &= 0x99  # Under the two largest scales, larger codes would overflow float32.
    for zeros in range(100, 140, 3):  # A block of zeros may have any scale, even NaN.
        codes[zeros].view(4, 16)[zeros % 4] &= 0x88
        scales[zeros, zeros % 4] = zeros + 116
    return MXFP4Weight(codes, scales.byte(), shape)
