"""Decode attention. A program takes one part of one sequence, for up to `ROWS` (token, head) pairs of one KV head."""

import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Attention, Call, Plan
from infiniops.ops.attention_decode import AttentionDecode
from infiniops.utils.arithmetic import next_power_of_two, strides

from .codes import loadable, widen
from .kernel import Kernel
from .paging import locate
from .split_kv import ROWS, merge_parts, plan_splits, store_part, store_result
from .tiles import float32_precision

# Finite, so that a row that has seen no key subtracts it from itself without making NaN.
_LOWEST = tl.constexpr(-3.4e38)


def attention_decode(
    plan: Plan, call: Call[Attention], operands: AttentionDecode, out: Tensor, lse: Tensor | None = None
) -> None:
    (heads, kv_heads, head_dim), (pages, page_size) = call.problem, operands.key_cache.shape[:2]
    tensors = [loadable(each, call.device) for each in (operands.queries, operands.key_cache, operands.value_cache)]
    scales, vectors = (operands.k_scale, operands.v_scale), (operands.seq_lens, operands.sinks, operands.alibi_slopes)
    table, capacity = operands.block_table, operands.capacity
    splits, width = plan_splits(plan, call, operands), max(next_power_of_two(head_dim), 32)
    _attend.plan(
        plan,
        splits.programs,
        *(*tensors, *scales, *vectors, table, out, lse, splits.softmaxes),
        *(each.stride() for each in tensors),
        *(None if each is None else strides(each, 3) for each in scales),
        *(0 if each is None else each.stride(0) for each in vectors),
        *((0, 0) if table is None else table.stride()),
        *(splits.parts, operands.tokens, kv_heads, heads // kv_heads, head_dim, pages, page_size, capacity),
        *(min(operands.window or capacity, capacity), operands.scale, operands.softcap, operands.v_factor),
        WIDTH=width,
        KEYS=min(64, 16384 // (width * out.element_size())),
        PRECISION=float32_precision(call.device),
        num_stages=2,
    )
    merge_parts(plan, splits, out, lse, operands.v_factor)


@Kernel
@triton.jit(
    do_not_specialize=[
        *("length_stride", "sink_stride", "slope_stride", "table_row_stride", "table_column_stride"),
        *("parts", "tokens", "kv_heads", "ratio", "pages", "page_size", "capacity", "window"),
    ],
    do_not_specialize_on_alignment=["k_scales", "v_scales", "lengths", "sinks", "slopes", "table", "out", "lse"],
)
def _attend(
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
    softmaxes: tl.tensor,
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
    parts: tl.tensor,
    tokens: tl.tensor,
    kv_heads: tl.tensor,
    ratio: tl.tensor,
    head_dim: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    v_factor: tl.tensor,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    program, row_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(tokens * ratio, ROWS)
    kv_head, rest = program % kv_heads, program // kv_heads
    pairs, rest = rest % row_blocks * ROWS + tl.arange(0, ROWS)[:, None], rest // row_blocks
    part, sequence = rest % parts, rest // parts
    token, head, d = pairs // ratio, kv_head * ratio + pairs % ratio, tl.arange(0, WIDTH).to(tl.int64)[None, :]
    wanted = token < tokens
    query += sequence * query_stride[0] + token * query_stride[1] + head * query_stride[2] + d * query_stride[3]
    q = widen(tl.load(query, mask=wanted & (d < head_dim), other=0.0), out.dtype.element_ty)

    length = tl.minimum(tl.maximum(tl.load(lengths + sequence * length_stride).to(tl.int64), 0), capacity)
    reach = tl.minimum(length, window.to(tl.int64) + tokens - 1)
    part_length = tl.cdiv(reach, parts * KEYS) * KEYS
    first = length - reach + part * part_length
    end = tl.minimum(length, first + part_length)
    sums = tl.zeros((ROWS, WIDTH), tl.float32)
    maximum, total = tl.full((ROWS, 1), _LOWEST, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    if sinks is not None:
        sink = tl.where(part == 0, tl.load(sinks + head * sink_stride).to(tl.float32), float("-inf"))
        maximum = tl.maximum(maximum, sink)
        total = tl.exp(sink - maximum)
    for start in range(first, end, KEYS):
        positions = start + tl.arange(0, KEYS).to(tl.int64)
        live = positions < end
        if table is None:
            page = sequence + tl.zeros_like(positions)
        else:
            entries = table + sequence * table_row_stride + positions // page_size * table_column_stride
            page = tl.minimum(tl.maximum(tl.load(entries, mask=live, other=0).to(tl.int64), 0), pages - 1)
        # Dead slots are masked in the loads too: they may hold NaN, which a weight of zero would not hide.
        slots, present = (page, positions % page_size, kv_head), live[:, None] & (d < head_dim)
        k = tl.load(locate(keys, key_stride, slots)[:, None] + d * key_stride[3], mask=present, other=0.0)
        v = tl.load(locate(values, value_stride, slots)[:, None] + d * value_stride[3], mask=present, other=0.0)

        logits = tl.dot(q, tl.trans(widen(k, q.dtype)), input_precision=PRECISION)
        if k_scales is not None:
            logits *= tl.load(locate(k_scales, k_scale_stride, slots), mask=live, other=0.0).to(tl.float32)[None, :]
        logits *= scale
        if softcap is not None:
            logits = softcap * _tanh(logits / softcap)
        distance = length - tokens + token - positions[None, :]
        if slopes is not None:
            logits -= tl.load(slopes + head * slope_stride).to(tl.float32) * distance.to(tl.float32)
        logits = tl.where(live[None, :] & (distance >= 0) & (distance < window), logits, float("-inf"))

        # A row's largest weight among these keys is 1 as it enters the product, so that float16 holds the rest.
        peak = tl.maximum(tl.max(logits, 1, keep_dims=True), _LOWEST)
        weights, highest = tl.exp(logits - peak), tl.maximum(maximum, peak)
        shrink, unit = tl.exp(maximum - highest), tl.exp(peak - highest)
        maximum, total = highest, total * shrink + unit * tl.sum(weights, 1, keep_dims=True)
        if v_scales is not None:
            weights *= tl.load(locate(v_scales, v_scale_stride, slots), mask=live, other=0.0).to(tl.float32)[None, :]
            largest = tl.max(tl.abs(weights), 1, keep_dims=True)
            weights, unit = weights / tl.where(largest == 0, 1.0, largest), unit * largest
        sums = sums * shrink + unit * tl.dot(weights.to(q.dtype), widen(v, q.dtype), input_precision=PRECISION)

    rows = (sequence * tokens + token) * kv_heads * ratio + head
    if parts == 1:
        store_result(out, lse, rows, (sums, maximum, total), wanted, head_dim, v_factor)
    else:
        store_part(softmaxes + (rows * parts + part) * (head_dim + 2), (sums, maximum, total), wanted, head_dim)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """To about 6 digits, where the GPU's instruction has 3. Near 0 the quotient would cancel, so a series serves."""
    square, decay = x * x, tl.exp(-2 * tl.abs(x))
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - 17 / 315 * square)))
    return tl.where(tl.abs(x) < 0.25, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))
