"""Launches silu_mul.cu."""

from torch import Tensor

from infiniops.backend import Call
from infiniops.ops.silu_mul import SiluMul
from infiniops.utils.arithmetic import ceil_div

from ..jit.kernel import cached_kernel, run_length, view


def silu_mul(call: Call, operands: SiluMul, out: Tensor) -> None:
    run, threads = run_length(operands.gate, operands.up, out), 128
    cached_kernel("silu_mul", call.device, threads, T=call.dtype, RUN=run, THREADS=threads).launch(
        ceil_div(out.numel(), threads * run), *view(operands.gate), *view(operands.up), out.data_ptr(), *out.shape
    )
