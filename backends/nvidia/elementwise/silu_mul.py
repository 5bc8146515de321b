"""The SwiGLU activation. A program takes one block of one row."""

import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Call, Elementwise, Plan
from infiniops.ops.silu_mul import SiluMul
from infiniops.utils.arithmetic import ceil_div

from ..kernel import Kernel, dependent_launch, wait_for_previous

_BLOCK = 1024


def silu_mul(plan: Plan, call: Call, operands: SiluMul, out: Tensor) -> None:
    gate, up, (m, n) = operands.gate, operands.up, out.shape
    arguments = gate, up, out, n, gate.stride(), up.stride()
    _silu_mul.plan(plan, m * ceil_div(n, _BLOCK), *arguments, BLOCK=_BLOCK, **dependent_launch(call.device))


def declines(call: Call[Elementwise]) -> str | None:
    programs = call.rows * ceil_div(call.problem.width, _BLOCK)
    return "more than 2^30 blocks of rows could outgrow the grid" if programs > 2**30 else None


@Kernel
@triton.jit
def _silu_mul(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    gate_stride: tl.tuple,
    up_stride: tl.tuple,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous(PDL)
    program, blocks = tl.program_id(0), tl.cdiv(n, BLOCK)
    row, columns = (program // blocks).to(tl.int64), (program % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(gate + row * gate_stride[0] + columns * gate_stride[1], mask=columns < n).to(tl.float32)
    y = tl.load(up + row * up_stride[0] + columns * up_stride[1], mask=columns < n).to(tl.float32)
    tl.store(out + row * n + columns, (x * tl.sigmoid(x) * y).to(out.dtype.element_ty), mask=columns < n)
