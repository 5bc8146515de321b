"""The 4-bit weight."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...backend import ACT_ORDER, NO_OPTIONS, PLAIN, Call, Gemm
from ...device import Device
from ...utils.arithmetic import ceil_div
from ...utils.checks import INTEGERS, SCALES, Checks
from ...utils.weight_checks import check_group_size
from ..casts import SMALLEST_SCALE
from ..nibbles import pack_nibbles, unpack_nibbles
from ..packable import PackableWeight
from .act_order import restore_columns, sort_by_group, take_columns
from .awq_gptq import read_awq, read_gptq


@dataclass(frozen=True, eq=False)
class W4Weight(PackableWeight):
    """An [N, K] weight, `(code - zero) * scale`, with a scale and a zero for each group of a row's columns.

    Make one with `quantize`, `from_codes`, `from_awq` or `from_gptq`. It stores K' columns: K, unless an `order` has
    padding. The tensors are contiguous, with a leading E in a stack of experts. In the plain layout they are:

        codes   int32   [N, ceil(K' / 8)]    bits 4i to 4i + 3 of word c hold stored column 8c + i
        scales  float32 [N, groups]
        zeros   uint8   [N, groups]
    """

    scheme = "w4a16"
    shared_fields = ("order",)

    codes: Tensor = field(repr=False)
    scales: Tensor = field(repr=False)
    zeros: Tensor = field(repr=False)
    shape: tuple[int, ...]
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

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def stored(self) -> Self:
        """The same tensors as an [N, K'] weight with no order, which multiplies inputs that are put in that order."""
        return self if self.order is None else replace(self, shape=(*self.shape[:-1], self.order.shape[-1]), order=None)

    @property
    def group_width(self) -> int:
        """The group size as a multiple of 16 even for whole rows: stored column j is in group `j // group_width`."""
        row = 128 * ceil_div(self.stored.shape[-1] or 1, 128)
        return row if self.group_size == -1 else min(self.group_size, row)

    @classmethod
    def _quantize(cls, matrix: Tensor, group_size: int, symmetric: bool) -> Self:
        """Round to the nearest of 16 even steps over each group's range, which is widened to hold zero."""
        k = matrix.shape[1]
        width = max(k if group_size == -1 else min(group_size, k), 1)
        groups = 1 if group_size == -1 else ceil_div(k, width)
        grouped = pad(matrix.float(), (0, groups * width - k)).unflatten(1, (groups, width))
        low, high = grouped.amin(2, keepdim=True).clamp(max=0), grouped.amax(2, keepdim=True).clamp(min=0)
        # The halves are exact, and their difference cannot overflow.
        scales = ((torch.maximum(-low, high) if symmetric else high / 2 - low / 2) / 7.5).clamp(min=SMALLEST_SCALE)
        zeros = torch.full_like(scales, 8) if symmetric else (-low / scales).round().clamp(0, 15)
        codes = (grouped / scales).round_().add_(zeros).clamp_(0, 15).byte().flatten(1)[:, :k]
        return cls.from_codes(codes, scales[..., 0], zeros[..., 0].byte(), group_size=group_size)

    def _dequantize(self, dtype: torch.dtype) -> Tensor:
        k = self.stored.shape[1]
        group = torch.arange(k, device=self.device) // self.group_width
        stored = unpack_nibbles(self.codes)[:, :k].to(dtype).sub_(self.zeros[:, group]).mul_(self.scales[:, group])
        return stored if self.order is None else restore_columns(stored, self.order, self.shape[1])

    def _slice(self, dim: int, part: slice) -> Self:
        if dim == 1:
            return self if part.stop - part.start == self.shape[1] else self._slice_inputs(part)
        shape = (part.stop - part.start, self.shape[1])
        return replace(self, codes=self.codes[part], scales=self.scales[part], zeros=self.zeros[part], shape=shape)

    def _slice_inputs(self, columns: slice) -> Self:
        """Groups that the cut falls in become narrower ones with repeated scales.

        No group is narrower than 16, so a cut between those is padded by an order, as act-order's uneven groups are.
        """
        stored = self.stored.shape[1]
        codes = unpack_nibbles(self.codes)[:, :stored]
        groups = torch.arange(stored, device=self.device)[None] // self.group_width
        if self.order is not None:
            codes, groups = (restore_columns(each, self.order, self.shape[1]) for each in (codes, groups))
        codes, g_idx = codes[:, columns], groups[0, columns]
        if self.group_size == -1:
            return self.from_codes(codes, self.scales, self.zeros, group_size=-1)
        width = math.gcd(self.group_size, len(g_idx))
        if self.order is None and width % 16 == 0:
            kept = g_idx[::width]
            return self.from_codes(codes, self.scales[:, kept], self.zeros[:, kept], group_size=width)
        # On the meta device `from_codes` cannot tell which groups are in use, and takes the count from the columns.
        used, g_idx = (g_idx[:: self.group_size], g_idx) if g_idx.is_meta else g_idx.unique(return_inverse=True)
        scales, zeros = self.scales[:, used], self.zeros[:, used]
        return self.from_codes(codes, scales, zeros, group_size=self.group_size, g_idx=g_idx)

    def _decode_call(self, device: Device) -> Call:
        options = NO_OPTIONS if self.order is None else ACT_ORDER
        return Call("linear_w4", device, torch.bfloat16, 1, Gemm(*self.stored.shape[-2:]), PLAIN, options)


class W4A8Weight(W4Weight):
    """The same storage, for which `linear` first quantizes each token to int8."""

    scheme = "w4a8"
