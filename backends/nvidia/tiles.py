"""What both matrix products share: their tiles, the order in which they are visited, and the last step."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Device
from infiniops.utils.arithmetic import ceil_div


class Tiles(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int

    def programs(self, out: Tensor, spare_row_tiles: int = 0) -> int:
        return (ceil_div(out.shape[0], self.m) + spare_row_tiles) * ceil_div(out.shape[1], self.n)

    def settings(self) -> dict[str, int]:
        sizes = {"BLOCK_M": self.m, "BLOCK_N": self.n, "BLOCK_K": self.k}
        return {**sizes, "num_warps": self.warps, "num_stages": self.stages}

    def fitted(self, device: Device) -> "Tiles":
        """The 64 KB of shared memory on AMD's GPUs have no room for a deep pipeline."""
        return self._replace(stages=2) if device.vendor == "amd" else self


def float32_precision(device: Device) -> str:
    """How `tl.dot` keeps float32 operands whole. AMD's matrix cores take them as they are."""
    return "ieee" if device.vendor == "amd" else "tf32x3"


@triton.jit
def locate_tile(n: tl.tensor, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's tile of rows, and its outputs, as int64. Tiles go in bands of 8 rows, to share operands in L2."""
    across = tl.cdiv(n, BLOCK_N)
    band, place = tl.program_id(0) // (8 * across), tl.program_id(0) % (8 * across)
    height = tl.minimum(tl.num_programs(0) // across - 8 * band, 8)
    return (8 * band + place % height).to(tl.int64), (place // height).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def store_tile(
    sums: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
) -> None:
    """Add the bias, round once and store. `tokens` and `outputs` broadcast to the shape of `sums`."""
    if bias is not None:
        sums += tl.load(bias + outputs * bias_stride, mask=outputs < n).to(tl.float32)
    tl.store(out + tokens * n + outputs, sums.to(out.dtype.element_ty), mask=(tokens < m) & (outputs < n))
