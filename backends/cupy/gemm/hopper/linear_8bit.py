"""The launcher of hopper/linear_8bit.cu, and the rules for when its fused quantization beats a separate kernel."""

from collections.abc import Container
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from infiniops.backend import Call, Device, Gemm, Plan
from infiniops.formats.casts import LARGEST_CODE, SMALLEST_SCALE
from infiniops.ops.linear_8bit import Linear8Bit
from infiniops.utils.arithmetic import ceil_div

from ...jit.arguments import tile_bytes, view
from ...jit.kernel import Kernel
from ...work_per_sm import tiles_per_sm
from ..multistage import WARP_K, Tiling

MOST_ROWS = 16


class Fused(NamedTuple):
    """A `Tiling` that covers the whole batch. It has no `tokens`, which is how a tuning table tells the two apart."""

    row_tiles: int
    row_warps: int
    k_warps: int
    stages: int
    cluster: int

    def tiling(self, tokens: int) -> Tiling:
        return Tiling(tokens, *self)

    def split_k_size(self, k: int) -> int:
        return WARP_K * ceil_div(k, self.cluster * WARP_K)

    def shared_bytes(self, tokens: int, k: int) -> int:
        """Return the size of `SharedStorage` in hopper/linear_8bit.cu."""
        tiling = self.tiling(tokens)
        storage = tiling.storage_bytes(tile_bytes(tiling.outputs, tiling.stage_k))
        return storage + tile_bytes(tokens, self.split_k_size(k)) + 128 + tile_bytes(1, 64 * self.cluster + 16)


class _Rule(NamedTuple):
    most_elements: int
    """The limit on the size of the input, M * K."""
    tiles_per_sm: Container[int]
    fused: Fused
    most_k: int = 2**30
    most_n: int = 2**62


# Every cluster quantizes all the tokens again. So the larger the input, the fewer clusters there should be, down to one
# block on each SM. Beyond that a separate quantizer is cheaper. With a short K, a block needs more outputs to amortize
# its prologue. With few outputs, only larger clusters fill the GPU. The first rule that matches is used.
_MANY = range(4, 2**30)
_RULES = (
    _Rule(32 * 1024, _MANY, Fused(2, 8, 1, 3, cluster=2), most_k=1024),
    _Rule(32 * 1024, _MANY, Fused(2, 4, 2, 3, cluster=2), most_k=2048),
    _Rule(8 * 1024, (3,), Fused(1, 2, 4, 4, cluster=2)),
    _Rule(64 * 1024, (3,), Fused(3, 2, 4, 3, cluster=2)),
    _Rule(16 * 1024, range(2**30), Fused(2, 1, 8, 3, cluster=2)),
    _Rule(64 * 1024, (1,), Fused(2, 2, 4, 3, cluster=4), most_n=1024),
    _Rule(56 * 1024, (1, 2), Fused(1, 2, 4, 4, cluster=2)),
    _Rule(32 * 1024, (4,), Fused(1, 2, 4, 4, cluster=2)),
    _Rule(32 * 1024, _MANY, Fused(2, 2, 4, 3, cluster=4)),
    _Rule(64 * 1024, (1, 2), Fused(1, 4, 2, 6, cluster=2)),
    _Rule(64 * 1024, (4,), Fused(1, 8, 2, 5, cluster=2)),
    _Rule(112 * 1024, (2,), Fused(1, 4, 4, 5, cluster=2)),
)


def fused_tilings(call: Call[Gemm]) -> tuple[list[Fused], list[Fused]]:
    """Return the tilings whose rules match the call, and then others for the tuner. All fit in shared memory."""
    (n, k, _), tiles = call.problem, tiles_per_sm(call)
    rules, elements = [rule for rule in _RULES if k <= rule.most_k and n <= rule.most_n], call.rows * k
    preferred = [rule.fused for rule in rules if elements <= rule.most_elements and tiles in rule.tiles_per_sm]
    others = [each._replace(stages=each.stages + more) for each in preferred[:1] for more in (-2, -1, 1)]
    others += [rule.fused for rule in rules if rule.most_elements / 4 <= elements <= 2 * rule.most_elements]

    def fitting(tilings: list[Fused]) -> list[Fused]:
        return [t for t in tilings if t.stages >= 2 and t.shared_bytes(call.rows, k) <= call.device.shared_memory]

    return fitting(preferred), fitting(others)


def plan_gemm(plan: Plan, call: Call[Gemm], operands: Linear8Bit, out: Tensor, fused: Fused) -> None:
    x, weight, bias, given = operands.input, operands.weight, operands.bias, operands.input_scale
    (m, k), n = x.shape, len(weight)
    dtypes = x.dtype, weight.dtype, (x if bias is None else bias).dtype
    kernel, outputs = _kernel(call.device, fused, call.rows, k, *dtypes, given is not None)
    kernel.plan(
        plan,
        fused.cluster * ceil_div(n, outputs),
        *(*view(x), *view(weight), *view(operands.weight_scale), given, out, *view(bias), m, n, k),
        floats=(LARGEST_CODE[weight.dtype], SMALLEST_SCALE),
    )


@cache
def _kernel(
    device: Device,
    fused: Fused,
    tokens: int,
    k: int,
    dtype: torch.dtype,
    code: torch.dtype,
    bias: torch.dtype,
    given_scale: bool,
) -> tuple[Kernel, int]:
    """Return the kernel, and the number of outputs that one cluster computes."""
    tiling = fused.tiling(tokens)
    kernel = Kernel(
        "gemm/hopper/linear_8bit",
        device,
        tiling.threads,
        fused.shared_bytes(tokens, k),
        fused.cluster,
        **tiling.constants(),
        SPLIT_K_SIZE=fused.split_k_size(k),
        VECS_PER_THREAD=min(ceil_div(tokens * fused.split_k_size(k) * dtype.itemsize, 16 * tiling.threads), 16),
        INPUT_ALIGNED=1,
        GIVEN_SCALE=int(given_scale),
        In=dtype,
        Out=dtype,
        Bias=bias,
        Code=code,
        MmaAccumulator=torch.int32 if code == torch.int8 else torch.float32,
    )
    return kernel, tiling.outputs
