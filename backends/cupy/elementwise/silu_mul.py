"""The launcher of silu_mul.cu: the SwiGLU activation."""

from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.ops.silu_mul import SiluMul
from infiniops.utils.arithmetic import ceil_div

from ..jit.arguments import vector_size, view
from ..jit.kernel import cached_kernel


def silu_mul(plan: Plan, call: Call, operands: SiluMul, out: Tensor) -> None:
    vec_size, threads = vector_size(operands.gate, operands.up, out), 128
    cached_kernel("elementwise/silu_mul", call.device, threads, T=call.dtype, VEC_SIZE=vec_size, THREADS=threads).plan(
        plan, ceil_div(out.numel(), threads * vec_size), *view(operands.gate), *view(operands.up), out, *out.shape
    )
