"""The base of the integer weights that have a scale and a zero point for each group."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...backend import PLAIN
from ...utils.arithmetic import ceil_div, columns_per_group
from ...utils.checks import INTEGERS, SCALES, Checks
from ...utils.weight_checks import check_group_size
from ..casts import SMALLEST_SCALE
from ..packable import PackableWeight
from .act_order import restore_columns, sort_by_group, take_columns
from .awq_gptq import read_gptq


@dataclass(frozen=True, eq=False)
class IntegerWeight(PackableWeight):
    """An [N, K] weight, `(code - zero) * scale`, with a scale and a zero for each group of a row's columns.

    It stores K' columns: K, unless an `order` has padding. Codes and zeros are unsigned and `bits` wide, and a subclass
    says how the codes are packed. In the plain layout `scales` is float32 [N, groups] and `zeros` is uint8 [N, groups].
    """

    bits: ClassVar[int]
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
        """From integer `codes` [N, K] below 2^bits, with `scales` and integer `zeros` [N, groups].

        No zeros means the middle of the range: 8 for 4 bits, and 128 for 8.
        `g_idx` [K] names each column's group (act-order). Groups may then be of any sizes, and of any number.
        """
        check, levels = Checks(f"{cls.__name__}.from_codes"), 2**cls.bits
        check.tensor("codes", codes, INTEGERS, ("N", "K"))
        check_group_size(check.operator, group_size)
        n, k = codes.shape
        if g_idx is not None:
            check.tensor("g_idx", g_idx, INTEGERS, (k,))
        groups = 1 if group_size == -1 else ceil_div(k, group_size) if g_idx is None or g_idx.is_meta else "groups"
        check.tensor("scales", scales, SCALES, (n, groups))
        zeros = codes.new_full(scales.shape, levels // 2, dtype=torch.uint8) if zeros is None else zeros
        check.tensor("zeros", zeros, INTEGERS, scales.shape)
        check.within("codes", codes, levels)
        check.within("zeros", zeros, levels)
        owned: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
        scales, zeros, order = scales.detach().to(torch.float32, **owned), zeros.to(torch.uint8, **owned), None
        if g_idx is not None:
            check.within("g_idx", g_idx, scales.shape[1])
        if g_idx is not None and group_size != -1:
            order, kept, group_size = sort_by_group(g_idx, group_size)
            scales, zeros = scales.index_select(1, kept), zeros.index_select(1, kept)
            codes = codes if order is None else take_columns(codes, order)
        return cls(cls._pack_codes(codes), scales, zeros, (n, k), group_size, PLAIN, order)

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

        With 8 bits a word holds four values, so the sizes are K/4 and N/4.

        Args:
            g_idx: [K], each input's group.
            v2: whether zero points are stored as they are (`gptq_v2`), and not less one. Only the config tells.
            group_size: by default `g_idx`'s; with neither, the power of two that fits the shapes, or else K / groups.
        """
        read = read_gptq(Checks(f"{cls.__name__}.from_gptq"), cls.bits, qweight, qzeros, scales, g_idx, v2)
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

    def has_groups_of(self, size: int) -> bool:
        """Whether a group size divides the columns as this weight's does. All that span a whole row are alike."""
        k = self.stored.shape[-1]
        return columns_per_group(size, k) == columns_per_group(self.group_size, k)

    def _prepack(self, scale_dtype: torch.dtype) -> Self:
        """Scales that are not exact in the dtype are refused in any layout. Checking them waits for the device."""
        if scale_dtype != torch.float32 and not self.scales.is_meta:
            scales = self.unpack().scales
            if not torch.allclose(scales.to(scale_dtype).float(), scales, rtol=0, atol=0, equal_nan=True):
                raise ValueError(f"prepack: the scales are not exact in {scale_dtype}; leave scale_dtype out")
        packed = super()._prepack(scale_dtype)
        if packed.layout == PLAIN or not packed._find_layout(packed.layout).narrow_scales:
            return packed
        return packed if packed.scales.dtype == scale_dtype else replace(packed, scales=packed.scales.to(scale_dtype))

    def is_symmetric(self) -> bool:
        """Whether every zero point is the middle of the range. This waits for the device."""
        return bool((self.unpack().zeros == 2 ** (self.bits - 1)).all())

    @abstractmethod
    def stored_codes(self) -> Tensor:
        """A plain weight's codes as uint8 [N, K'], one in each byte."""

    @staticmethod
    @abstractmethod
    def _pack_codes(codes: Tensor) -> Tensor:
        """Copy integers [N, K'] into the field `codes` of the plain layout."""

    @classmethod
    def _quantize(cls, matrix: Tensor, group_size: int, symmetric: bool) -> Self:
        """Round to the nearest of 2^bits even steps over each group's range, which is widened to hold zero."""
        k, largest = matrix.shape[1], 2**cls.bits - 1
        width = max(columns_per_group(group_size, k), 1)
        groups = 1 if group_size == -1 else ceil_div(k, width)
        grouped = pad(matrix.float(), (0, groups * width - k)).unflatten(1, (groups, width))
        low, high = grouped.amin(2, keepdim=True).clamp(max=0), grouped.amax(2, keepdim=True).clamp(min=0)
        # The halves are exact, and their difference cannot overflow.
        half_range = torch.maximum(-low, high) if symmetric else high / 2 - low / 2
        scales = (half_range / (largest / 2)).clamp(min=SMALLEST_SCALE)
        zeros = torch.full_like(scales, 2 ** (cls.bits - 1)) if symmetric else (-low / scales).round().clamp(0, largest)
        codes = (grouped / scales).round_().add_(zeros).clamp_(0, largest).byte().flatten(1)[:, :k]
        return cls.from_codes(codes, scales[..., 0], zeros[..., 0].byte(), group_size=group_size)

    def _dequantize(self, dtype: torch.dtype) -> Tensor:
        k = self.stored.shape[1]
        group = torch.arange(k, device=self.device) // self.group_width
        stored = self.stored_codes().to(dtype).sub_(self.zeros[:, group]).mul_(self.scales[:, group])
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
        codes = self.stored_codes()
        groups = torch.arange(codes.shape[1], device=self.device)[None] // self.group_width
        if self.order is not None:
            codes, groups = (restore_columns(each, self.order, self.shape[1]) for each in (codes, groups))
        codes, g_idx = codes[:, columns], groups[0, columns]
        if self.group_size == -1:
            return self.from_codes(codes, self.scales, self.zeros, group_size=-1)
        width = math.gcd(self.group_size, columns.start, len(g_idx))
        if self.order is None and width % 16 == 0:
            kept = g_idx[::width]
            return self.from_codes(codes, self.scales[:, kept], self.zeros[:, kept], group_size=width)
        # On the meta device `from_codes` cannot tell which groups are in use, and takes the count from the columns.
        used, g_idx = (g_idx[:: self.group_size], g_idx) if g_idx.is_meta else g_idx.unique(return_inverse=True)
        scales, zeros = self.scales[:, used], self.zeros[:, used]
        return self.from_codes(codes, scales, zeros, group_size=self.group_size, g_idx=g_idx)
