"""Packing 4-bit codes (nibbles) into bytes, and 4-bit or 8-bit codes into int32 words. The first is always lowest."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def pack_pairs(codes: Tensor) -> Tensor:
    """Pack integers [..., K] in 0..15 into uint8 [..., ceil(K / 2)]."""
    nibbles = pad(codes.byte(), (0, codes.shape[-1] % 2))
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous()


def unpack_pairs(pairs: Tensor) -> Tensor:
    """Unpack uint8 [..., B] into uint8 codes [..., 2 B]."""
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def pack_words(codes: Tensor, bits: int) -> Tensor:
    """Pack unsigned integers [..., K] of 4 or 8 bits into int32 words [..., ceil(K * bits / 32)]."""
    packed = pack_pairs(codes) if bits == 4 else codes.byte()
    packed = pad(packed, (0, -packed.shape[-1] % 4))
    return packed.flatten().view(torch.int32).view(*codes.shape[:-1], packed.shape[-1] // 4)


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Unpack int32 words [..., W] into uint8 codes [..., 32 W / bits]. At 8 bits the result may be a view."""
    packed = words.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2)
    return unpack_pairs(packed) if bits == 4 else packed


def word_of(code: int, bits: int) -> int:
    """The int32 word in which every code is this one, such as 0x11111111 for a 4-bit 1."""
    return int.from_bytes([code * 0x11 if bits == 4 else code] * 4, signed=True)


def pack_nibbles(codes: Tensor) -> Tensor:
    return pack_words(codes, 4)


def unpack_nibbles(words: Tensor) -> Tensor:
    return unpack_words(words, 4)
