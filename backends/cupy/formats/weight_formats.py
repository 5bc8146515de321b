"""What a launcher needs to know of each weight format that the kernels decode (kernels/gemm/formats)."""

from typing import NamedTuple

import torch
from torch import Tensor

from infiniops.backend import PLAIN, QuantizedWeight
from infiniops.formats.integer import IntegerWeight
from infiniops.utils.arithmetic import ceil_div, strides

from ..jit.arguments import tile_bytes
from ..jit.compiler import Setting


class KernelFormat(NamedTuple):
    """A format policy of the kernels. To them, a group of FP4 is 64 columns with the bytes of all their scales."""

    name: str
    """The name of its C++ type."""
    bits: int
    group_width: int = 128
    scale_bytes: int = 0
    zero_bytes: int = 0
    """The sizes of one row's scale and zero point for a group. They are 0 where the format has none."""
    output_scales: str | None = None
    """The weight's field that holds a float32 scale for each output."""
    integer_scale: torch.dtype = torch.float32
    """The dtype of an integer weight's scales."""

    def settings(self) -> dict[str, Setting]:
        return {"Format": f"struct {self.name}", "GROUP_WIDTH": self.group_width, "IntegerScale": self.integer_scale}

    def stage_groups(self, columns: int, start: int | None = None) -> int:
        """Return the most groups that a pipeline stage can touch: `StageGroups::COUNT` in format.cuh."""
        start, width = start or columns, self.group_width
        nested = start % width == 0 or (start == columns and width % columns == 0)
        return ceil_div(columns, width) if nested else columns // width + 2

    def row_bytes(self, columns: int, start: int | None = None) -> tuple[int, int, int]:
        """Return the sizes of one output's codes, scales and zero points in a prepacked stage."""
        groups = self.stage_groups(columns, start)
        return columns * self.bits // 8, groups * self.scale_bytes, groups * self.zero_bytes

    def tma_bytes(self, tiles: int, columns: int) -> int:
        """Return the size of a `TmaWeights` in tma_weights.cuh. An array that a format lacks takes a byte."""
        codes, scales, zeros = (16 * tiles * each for each in self.row_bytes(columns))
        return codes + (tile_bytes(1, scales) + tile_bytes(1, zeros) if zeros else tile_bytes(1, scales + 2))

    def stage_bytes(self, outputs: int, columns: int, plain: bool, start: int | None = None) -> int:
        """Return the size of a `Stage` in weight_loaders.cuh, whose tiles have rows of a multiple of 128 bytes."""
        sizes = self.row_bytes(columns, start)
        if plain:
            return outputs * 128 * ceil_div(sizes[0], 128)
        return outputs * sum(8 * ceil_div(each, 8) for each in sizes) + 128 * (0 in sizes)  # See `AbsentLoader`.


_INT4 = KernelFormat("Int4Format", bits=4, scale_bytes=4, zero_bytes=1)

KERNEL_FORMATS = {
    "w4a16": _INT4,
    "w4a8": _INT4,
    "w8a16": KernelFormat("Int8Format", bits=8, scale_bytes=4, zero_bytes=1),
    "fp8a16": KernelFormat("Fp8Format", bits=8, output_scales="scales"),
    "mxfp4": KernelFormat("Mxfp4Format", bits=4, group_width=64, scale_bytes=2),
    "nvfp4": KernelFormat("Nvfp4Format", bits=4, group_width=64, scale_bytes=4, output_scales="global_scales"),
}
"""The formats by scheme. An integer weight has a group width and scales of its own, which `kernel_format` fills in."""


def kernel_format(weight: QuantizedWeight) -> KernelFormat:
    found = KERNEL_FORMATS[weight.scheme]
    if not isinstance(weight, IntegerWeight):
        return found
    scales = weight.scales
    return found._replace(group_width=weight.group_width, scale_bytes=scales.itemsize, integer_scale=scales.dtype)


class WeightTensors(NamedTuple):
    """A weight's tensors by their roles in a kernel."""

    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    output_scales: Tensor | None


def weight_tensors(weight: QuantizedWeight) -> WeightTensors:
    found, tensors = KERNEL_FORMATS[weight.scheme], weight.tensors
    scales = tensors["scales"] if found.scale_bytes else None
    return WeightTensors(tensors["codes"], scales, tensors.get("zeros"), tensors.get(found.output_scales or ""))


def weight_views(weight: QuantizedWeight) -> tuple[Tensor | int | None, ...]:
    """Return the fields of a `WeightViews` (format.cuh). In a stack, each expert's rows follow the previous one's."""
    codes, scales, zeros, output_scales = weight_tensors(weight)
    tensors = codes, scales, output_scales if zeros is None else zeros
    groups = 0 if scales is None else scales.shape[-1] // (1 if weight.layout == PLAIN else 16)
    fields: list[Tensor | int | None] = []
    for each in tensors:
        fields += (None, 0, 0) if each is None else (each, *strides(each, 3)[-2:])
    return *fields, groups
