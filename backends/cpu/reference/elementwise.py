"""The definitions of the operators that make one pass over their rows."""

from torch import Tensor
from torch.nn.functional import silu

from infiniops.backend import Call
from infiniops.ops.add_rms_norm import AddRMSNorm, rms_norm
from infiniops.ops.rotate_and_cache import RotateAndCache
from infiniops.ops.silu_mul import SiluMul
from infiniops.ops.write_kv_cache import WriteKVCache


def add_rms_norm(call: Call, operands: AddRMSNorm, normed: Tensor, total: Tensor | None = None) -> None:
    x = operands.residual
    if total is not None and operands.addend is not None:
        x = total.copy_(x + operands.addend)
    normed.copy_(rms_norm(x, operands.weight, operands.eps))


def silu_mul(call: Call, operands: SiluMul, out: Tensor) -> None:
    out.copy_(silu(operands.gate.float()) * operands.up)


def rotate_and_cache(call: Call, operands: RotateAndCache, out: Tensor) -> None:
    query, write = operands.rotate()
    write.write_by_indexing()
    out.copy_(query)


def write_kv_cache(call: Call, operands: WriteKVCache) -> None:
    operands.write_by_indexing()
