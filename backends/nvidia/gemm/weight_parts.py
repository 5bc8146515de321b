"""Each weight format as the GEMM reads it: which of its tensors play which part."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from infiniops.backend import PLAIN, Device
from infiniops.formats.block_scales import BLOCK

from ..codes import loadable

SCHEMES = ("w8a8", "fp8", "fp8_block", "w4a16", "w4a8", "w8a16", "fp8a16", "mxfp4", "nvfp4")


class Parts(NamedTuple):
    """A weight's tensors, each with a leading E in a stack. The shapes are those of the plain layout."""

    encoding: str
    codes: Tensor
    """[N, words or bytes]."""
    zeros: Tensor | None = None
    """[N, groups]."""
    tile_scales: Tensor | None = None
    """[N, groups], which multiply the decoded tile."""
    sum_scales: Tensor | None = None
    """[N / scale_rows, groups], which multiply each group's partial sums."""
    row_scales: Tensor | None = None
    """[N], which the epilogue applies."""
    group_width: int = BLOCK
    scale_rows: int = 1

    @property
    def groups(self) -> int:
        scales = self.tile_scales if self.sum_scales is None else self.sum_scales
        return 0 if scales is None else scales.shape[-1]

    @property
    def zeros_length(self) -> int:
        return 0 if self.zeros is None else self.zeros.shape[-1]

    def has_groups(self, k: int) -> bool:
        """Whether the scales change along a row of `k` columns. FP4's always count as doing so."""
        return self.encoding in ("mxfp4", "nvfp4") or (self.groups > 0 and self.group_width < k)

    @property
    def longest_step(self) -> int:
        """The step along K must divide this, so that no step's sums span two scales."""
        return BLOCK if self.sum_scales is None else self.group_width


def parts_of(weight: Any, dtype: torch.dtype, device: Device) -> Parts:
    """Take apart a weight, with no order, that multiplies tokens of `dtype`."""
    match weight.scheme:
        case "w4a16" | "w4a8" | "w8a16":
            groups = {"zeros": weight.zeros, "sum_scales": weight.scales, "group_width": weight.group_width}
            return Parts(f"uint{weight.bits}", weight.codes, **groups)
        case "w8a8" | "fp8":
            return Parts("8-bit", loadable(weight.packed, device), row_scales=weight.scale)
        case "fp8_block":
            return Parts("8-bit", loadable(weight.packed, device), sum_scales=weight.scale, scale_rows=BLOCK)
        case "fp8a16":
            return Parts("8-bit", loadable(weight.codes, device), row_scales=weight.scales)
        case "mxfp4" | "nvfp4" if weight.layout != PLAIN:  # A word holds the scales of two groups.
            scales = {"tile_scales": weight.scales, "row_scales": getattr(weight, "global_scales", None)}
            return Parts(weight.scheme, weight.codes, **scales, group_width=2 * weight.block[1])
        case "mxfp4" if dtype == torch.float16:  # The scales reach far beyond float16's range.
            return Parts("mxfp4", weight.codes, sum_scales=weight.scales, group_width=32)
        case "mxfp4":
            return Parts("mxfp4", weight.codes, tile_scales=weight.scales, group_width=32)
    scales = {"tile_scales": weight.scales.view(torch.uint8), "row_scales": weight.global_scales}
    return Parts("nvfp4", weight.codes, **scales, group_width=16)
