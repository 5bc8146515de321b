"""The launcher of add_rms_norm.cu: the fused residual add and RMSNorm."""

from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.ops.add_rms_norm import AddRMSNorm
from infiniops.utils.arithmetic import ceil_div

from ..jit.arguments import vector_size, view
from ..jit.kernel import cached_kernel


def add_rms_norm(plan: Plan, call: Call, operands: AddRMSNorm, normed: Tensor, total: Tensor | None = None) -> None:
    residual, addend, weight, (m, k) = operands.residual, operands.addend, operands.weight, normed.shape
    vec_size = vector_size(residual, addend, weight, normed)
    threads = min(32 * ceil_div(k, 32 * vec_size), 1024)
    settings = {
        "ADDS": total is not None,
        "VEC_SIZE": vec_size,
        "THREADS": threads,
        "ONE_PASS": k <= threads * vec_size,
    }
    cached_kernel("elementwise/add_rms_norm", call.device, threads, T=call.dtype, Weight=weight.dtype, **settings).plan(
        plan,
        m,
        *(*view(residual), *view(addend, rank=2), *view(weight), normed, total, k),
        floats=(operands.eps,),
    )
