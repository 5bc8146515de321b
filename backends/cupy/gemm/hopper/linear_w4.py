"""Launches hopper/linear_w4.cu, and knows which of its tiles fit and are likely to be fastest."""

from functools import cache
from itertools import product
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from infiniops.backend import Call, Device, Gemm, Plan
from infiniops.formats.w4 import W4Weight
from infiniops.utils.arithmetic import ceil_div

from ...jit.arguments import view
from ...jit.kernel import Kernel
from ...jit.tensor_map import TensorMap
from ..fragment_layout import stage_groups
from .align_rows import with_aligned_rows
from .wgmma import wgmma


class W4Gemm(NamedTuple):
    """What either kernel for 4-bit weights takes. Only int8 tokens have scales."""

    tokens: Tensor
    token_scales: Tensor | None
    weight: W4Weight
    bias: Tensor | None


class W4Tiling(NamedTuple):
    tokens: int
    outputs: int
    multicast: int
    """How many blocks, side by side, share their tokens."""
    splits: int
    """How many blocks divide K. One of these two is 1."""
    depth: int
    """A stage holds this many times 128 bytes of each token."""

    def shared_bytes(self, token_size: int, group_width: int, stages: int) -> int:
        """The size of `SharedStorage`."""
        columns = self.depth * 128 // token_size
        weights = self.outputs * (columns // 2 + 5 * stage_groups(columns, group_width, columns))
        stage = 1024 * ceil_div(128 * self.depth * self.tokens + weights, 1024) + 16
        trays, terms = 4 * self.outputs * gcd(self.tokens, 64) // self.splits, 4 * (self.outputs + self.tokens)
        mail = 2 * self.outputs * (self.tokens * (self.splits - 1) + 1)
        return 1024 * ceil_div(stages * stage + trays + mail + terms + 64, 1024)

    def stages(self, token_size: int, group_width: int, device: Device) -> int:
        """As many as fit."""
        return sum(self.shared_bytes(token_size, group_width, each) <= device.shared_memory for each in range(1, 33))


def ranked_tilings(call: Call[Gemm], token_size: int) -> list[W4Tiling]:
    """Best first."""
    rows = max(call.rows, 16)
    usable = (32, 64, 128, 192, 256, *(160, 224) * (token_size == 2))  # int8 goes 64 tokens at a time.
    heights = [height for height in usable if height <= rows] or [16]
    shapes = [
        W4Tiling(tokens, outputs, multicast, splits, depth=1)
        for tokens, outputs, (multicast, splits) in product(heights, (64, 128, 192, 256), ((1, 1), (2, 1), (1, 2)))
        if tokens * outputs <= 32 * 1024 and (outputs < 256 or tokens <= 32 * token_size)  # What registers hold.
        if (outputs < 192 or tokens <= 128) and (multicast == 1 or rows >= 512)
        # Blocks that split K do not stay for a second tile, and starting another is slow.
        if splits == 1 or ceil_div(rows, tokens) * ceil_div(call.problem.n, outputs) * splits <= call.device.sm_count
    ]
    shapes.sort(key=lambda each: _cost(each, call))
    return [_deepened(each, call.device, token_size) for each in shapes[:10]]


def _cost(tiling: W4Tiling, call: Call[Gemm]) -> float:
    """The rounds that the SMs need, times a tile's work. The weights of the terms were fitted to an H100's times.

    A wgmma with its operand in registers takes nearly as long for a few tokens as for 128.
    """
    (tokens, outputs, multicast, splits, _), (n, k, _) = tiling, call.problem
    blocks = ceil_div(call.rows, tokens) * ceil_div(n, multicast * outputs) * multicast * splits
    step = outputs / 64 * (max(tokens / 2, 66) + 8) + 0.26 * tokens / multicast + 3 * (multicast - 1)
    work = k / 16 / splits * step + 500 + 0.47 * tokens * outputs * (splits - 1)
    return ceil_div(blocks, call.device.sm_count) * work


def _deepened(tiling: W4Tiling, device: Device, token_size: int) -> W4Tiling:
    """As deep as leaves three stages, and room in the registers for a stage's codes."""
    most = 4 * token_size if tiling.outputs <= 128 or tiling.tokens <= 32 else 2
    deeper = (tiling._replace(depth=depth) for depth in (8, 4, 2) if depth <= most)
    return next((each for each in deeper if each.stages(token_size, 128, device) >= 3), tiling)


def serves(tokens: Tensor, weight: W4Weight, out: Tensor) -> bool:
    """An int8 instruction takes 32 columns, which must lie in one group."""
    whole_steps = weight.group_width * tokens.element_size() % 32 == 0
    return whole_steps and out.element_size() == 2 and tokens.numel() > 0 and max(out.shape) < 2**30


def plan_gemm(plan: Plan, device: Device, gemm: W4Gemm, out: Tensor, tilings: list[W4Tiling]) -> None:
    """Build every tiling, and launch the first."""
    tokens, token_scales, weight, bias = gemm
    tokens, (m, n), aligned = with_aligned_rows(plan, device, tokens), out.shape, TensorMap.can_write(out)
    dtypes = tokens.dtype, out.dtype, (out if bias is None else bias).dtype
    kernel, *_ = [_kernel(device, each, weight.group_width, *dtypes, aligned) for each in tilings]
    tiling = tilings[0]
    tiles, columns = tiling.outputs // 16, tiling.depth * 128 // tokens.element_size()
    groups = stage_groups(columns, weight.group_width, columns)
    clusters = ceil_div(m, tiling.tokens) * ceil_div(n, tiling.multicast * tiling.outputs)
    resident = clusters if tiling.splits > 1 else min(clusters, device.sm_count // tiling.multicast)
    kernel.plan(
        plan,
        resident * tiling.multicast * tiling.splits,
        *(token_scales, *view(bias), out, n, *view(None), 0, m, n, tokens.shape[1]),
        maps=(
            TensorMap.of_lines(tokens, tiling.tokens // tiling.multicast),
            TensorMap.of_lines(tokens, m % tiling.tokens or 1),
            TensorMap.of_pieces(weight.codes, 128, tiles, columns // 64),
            TensorMap.of_pieces(weight.scales, 16, tiles, groups),
            TensorMap.of_pieces(weight.zeros, 16, tiles, groups),
            TensorMap.of_result(out, gcd(tiling.tokens, 64), 16),
        ),
    )


@cache
def _kernel(
    device: Device,
    tiling: W4Tiling,
    group_width: int,
    token: torch.dtype,
    out: torch.dtype,
    bias: torch.dtype,
    aligned: bool,
) -> Kernel:
    stages = tiling.stages(token.itemsize, group_width, device)
    width = min(tiling.tokens, 64) if token == torch.int8 else tiling.tokens
    return Kernel(
        "gemm/hopper/linear_w4",
        device,
        2 * tiling.outputs + 128,
        tiling.shared_bytes(token.itemsize, group_width, stages),
        tiling.multicast * tiling.splits,
        **{field.upper(): value for field, value in tiling._asdict().items()},
        CLUSTER=tiling.multicast * tiling.splits,
        STAGES=stages,
        WGMMA=wgmma(token, width, a_in_registers=True),
        WGMMA_N=width,
        GROUP_WIDTH=group_width,
        In=token,
        Out=out,
        Bias=bias,
        OUT_ALIGNED=int(aligned),
        SWAP_AB=1,
        DEFERRED_EPILOGUE=0,
        GROUPED=0,
        Size=torch.int32,
    )
