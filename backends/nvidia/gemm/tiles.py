"""What both Triton GEMMs share: the tile sizes, the swizzled tile order and the epilogue."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Device
from infiniops.utils.arithmetic import ceil_div

# Hopper's fp8 accumulator keeps about 14 bits, so partial sums are promoted to float32 after this many terms.
PROMOTION_INTERVAL = tl.constexpr(64)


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
        """Limit the pipeline to two stages on AMD's GPUs, which have only 64 KB of shared memory."""
        return self._replace(stages=2) if device.vendor == "amd" else self


def float32_precision(device: Device) -> str:
    """Return the `tl.dot` precision that keeps float32's accuracy. AMD's matrix cores take float32 natively."""
    return "ieee" if device.vendor == "amd" else "tf32x3"


def check_dot_dtype(device: Device, dtype: torch.dtype) -> None:
    """Refuse what Triton's interpreter gets wrong: its `tl.dot` takes the bits of bfloat16 for integers."""
    if device.kind == "cpu" and dtype == torch.bfloat16:
        raise NotImplementedError("Triton's interpreter cannot multiply bfloat16 matrices: use float16 or float32")


@triton.jit
def locate_tile(n: tl.tensor, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's tile index along M and its first output column, as int64.

    The tile order is swizzled in bands of 8 tiles along M, so that programs that run together share operands in L2.
    """
    n_tiles = tl.cdiv(n, BLOCK_N)
    band, index = tl.program_id(0) // (8 * n_tiles), tl.program_id(0) % (8 * n_tiles)
    height = tl.minimum(tl.num_programs(0) // n_tiles - 8 * band, 8)
    return (8 * band + index % height).to(tl.int64), (index // height).to(tl.int64) * BLOCK_N


@triton.jit
def finish_step(WGMMA: tl.constexpr) -> None:
    """End a step of a loop whose `wgmma` takes decoded weights from registers, by waiting for it.

    Triton would let it run on into the next step, where ptxas before 13.3 overwrites the registers that it still reads.
    """
    if WGMMA:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def store_tile(
    acc: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
) -> None:
    """The epilogue: add the bias, round once and store. `tokens` and `outputs` broadcast to the shape of `acc`."""
    if bias is not None:
        acc += tl.load(bias + outputs * bias_stride, mask=outputs < n).to(tl.float32)
    tl.store(out + tokens * n + outputs, acc.to(out.dtype.element_ty), mask=(tokens < m) & (outputs < n))
