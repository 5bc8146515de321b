"""Launches add_rms_norm.cu and silu_mul.cu."""

from torch import Tensor

from infiniops.backend import Call
from infiniops.ops.add_rms_norm import AddRMSNorm
from infiniops.ops.silu_mul import SiluMul
from infiniops.planning import ceil_div

from .kernel import cached_kernel, copy_bytes, view


def add_rms_norm(call: Call, operands: AddRMSNorm, normed: Tensor, total: Tensor | None = None) -> None:
    residual, addend, weight, (m, k) = operands.residual, operands.addend, operands.weight, normed.shape
    run = _run(residual, addend, weight, normed)
    threads = min(32 * ceil_div(k, 32 * run), 1024)
    settings = {"ADDS": total is not None, "RUN": run, "THREADS": threads}
    cached_kernel("add_rms_norm", call.device, threads, T=call.dtype, Weight=weight.dtype, **settings).launch(
        m,
        *(*view(residual), *view(addend, rank=2), *view(weight), normed.data_ptr(), view(total)[0], k),
        floats=(operands.eps,),
    )


def silu_mul(call: Call, operands: SiluMul, out: Tensor) -> None:
    run, threads = _run(operands.gate, operands.up, out), 128
    cached_kernel("silu_mul", call.device, threads, T=call.dtype, RUN=run, THREADS=threads).launch(
        ceil_div(out.numel(), threads * run), *view(operands.gate), *view(operands.up), out.data_ptr(), *out.shape
    )


def _run(*tensors: Tensor | None) -> int:
    """The length of a `Run` (numbers.cuh) that all of them allow."""
    given = [tensor for tensor in tensors if tensor is not None]
    return 16 // min(each.itemsize for each in given) if all(copy_bytes(each) == 16 for each in given) else 1
