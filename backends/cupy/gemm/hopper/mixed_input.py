"""The launcher of hopper/mixed_input.cu, the warp-specialized mixed-input GEMM, and its tile heuristic."""

from functools import cache
from itertools import product
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from infiniops.backend import Call, Device, Gemm, Plan, QuantizedWeight
from infiniops.utils.arithmetic import ceil_div

from ...formats.weight_formats import KernelFormat, kernel_format, weight_tensors, weight_views
from ...jit.arguments import view
from ...jit.kernel import Kernel
from ...jit.tensor_map import TensorMap
from ..align_rows import with_aligned_rows
from .wgmma import wgmma


class MixedInputGemm(NamedTuple):
    """The operands of both mixed-input kernels. Only int8 tokens have scales, and the weight has no order."""

    tokens: Tensor
    token_scales: Tensor | None
    weight: QuantizedWeight
    bias: Tensor | None


class WgmmaTiling(NamedTuple):
    tokens: int
    outputs: int
    multicast: int
    """How many blocks, adjacent along N, receive one TMA multicast of the tokens."""
    splits: int
    """The split-K factor. Either this or `multicast` is 1."""
    depth: int
    """A pipeline stage holds this many times 128 bytes of each token."""

    def shared_bytes(self, token_size: int, weight_format: KernelFormat, stages: int) -> int:
        """Return the size of `SharedStorage` in mixed_input_storage.cuh."""
        columns = self.depth * 128 // token_size
        weights = sum(self.outputs * each or 1 for each in weight_format.row_bytes(columns))  # See `Optional`.
        stage = 1024 * ceil_div(128 * self.depth * self.tokens + weights, 1024) + 16
        staging = 4 * self.outputs * gcd(self.tokens, 64) // self.splits
        epilogue_inputs = 4 * (self.outputs * (2 if weight_format.output_scales else 1) + self.tokens)
        dsmem = 2 * self.outputs * (self.tokens * (self.splits - 1) + 1)
        return 1024 * ceil_div(stages * stage + staging + dsmem + epilogue_inputs + 64, 1024)

    def stages(self, token_size: int, weight_format: KernelFormat, device: Device) -> int:
        """Return the most pipeline stages that fit in shared memory."""
        sizes = (self.shared_bytes(token_size, weight_format, stages) for stages in range(1, 33))
        return sum(size <= device.shared_memory for size in sizes)


def ranked_tilings(call: Call[Gemm], token_size: int, weight_format: KernelFormat) -> list[WgmmaTiling]:
    """Return the candidate tilings, in order of estimated cost."""
    rows = max(call.rows, 16)
    usable = (32, 64, 128, 192, 256, *(160, 224) * (token_size == 2))  # An int8 wgmma takes 64 tokens at a time.
    heights = [height for height in usable if height <= rows] or [16]
    shapes = [
        WgmmaTiling(tokens, outputs, multicast, splits, depth=1)
        for tokens, outputs, (multicast, splits) in product(heights, (64, 128, 192, 256), ((1, 1), (2, 1), (1, 2)))
        # The accumulators must fit in registers.
        if tokens * outputs <= 32 * 1024 and (outputs < 256 or tokens <= 32 * token_size)
        if (outputs < 192 or tokens <= 128) and (multicast == 1 or rows >= 512)
        # Split-K blocks are not persistent, and starting a second wave of them is slow.
        if splits == 1 or ceil_div(rows, tokens) * ceil_div(call.problem.n, outputs) * splits <= call.device.sm_count
    ]
    shapes.sort(key=lambda each: _cost(each, call))
    return [_deepened(each, call.device, token_size, weight_format) for each in shapes[:10]]


def _cost(tiling: WgmmaTiling, call: Call[Gemm]) -> float:
    """Estimate the cost as the number of waves times one tile's work. The coefficients were fitted on an H100.

    A wgmma with its A operand in registers takes nearly as long for a few tokens as for 128.
    """
    (tokens, outputs, multicast, splits, _), (n, k, _) = tiling, call.problem
    blocks = ceil_div(call.rows, tokens) * ceil_div(n, multicast * outputs) * multicast * splits
    step = outputs / 64 * (max(tokens / 2, 66) + 8) + 0.26 * tokens / multicast + 3 * (multicast - 1)
    work = k / 16 / splits * step + 500 + 0.47 * tokens * outputs * (splits - 1)
    return ceil_div(blocks, call.device.sm_count) * work


def _deepened(tiling: WgmmaTiling, device: Device, token_size: int, weight_format: KernelFormat) -> WgmmaTiling:
    """Return the tiling with the deepest stages such that three fit, and one stage's codes fit in registers."""
    most = 4 * token_size if tiling.outputs <= 128 or tiling.tokens <= 32 else 2
    deeper = (tiling._replace(depth=depth) for depth in (8, 4, 2) if depth * weight_format.bits <= 4 * most)
    return next((each for each in deeper if each.stages(token_size, weight_format, device) >= 3), tiling)


def supports(tokens: Tensor, weight: QuantizedWeight, out: Tensor) -> bool:
    """Whether the kernel accepts these operands. An int8 wgmma takes 32 columns, which must lie in one group."""
    whole_steps = kernel_format(weight).group_width * tokens.element_size() % 32 == 0
    return whole_steps and out.element_size() == 2 and tokens.numel() > 0 and max(out.shape) < 2**30


def plan_gemm(plan: Plan, device: Device, gemm: MixedInputGemm, out: Tensor, tilings: list[WgmmaTiling]) -> None:
    """Build the kernel of every tiling, and add a launch of the first to the plan."""
    tokens, token_scales, weight, bias = gemm
    tokens, (m, n), aligned = with_aligned_rows(plan, device, tokens), out.shape, TensorMap.can_write(out)
    dtypes = tokens.dtype, out.dtype, (out if bias is None else bias).dtype
    weight_format, (codes, scales, zeros, _) = kernel_format(weight), weight_tensors(weight)
    kernel, *_ = [_kernel(device, each, weight_format, *dtypes, aligned) for each in tilings]
    tiling = tilings[0]
    tiles, columns = tiling.outputs // 16, tiling.depth * 128 // tokens.element_size()
    groups = weight_format.stage_groups(columns)
    clusters = ceil_div(m, tiling.tokens) * ceil_div(n, tiling.multicast * tiling.outputs)
    resident = clusters if tiling.splits > 1 else min(clusters, device.sm_count // tiling.multicast)
    unused = TensorMap(codes, None)
    kernel.plan(
        plan,
        resident * tiling.multicast * tiling.splits,
        *(token_scales, *view(bias), out, n, *view(None), 0, m, n, tokens.shape[1], *weight_views(weight)),
        maps=(
            TensorMap.of_operand(tokens, tiling.tokens // tiling.multicast),
            TensorMap.of_operand(tokens, m % tiling.tokens or 1),
            TensorMap.of_packed(codes, 128, tiles, columns * weight_format.bits // 256),
            *(unused if each is None else TensorMap.of_packed(each, 16, tiles, groups) for each in (scales, zeros)),
            TensorMap.of_result(out, gcd(tiling.tokens, 64), 16),
        ),
    )


@cache
def _kernel(
    device: Device,
    tiling: WgmmaTiling,
    weight_format: KernelFormat,
    token: torch.dtype,
    out: torch.dtype,
    bias: torch.dtype,
    aligned: bool,
) -> Kernel:
    stages = tiling.stages(token.itemsize, weight_format, device)
    wgmma_n = min(tiling.tokens, 64) if token == torch.int8 else tiling.tokens
    return Kernel(
        "gemm/hopper/mixed_input",
        device,
        2 * tiling.outputs + 128,
        tiling.shared_bytes(token.itemsize, weight_format, stages),
        tiling.multicast * tiling.splits,
        **{field.upper(): value for field, value in tiling._asdict().items()},
        CLUSTER=tiling.multicast * tiling.splits,
        STAGES=stages,
        WGMMA=wgmma(token, wgmma_n, a_in_registers=True),
        WGMMA_N=wgmma_n,
        **weight_format.settings(),
        In=token,
        Out=out,
        Bias=bias,
        OUT_ALIGNED=int(aligned),
        SWAP_AB=1,
        DEFERRED_EPILOGUE=0,
        GROUPED=0,
        Size=torch.int32,
    )
