"""The launcher of rotate_and_cache.cu: RoPE, fused with the QK norm and the KV cache write."""

from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.ops.rotate_and_cache import RotateAndCache
from infiniops.utils.arithmetic import ceil_div

from ..jit.arguments import dtype_of, view
from ..jit.kernel import cached_kernel
from .write_kv_cache import WARPS, write_fields, write_floats, write_settings


def rotate_and_cache(plan: Plan, call: Call, operands: RotateAndCache, out: Tensor) -> None:
    write, (tokens, heads, _) = operands.write, out.shape
    types = {"CosSin": operands.cos.dtype, "QueryNorm": dtype_of(operands.q_norm), "KeyNorm": dtype_of(operands.k_norm)}
    cached_kernel("elementwise/rotate_and_cache", call.device, 32 * WARPS, **write_settings(write), **types).plan(
        plan,
        ceil_div(tokens * (heads + 2 * write.key.shape[1]), WARPS),
        *(*view(operands.query), *view(operands.cos), *view(operands.sin)),
        *(*view(operands.q_norm), *view(operands.k_norm), out, heads, *write_fields(write)),
        floats=(*write_floats(write), operands.eps),
    )
