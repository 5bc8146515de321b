"""The launcher of the 8-bit linear layers, which quantize the tokens in a fused prologue or in a separate kernel."""

from torch import Tensor

from infiniops.backend import Call, Gemm, Plan, Tunable
from infiniops.ops.linear_8bit import Linear8Bit
from infiniops.ops.scaled_gemm import plain_form

from ..elementwise.quantize import quantize
from ..jit.arguments import copy_bytes
from ..work_per_sm import tiles_per_sm
from .hopper import linear_8bit as hopper
from .hopper.linear_8bit import MOST_ROWS, Fused, fused_tilings
from .hopper.tiling import ranked_tilings
from .multistage import Tiling
from .scaled_mm import EitherTiling, scaled_mm


def linear_8bit(plan: Plan, call: Call[Gemm], operands: Linear8Bit, out: Tensor) -> None:
    tiling = None
    if call.device.has_wgmma and call.rows <= MOST_ROWS and not call.options and _aligned(operands):
        tiling = TILINGS.choose(call, plain_form(operands.weight.dtype, operands.fast_accum))
    if isinstance(tiling, Fused):
        hopper.plan_gemm(plan, call, operands, out, tiling)
    else:
        q, scale = operands.quantization().plan(plan, call, quantize)
        scaled_mm(plan, call, operands.gemm(q, scale), out, tiling)


def _aligned(operands: Linear8Bit) -> bool:
    return operands.input.numel() > 0 and copy_bytes(operands.input) == copy_bytes(operands.weight) == 16


def _candidates(call: Call[Gemm], form: str) -> list[Fused | EitherTiling]:
    # Small blocks leave room on every SM for the quantizer, whose blocks would otherwise crowd onto the few idle ones.
    shapes = ((8, 3), (4, 4), (4, 5)) if tiles_per_sm(call) == 1 else ((4, 4), (4, 5), (8, 3))
    small = [Tiling(call.rows, 1, 1, k_warps, stages) for k_warps, stages in shapes]
    wgmma = ranked_tilings(call, form)[:2]
    separate: list[EitherTiling] = [*small, *wgmma] if tiles_per_sm(call) <= 3 else [*wgmma, *small]
    preferred, others = fused_tilings(call)
    return list(dict.fromkeys([*preferred[:1], *separate, *others]))


TILINGS = Tunable("cupy.linear_8bit", _candidates)
