"""Paged decode attention with split-KV (flash-decoding) and an online softmax.

A program takes one KV split of one sequence, for up to `ROWS` (token, head) pairs that share a KV head (GQA packing).
split_kv.py chooses the number of splits and combines their results.
"""

import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Attention, Call, Plan
from infiniops.ops.attention_decode import AttentionDecode
from infiniops.utils.arithmetic import next_power_of_two, strides

from ..codes import loadable, widen
from ..gemm.tiles import float32_precision
from ..kernel import Kernel
from .paging import locate
from .split_kv import ROWS, combine_splits, plan_splits, store_partial, store_result

# The running maximum starts finite, as a row that has seen no key subtracts it from itself, and -inf would give NaN.
_LOWEST = tl.constexpr(-3.4e38)


def attention_decode(
    plan: Plan, call: Call[Attention], operands: AttentionDecode, out: Tensor, lse: Tensor | None = None
) -> None:
    (heads, kv_heads, head_dim), (pages, page_size) = call.problem, operands.key_cache.shape[:2]
    tensors = [loadable(each, call.device) for each in (operands.queries, operands.key_cache, operands.value_cache)]
    scales, vectors = (operands.k_scale, operands.v_scale), (operands.seq_lens, operands.sinks, operands.alibi_slopes)
    table, capacity = operands.block_table, operands.capacity
    schedule, padded_dim = plan_splits(plan, call, operands), max(next_power_of_two(head_dim), 32)
    _attention_decode.plan(
        plan,
        schedule.programs,
        *(*tensors, *scales, *vectors, table, out, lse, schedule.partials),
        *(each.stride() for each in tensors),
        *(None if each is None else strides(each, 3) for each in scales),
        *(0 if each is None else each.stride(0) for each in vectors),
        *((0, 0) if table is None else table.stride()),
        *(schedule.num_splits, operands.tokens, kv_heads, heads // kv_heads, head_dim, pages, page_size, capacity),
        *(min(operands.window or capacity, capacity), operands.scale, operands.softcap, operands.v_factor),
        PADDED_DIM=padded_dim,
        KEYS=min(64, 16384 // (padded_dim * out.element_size())),
        PRECISION=float32_precision(call.device),
        num_stages=2,
    )
    combine_splits(plan, schedule, out, lse, operands.v_factor)


@Kernel
@triton.jit(
    do_not_specialize=[
        *("length_stride", "sink_stride", "slope_stride", "table_row_stride", "table_column_stride"),
        *("num_splits", "tokens", "kv_heads", "gqa_ratio", "pages", "page_size", "capacity", "window"),
    ],
    do_not_specialize_on_alignment=["k_scales", "v_scales", "lengths", "sinks", "slopes", "table", "out", "lse"],
)
def _attention_decode(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    k_scales: tl.tensor,
    v_scales: tl.tensor,
    lengths: tl.tensor,
    sinks: tl.tensor,
    slopes: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    partials: tl.tensor,
    query_stride: tl.tuple,
    key_stride: tl.tuple,
    value_stride: tl.tuple,
    k_scale_stride: tl.tuple,
    v_scale_stride: tl.tuple,
    length_stride: tl.tensor,
    sink_stride: tl.tensor,
    slope_stride: tl.tensor,
    table_row_stride: tl.tensor,
    table_column_stride: tl.tensor,
    num_splits: tl.tensor,
    tokens: tl.tensor,
    kv_heads: tl.tensor,
    gqa_ratio: tl.tensor,
    head_dim: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    v_factor: tl.tensor,
    PADDED_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    program, row_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(tokens * gqa_ratio, ROWS)
    kv_head, rest = program % kv_heads, program // kv_heads
    pairs, rest = rest % row_blocks * ROWS + tl.arange(0, ROWS)[:, None], rest // row_blocks
    split, sequence = rest % num_splits, rest // num_splits
    token, head = pairs // gqa_ratio, kv_head * gqa_ratio + pairs % gqa_ratio
    d = tl.arange(0, PADDED_DIM).to(tl.int64)[None, :]
    row_mask = token < tokens
    query += sequence * query_stride[0] + token * query_stride[1] + head * query_stride[2] + d * query_stride[3]
    q = widen(tl.load(query, mask=row_mask & (d < head_dim), other=0.0), out.dtype.element_ty)

    length = tl.minimum(tl.maximum(tl.load(lengths + sequence * length_stride).to(tl.int64), 0), capacity)
    visible_keys = tl.minimum(length, window.to(tl.int64) + tokens - 1)
    split_length = tl.cdiv(visible_keys, num_splits * KEYS) * KEYS
    first = length - visible_keys + split * split_length
    end = tl.minimum(length, first + split_length)
    acc = tl.zeros((ROWS, PADDED_DIM), tl.float32)
    row_max, row_sum = tl.full((ROWS, 1), _LOWEST, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    if sinks is not None:
        sink = tl.where(split == 0, tl.load(sinks + head * sink_stride).to(tl.float32), float("-inf"))
        row_max = tl.maximum(row_max, sink)
        row_sum = tl.exp(sink - row_max)
    for start in range(first, end, KEYS):
        positions = start + tl.arange(0, KEYS).to(tl.int64)
        valid = positions < end
        if table is None:
            page = sequence + tl.zeros_like(positions)
        else:
            entries = table + sequence * table_row_stride + positions // page_size * table_column_stride
            page = tl.minimum(tl.maximum(tl.load(entries, mask=valid, other=0).to(tl.int64), 0), pages - 1)
        # Invalid slots are masked in the loads too: they may hold NaN, which a weight of zero would not hide.
        slots, kv_mask = (page, positions % page_size, kv_head), valid[:, None] & (d < head_dim)
        k = tl.load(locate(keys, key_stride, slots)[:, None] + d * key_stride[3], mask=kv_mask, other=0.0)
        v = tl.load(locate(values, value_stride, slots)[:, None] + d * value_stride[3], mask=kv_mask, other=0.0)

        logits = tl.dot(q, tl.trans(widen(k, q.dtype)), input_precision=PRECISION)
        if k_scales is not None:
            logits *= tl.load(locate(k_scales, k_scale_stride, slots), mask=valid, other=0.0).to(tl.float32)[None, :]
        logits *= scale
        if softcap is not None:
            logits = softcap * _tanh(logits / softcap)
        distance = length - tokens + token - positions[None, :]
        if slopes is not None:
            logits -= tl.load(slopes + head * slope_stride).to(tl.float32) * distance.to(tl.float32)
        logits = tl.where(valid[None, :] & (distance >= 0) & (distance < window), logits, float("-inf"))

        # Online softmax: the weights are relative to this tile's own maximum, so that the largest is 1 as it enters the
        # MMA and float16 can hold the rest.
        tile_max = tl.maximum(tl.max(logits, 1, keep_dims=True), _LOWEST)
        weights, new_max = tl.exp(logits - tile_max), tl.maximum(row_max, tile_max)
        acc_scale, tile_scale = tl.exp(row_max - new_max), tl.exp(tile_max - new_max)
        row_max, row_sum = new_max, row_sum * acc_scale + tile_scale * tl.sum(weights, 1, keep_dims=True)
        if v_scales is not None:
            weights *= tl.load(locate(v_scales, v_scale_stride, slots), mask=valid, other=0.0).to(tl.float32)[None, :]
            largest = tl.max(tl.abs(weights), 1, keep_dims=True)
            weights, tile_scale = weights / tl.where(largest == 0, 1.0, largest), tile_scale * largest
        acc = acc * acc_scale + tile_scale * tl.dot(weights.to(q.dtype), widen(v, q.dtype), input_precision=PRECISION)

    rows = (sequence * tokens + token) * kv_heads * gqa_ratio + head
    if num_splits == 1:
        store_result(out, lse, rows, (acc, row_max, row_sum), row_mask, head_dim, v_factor)
    else:
        row_partials = partials + (rows * num_splits + split) * (head_dim + 2)
        store_partial(row_partials, (acc, row_max, row_sum), row_mask, head_dim)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Compute tanh to about 6 digits, where the hardware instruction gives 3.

    Near 0 the quotient would lose digits to cancellation, so a Taylor series is used there.
    """
    square, decay = x * x, tl.exp(-2 * tl.abs(x))
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - 17 / 315 * square)))
    return tl.where(tl.abs(x) < 0.25, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))
