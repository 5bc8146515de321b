"""Launches silu_mul.cu."""

from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.ops.silu_mul import SiluMul
from infiniops.utils.arithmetic import ceil_div

from ..jit.arguments import run_length, view
from ..jit.kernel import cached_kernel


def silu_mul(plan: Plan, call: Call, operands: SiluMul, out: Tensor) -> None:
    run, threads = run_length(operands.gate, operands.up, out), 128
    cached_kernel("elementwise/silu_mul", call.device, threads, T=call.dtype, VEC_SIZE=run, THREADS=threads).plan(
        plan, ceil_div(out.numel(), threads * run), *view(operands.gate), *view(operands.up), out, *out.shape
    )
