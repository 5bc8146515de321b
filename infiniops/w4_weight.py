"""The 4-bit weight."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from .backend import PLAIN, Call
from .device import DeviceLike, describe_device, resolve_device
from .dispatch import choose_layout, find_layout, forced_backend
from .ops.checks import FLOATS, INTEGERS, SCALES, Checks
from .ops.quantize import SMALLEST_SCALE
from .planning import ceil_div


@dataclass(frozen=True, eq=False)
class W4Weight:
    """An [N, K] weight, `(code - zero) * scale`, with a scale and a zero for each group of a row's columns.

    Make one with `quantize` or `from_codes`. The tensors are contiguous. In the plain layout they are:

        codes   int32   [N, ceil(K / 8)]    bits 4i to 4i + 3 of word c hold column 8c + i
        scales  float32 [N, groups]
        zeros   uint8   [N, groups]
    """

    codes: Tensor = field(repr=False)
    scales: Tensor = field(repr=False)
    zeros: Tensor = field(repr=False)
    shape: tuple[int, int]
    group_size: int
    """A multiple of 16, or -1 for whole rows. The last group may be short."""
    layout: str = PLAIN

    @classmethod
    def from_codes(
        cls, codes: Tensor, scales: Tensor, zeros: Tensor | None = None, *, group_size: int, g_idx: Tensor | None = None
    ) -> Self:
        """From integer `codes` [N, K] in 0..15, with `scales` and integer `zeros` [N, groups]. No zeros means 8."""
        check = Checks("W4Weight.from_codes")
        check.absent(g_idx=g_idx)
        check.tensor("codes", codes, INTEGERS, ("N", "K"))
        check_group_size(check.operator, group_size)
        n, k = codes.shape
        groups = (n, 1 if group_size == -1 else ceil_div(k, group_size))
        check.tensor("scales", scales, SCALES, groups)
        zeros = codes.new_full(groups, 8) if zeros is None else zeros
        check.tensor("zeros", zeros, INTEGERS, groups)
        for name, values in (("codes", codes), ("zeros", zeros)):
            if values.numel() and not values.is_meta:
                low, high = map(int, values.aminmax())
                if low < 0 or high > 15:
                    raise ValueError(check.wrong(name, "from 0 to 15", f"values from {low} to {high}"))
        owned: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
        scales, zeros = scales.detach().to(torch.float32, **owned), zeros.to(torch.uint8, **owned)
        return cls(pack_nibbles(codes), scales, zeros, (n, k), group_size)

    @classmethod
    def quantize(cls, weight: Tensor, group_size: int = 128, symmetric: bool = False) -> Self:
        """Round a float [N, K] weight to the nearest of 16 even steps over each group's range, which holds zero."""
        check = Checks("W4Weight.quantize")
        check.tensor("weight", weight, FLOATS, ("N", "K"))
        check_group_size(check.operator, group_size)
        check_finite(check.operator, weight)
        if symmetric not in (False, True):
            raise TypeError(check.wrong("symmetric", "True or False", repr(symmetric)))
        k = weight.shape[1]
        width = max(k, 1) if group_size == -1 else group_size
        groups = 1 if group_size == -1 else ceil_div(k, width)
        grouped = pad(weight.detach().float(), (0, groups * width - k)).unflatten(1, (groups, width))
        low, high = grouped.amin(2, keepdim=True).clamp(max=0), grouped.amax(2, keepdim=True).clamp(min=0)
        scales = (torch.maximum(-low, high) / 7.5 if symmetric else (high - low) / 15).clamp(min=SMALLEST_SCALE)
        zeros = torch.full_like(scales, 8) if symmetric else (-low / scales).round().clamp(0, 15)
        codes = (grouped / scales).round_().add_(zeros).clamp_(0, 15).byte().flatten(1)[:, :k]
        return cls.from_codes(codes, scales[..., 0], zeros[..., 0].byte(), group_size=group_size)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + self.zeros.nbytes

    @property
    def group_width(self) -> int:
        """The group size as a multiple of 16 even for whole rows: column k is in group `k // group_width`."""
        return 128 * ceil_div(self.shape[1] or 1, 128) if self.group_size == -1 else self.group_size

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The [N, K] weight."""
        plain, k = self.unpack(), self.shape[1]
        group = torch.arange(k, device=self.device) // self.group_width
        codes = unpack_nibbles(plain.codes)[:, :k].to(torch.promote_types(dtype, torch.float32))
        return codes.sub_(plain.zeros[:, group]).mul_(plain.scales[:, group]).to(dtype)

    def to(self, device: DeviceLike) -> Self:
        """The same weight on `device`: plain, unless that is the same hardware."""
        device = resolve_device(device)
        weight = self if describe_device(device) == describe_device(self.device) else self.unpack()
        codes, scales, zeros = (tensor.to(device) for tensor in (weight.codes, weight.scales, weight.zeros))
        return replace(weight, codes=codes, scales=scales, zeros=zeros)

    def prepack(self) -> Self:
        """The same weight in the layout that is fastest on its device, or for the forced backend."""
        decoding = Call("linear_w4", describe_device(self.device), torch.bfloat16, 1, self.shape)
        return self.repack(getattr(choose_layout(decoding, forced_backend()), "name", PLAIN))

    def unpack(self) -> Self:
        """The same weight in the plain layout."""
        return self.repack(PLAIN)

    def repack(self, layout: str) -> Self:
        """The same weight in a named layout."""
        if layout == self.layout:
            return self
        device = describe_device(self.device)
        if layout == PLAIN:
            tensors = find_layout(self.layout, device).unpack(self)
        else:
            tensors = find_layout(layout, device).pack(self.unpack())
        codes, scales, zeros = (tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)
        return replace(self, codes=codes, scales=scales, zeros=zeros, layout=layout)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles are plain, so that they open on any device and in any later version."""
        plain = self.unpack()
        return type(self), (plain.codes, plain.scales, plain.zeros, self.shape, self.group_size)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return replace(self, codes=self.codes.clone(), scales=self.scales.clone(), zeros=self.zeros.clone())


def pack_nibbles(codes: Tensor) -> Tensor:
    """Integers [..., K] in 0..15 as int32 words [..., ceil(K / 8)], the first in the lowest bits."""
    nibbles = pad(codes.byte(), (0, -codes.shape[-1] % 8))
    pairs = (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).flatten()
    return pairs.view(torch.int32).view(*codes.shape[:-1], nibbles.shape[-1] // 8)


def unpack_nibbles(words: Tensor) -> Tensor:
    """int32 words [..., W] as uint8 codes [..., 8 W]."""
    pairs = words.flatten().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=1).view(*words.shape[:-1], 8 * words.shape[-1])


def check_group_size(caller: str, group_size: int) -> None:
    if type(group_size) is not int or (group_size != -1 and (group_size <= 0 or group_size % 16)):
        raise ValueError(
            f"{caller}: group_size must be an int: a multiple of 16, such as 128, or -1 for whole rows, "
            f"got {group_size!r}"
        )


def check_finite(caller: str, weight: Tensor) -> None:
    if not weight.is_meta and not weight.isfinite().all():
        raise ValueError(f"{caller}: weight must be finite, got one that holds NaN or infinity")
