"""The launcher of simt_attention.cu."""

from torch import Tensor

from infiniops.backend import Attention, Call, Plan
from infiniops.ops.kv_cache.attention import CacheAttention
from infiniops.utils.arithmetic import ceil_div

from ..jit.arguments import dtype_of, view
from ..jit.kernel import cached_kernel
from .ragged import ragged_batch

_WARPS, _MOST_HEADS = 4, 4


def simt_attention(
    plan: Plan, call: Call[Attention], operands: CacheAttention, out: Tensor, lse: Tensor | None = None
) -> None:
    (heads, kv_heads, head_dim), batch = call.problem, ragged_batch(operands)
    gqa_ratio = heads // kv_heads
    warp_heads = min(gqa_ratio, _MOST_HEADS)
    cached_kernel(
        *("attention/simt_attention", call.device, 32 * _WARPS),
        **batch.types,
        Start=batch.start_dtype,
        Length=operands.seq_lens.dtype,
        Sink=dtype_of(operands.sinks),
        Out=out.dtype,
        HEAD_DIM=head_dim,
        VALUE_DIM=operands.value_dim,
        HEADS=warp_heads,
        WARPS=_WARPS,
    ).plan(
        plan,
        ceil_div(batch.tokens * kv_heads * ceil_div(gqa_ratio, warp_heads), _WARPS),
        *(*batch.query_starts, *batch.views, *view(operands.seq_lens), *view(operands.sinks), out, lse),
        *(kv_heads, gqa_ratio, *operands.key_cache.shape[:2], batch.capacity, batch.window),
        floats=batch.floats,
    )
