"""Packing eight 4-bit codes (nibbles) into each int32 word."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def pack_nibbles(codes: Tensor) -> Tensor:
    """Pack integers [..., K] in 0..15 into int32 words [..., ceil(K / 8)], with the first in the lowest bits."""
    nibbles = pad(codes.byte(), (0, -codes.shape[-1] % 8))
    pairs = (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).flatten()
    return pairs.view(torch.int32).view(*codes.shape[:-1], nibbles.shape[-1] // 8)


def unpack_nibbles(words: Tensor) -> Tensor:
    """Unpack int32 words [..., W] into uint8 codes [..., 8 W]."""
    pairs = words.contiguous().unsqueeze(-1).view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-3)
