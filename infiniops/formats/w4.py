"""The 4-bit weight."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backend import ACT_ORDER, NO_OPTIONS, PLAIN, Call
from ..device import DeviceLike, describe_device, resolve_device
from ..runtime.dispatch import choose_layout, find_layout, forced_backend
from ..utils.arithmetic import ceil_div
from ..utils.checks import FLOATS, INTEGERS, SCALES, Checks
from ..utils.messages import brief
from .act_order import restore_columns, sort_by_group, take_columns
from .awq_gptq import read_awq, read_gptq
from .casts import SMALLEST_SCALE
from .nibbles import pack_nibbles, unpack_nibbles


@dataclass(frozen=True, eq=False)
class W4Weight:
    """An [N, K] weight, `(code - zero) * scale`, with a scale and a zero for each group of a row's columns.

    Make one with `quantize`, `from_codes`, `from_awq` or `from_gptq`. It stores K' columns: K, unless an `order` has
    padding. The tensors are contiguous. In the plain layout they are:

        codes   int32   [N, ceil(K' / 8)]    bits 4i to 4i + 3 of word c hold stored column 8c + i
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
    order: Tensor | None = field(default=None, repr=False)
    """For act-order, int32 [K']: stored column j multiplies input column `order[j]`, or zero where that is -1."""

    @classmethod
    def from_codes(
        cls, codes: Tensor, scales: Tensor, zeros: Tensor | None = None, *, group_size: int, g_idx: Tensor | None = None
    ) -> Self:
        """From integer `codes` [N, K] in 0..15, with `scales` and integer `zeros` [N, groups]. No zeros means 8.

        `g_idx` [K] names each column's group (act-order). Groups may then be of any sizes, and of any number.
        """
        check = Checks("W4Weight.from_codes")
        check.tensor("codes", codes, INTEGERS, ("N", "K"))
        check_group_size(check.operator, group_size)
        n, k = codes.shape
        if g_idx is not None:
            check.tensor("g_idx", g_idx, INTEGERS, (k,))
        groups = 1 if group_size == -1 else ceil_div(k, group_size) if g_idx is None or g_idx.is_meta else "groups"
        check.tensor("scales", scales, SCALES, (n, groups))
        zeros = codes.new_full(scales.shape, 8) if zeros is None else zeros
        check.tensor("zeros", zeros, INTEGERS, scales.shape)
        check.within("codes", codes, 16)
        check.within("zeros", zeros, 16)
        owned: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
        scales, zeros, order = scales.detach().to(torch.float32, **owned), zeros.to(torch.uint8, **owned), None
        if g_idx is not None:
            check.within("g_idx", g_idx, scales.shape[1])
        if g_idx is not None and group_size != -1:
            order, kept, group_size = sort_by_group(g_idx, group_size)
            scales, zeros = scales.index_select(1, kept), zeros.index_select(1, kept)
            codes = codes if order is None else take_columns(codes, order)
        return cls(pack_nibbles(codes), scales, zeros, (n, k), group_size, PLAIN, order)

    @classmethod
    def from_awq(cls, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Self:
        """From AWQ's GEMM format: int32 `qweight` [K, N/8] and `qzeros` [groups, N/8], and `scales` [groups, N]."""
        read = read_awq(Checks("W4Weight.from_awq"), qweight, qzeros, scales)
        return cls.from_codes(read.codes, read.scales, read.zeros, group_size=read.group_size)

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        *,
        v2: bool = False,
        group_size: int | None = None,
    ) -> Self:
        """From GPTQ's format: int32 `qweight` [K/8, N] and `qzeros` [groups, N/8], and `scales` [groups, N].

        Args:
            g_idx: [K], each input's group.
            v2: whether zero points are stored as they are (`gptq_v2`), and not less one. Only the config tells.
            group_size: by default `g_idx`'s; with neither, the power of two that fits the shapes, or else K / groups.
        """
        read = read_gptq(Checks("W4Weight.from_gptq"), qweight, qzeros, scales, g_idx, v2)
        group_size = read.group_size if group_size is None else group_size
        return cls.from_codes(read.codes, read.scales, read.zeros, group_size=group_size, g_idx=read.g_idx)

    @classmethod
    def quantize(cls, weight: Tensor, group_size: int = 128, symmetric: bool = False) -> Self:
        """Round a float [N, K] weight to the nearest of 16 even steps over each group's range, which holds zero."""
        check = Checks("W4Weight.quantize")
        check_weight(check.operator, weight)
        check_group_size(check.operator, group_size)
        if symmetric not in (False, True):
            raise TypeError(check.wrong("symmetric", "True or False", repr(symmetric)))
        k = weight.shape[1]
        width = max(k if group_size == -1 else min(group_size, k), 1)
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
        return sum(tensor.nbytes for tensor in (self.codes, self.scales, self.zeros, self.order) if tensor is not None)

    @property
    def stored(self) -> Self:
        """The same tensors as an [N, K'] weight with no order, which multiplies inputs that are put in that order."""
        return self if self.order is None else replace(self, shape=(self.shape[0], self.order.shape[0]), order=None)

    @property
    def group_width(self) -> int:
        """The group size as a multiple of 16 even for whole rows: stored column j is in group `j // group_width`."""
        row = 128 * ceil_div(self.stored.shape[1] or 1, 128)
        return row if self.group_size == -1 else min(self.group_size, row)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The [N, K] weight."""
        Checks("W4Weight.dequantize").dtype("dtype", dtype, FLOATS)
        if self.order is not None:
            return restore_columns(self.stored.dequantize(dtype), self.order, self.shape[1])
        plain, k = self.unpack(), self.shape[1]
        group = torch.arange(k, device=self.device) // self.group_width
        codes = unpack_nibbles(plain.codes)[:, :k].to(torch.promote_types(dtype, torch.float32))
        return codes.sub_(plain.zeros[:, group]).mul_(plain.scales[:, group]).to(dtype)

    def to(self, device: DeviceLike) -> Self:
        """The same weight on `device`: plain, unless that is the same hardware."""
        device = resolve_device(device)
        weight = self if describe_device(device) == describe_device(self.device) else self.unpack()
        return weight._map(lambda tensor: tensor.to(device))

    def prepack(self) -> Self:
        """The same weight in the layout that is fastest on its device, or for the forced backend."""
        options = NO_OPTIONS if self.order is None else ACT_ORDER
        decoding = Call("linear_w4", describe_device(self.device), torch.bfloat16, 1, self.stored.shape, PLAIN, options)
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
            tensors = find_layout(self.layout, device).unpack(self.stored)
        else:
            tensors = find_layout(layout, device).pack(self.stored.unpack())
        codes, scales, zeros = (tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)
        return replace(self, codes=codes, scales=scales, zeros=zeros, layout=layout)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles are plain, so that they open on any device and in any later version."""
        plain = self.unpack()
        return type(self), (plain.codes, plain.scales, plain.zeros, self.shape, self.group_size, PLAIN, self.order)

    def _reduce_for_process(self) -> tuple[Any, ...]:
        """`multiprocessing` shares a tensor by a file descriptor, which a plain copy would close before it is used."""
        return type(self), (self.codes, self.scales, self.zeros, self.shape, self.group_size, self.layout, self.order)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._map(Tensor.clone)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        codes, scales, zeros = map(change, (self.codes, self.scales, self.zeros))
        order = None if self.order is None else change(self.order)
        return replace(self, codes=codes, scales=scales, zeros=zeros, order=order)


ForkingPickler.register(W4Weight, W4Weight._reduce_for_process)


def is_group_size(size: object) -> bool:
    return type(size) is int and (size == -1 or (0 < size < 2**31 and size % 16 == 0))


def check_group_size(caller: str, group_size: int) -> None:
    if not is_group_size(group_size):
        raise ValueError(
            f"{caller}: group_size must be an int: a multiple of 16 below 2^31, such as 128, or -1 for whole rows, "
            f"got {brief(group_size)}"
        )


def check_weight(caller: str, weight: Tensor) -> None:
    """That it can be quantized."""
    Checks(caller).tensor("weight", weight, FLOATS, ("N", "K"))
    if not weight.is_meta and not weight.isfinite().all():
        raise ValueError(f"{caller}: weight must be finite, got one that holds NaN or infinity")
