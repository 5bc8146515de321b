"""The launcher of hopper/linear_w4.cu, the warp-specialized GEMM for 4-bit weights, and its tile heuristic."""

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
    """The operands of both GEMM kernels for 4-bit weights. Only int8 tokens have scales."""

    tokens: Tensor
    token_scales: Tensor | None
    weight: W4Weight
    bias: Tensor | None


class W4Tiling(NamedTuple):
    tokens: int
    outputs: int
    multicast: int
    """How many blocks, adjacent along N, receive one TMA multicast of the tokens."""
    splits: int
    """The split-K factor. Either this or `multicast` is 1."""
    depth: int
    """A pipeline stage holds this many times 128 bytes of each token."""

    def shared_bytes(self, token_size: int, group_width: int, stages: int) -> int:
        """Return the size of `SharedStorage` in w4_storage.cuh."""
        columns = self.depth * 128 // token_size
        weights = self.outputs * (columns // 2 + 5 * stage_groups(columns, group_width, columns))
        stage = 1024 * ceil_div(128 * self.depth * self.tokens + weights, 1024) + 16
        staging = 4 * self.outputs * gcd(self.tokens, 64) // self.splits
        epilogue_inputs = 4 * (self.outputs + self.tokens)
        dsmem = 2 * self.outputs * (self.tokens * (self.splits - 1) + 1)
        return 1024 * ceil_div(stages * stage + staging + dsmem + epilogue_inputs + 64, 1024)

    def stages(self, token_size: int, group_width: int, device: Device) -> int:
        """Return the most pipeline stages that fit in shared memory."""
        return sum(self.shared_bytes(token_size, group_width, each) <= device.shared_memory for each in range(1, 33))


def ranked_tilings(call: Call[Gemm], token_size: int) -> list[W4Tiling]:
    """Return the candidate tilings, in order of estimated cost."""
    rows = max(call.rows, 16)
    usable = (32, 64, 128, 192, 256, *(160, 224) * (token_size == 2))  # An int8 wgmma takes 64 tokens at a time.
    heights = [height for height in usable if height <= rows] or [16]
    shapes = [
        W4Tiling(tokens, outputs, multicast, splits, depth=1)
        for tokens, outputs, (multicast, splits) in product(heights, (64, 128, 192, 256), ((1, 1), (2, 1), (1, 2)))
        # The accumulators must fit in registers.
        if tokens * outputs <= 32 * 1024 and (outputs < 256 or tokens <= 32 * token_size)
        if (outputs < 192 or tokens <= 128) and (multicast == 1 or rows >= 512)
        # Split-K blocks are not persistent, and starting a second wave of them is slow.
        if splits == 1 or ceil_div(rows, tokens) * ceil_div(call.problem.n, outputs) * splits <= call.device.sm_count
    ]
    shapes.sort(key=lambda each: _cost(each, call))
    return [_deepened(each, call.device, token_size) for each in shapes[:10]]


def _cost(tiling: W4Tiling, call: Call[Gemm]) -> float:
    """Estimate the cost as the number of waves times one tile's work. The coefficients were fitted on an H100.

    A wgmma with its A operand in registers takes nearly as long for a few tokens as for 128.
    """
    (tokens, outputs, multicast, splits, _), (n, k, _) = tiling, call.problem
    blocks = ceil_div(call.rows, tokens) * ceil_div(n, multicast * outputs) * multicast * splits
    step = outputs / 64 * (max(tokens / 2, 66) + 8) + 0.26 * tokens / multicast + 3 * (multicast - 1)
    work = k / 16 / splits * step + 500 + 0.47 * tokens * outputs * (splits - 1)
    return ceil_div(blocks, call.device.sm_count) * work


def _deepened(tiling: W4Tiling, device: Device, token_size: int) -> W4Tiling:
    """Return the tiling with the deepest stages such that three fit, and one stage's codes fit in registers."""
    most = 4 * token_size if tiling.outputs <= 128 or tiling.tokens <= 32 else 2
    deeper = (tiling._replace(depth=depth) for depth in (8, 4, 2) if depth <= most)
    return next((each for each in deeper if each.stages(token_size, 128, device) >= 3), tiling)


def supports(tokens: Tensor, weight: W4Weight, out: Tensor) -> bool:
    """Whether the kernel accepts these operands. An int8 wgmma takes 32 columns, which must lie in one group."""
    whole_steps = weight.group_width * tokens.element_size() % 32 == 0
    return whole_steps and out.element_size() == 2 and tokens.numel() > 0 and max(out.shape) < 2**30


def plan_gemm(plan: Plan, device: Device, gemm: W4Gemm, out: Tensor, tilings: list[W4Tiling]) -> None:
    """Build the kernel of every tiling, and add a launch of the first to the plan."""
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
            TensorMap.of_operand(tokens, tiling.tokens // tiling.multicast),
            TensorMap.of_operand(tokens, m % tiling.tokens or 1),
            TensorMap.of_packed(weight.codes, 128, tiles, columns // 64),
            TensorMap.of_packed(weight.scales, 16, tiles, groups),
            TensorMap.of_packed(weight.zeros, 16, tiles, groups),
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
    wgmma_n = min(tiling.tokens, 64) if token == torch.int8 else tiling.tokens
    return Kernel(
        "gemm/hopper/linear_w4",
        device,
        2 * tiling.outputs + 128,
        tiling.shared_bytes(token.itemsize, group_width, stages),
        tiling.multicast * tiling.splits,
        **{field.upper(): value for field, value in tiling._asdict().items()},
        CLUSTER=tiling.multicast * tiling.splits,
        STAGES=stages,
        WGMMA=wgmma(token, wgmma_n, a_in_registers=True),
        WGMMA_N=wgmma_n,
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
