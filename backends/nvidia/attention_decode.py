"""Decode attention. A program takes one part of one sequence for up to 16 query heads that share a KV head."""

import math

import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Call
from infiniops.ops.attention_decode import AttentionDecode
from infiniops.planning import MOST_PARTS, ceil_div, next_power_of_two, plan_splits

# Finite, so that a program that has seen no key subtracts it from itself without making NaN.
_LOWEST = tl.constexpr(-3e38)


def attention_decode(call: Call, operands: AttentionDecode, out: Tensor) -> None:
    query, keys, values, table = operands.query, operands.key_cache, operands.value_cache, operands.block_table
    batch, heads, head_dim = query.shape
    pages, page_size, kv_heads, _ = keys.shape
    ratio, width = heads // kv_heads, max(next_power_of_two(head_dim), 32)
    blocks = batch * kv_heads * ceil_div(ratio, 16)
    splits = plan_splits(query, blocks, 4 * call.device.sm_count)
    _attend[(blocks * splits.parts,)](
        *(query, keys, values, operands.seq_lens, table, out, splits.means, splits.log_weights),
        *(query.stride(), keys.stride(), values.stride(), operands.seq_lens.stride(0)),
        *((0, 0) if table is None else table.stride()),
        *(splits.parts, kv_heads, ratio, pages, page_size, operands.capacity, head_dim),
        operands.scale * math.log2(math.e),
        WIDTH=width,
        KEYS=min(64, 16384 // (width * query.element_size())),
        num_stages=2,
    )
    if splits.parts > 1:
        _merge_parts[(batch * heads,)](
            splits.means, splits.log_weights, out, splits.parts, head_dim, WIDTH=width, MOST_PARTS=MOST_PARTS
        )


@triton.jit(
    do_not_specialize=[
        *("length_stride", "table_row_stride", "table_column_stride"),
        *("parts", "kv_heads", "ratio", "pages", "page_size", "capacity"),
    ],
    do_not_specialize_on_alignment=["lengths", "table", "out"],
)
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    means: tl.tensor,
    log_weights: tl.tensor,
    query_stride: tl.tuple,
    key_stride: tl.tuple,
    value_stride: tl.tuple,
    length_stride: tl.tensor,
    table_row_stride: tl.tensor,
    table_column_stride: tl.tensor,
    parts: tl.tensor,
    kv_heads: tl.tensor,
    ratio: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    capacity: tl.tensor,
    head_dim: tl.tensor,
    log2_scale: tl.tensor,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    program, head_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(ratio, 16)
    kv_head, rest = program % kv_heads, program // kv_heads
    members, rest = rest % head_blocks * 16 + tl.arange(0, 16), rest // head_blocks
    part, sequence = rest % parts, rest // parts
    heads, d = kv_head * ratio + members, tl.arange(0, WIDTH).to(tl.int64)[None, :]
    wanted = (members < ratio)[:, None] & (d < head_dim)
    query += sequence * query_stride[0] + heads[:, None] * query_stride[1] + d * query_stride[2]
    q = tl.load(query, mask=wanted, other=0.0)

    length = tl.minimum(tl.maximum(tl.load(lengths + sequence * length_stride).to(tl.int64), 0), capacity)
    part_length = tl.cdiv(length, parts * KEYS) * KEYS
    end = tl.minimum(length, (part + 1) * part_length)
    maximum = tl.full((16,), _LOWEST, tl.float32)
    total = tl.zeros((16,), tl.float32)
    sums = tl.zeros((16, WIDTH), tl.float32)
    for start in range(part * part_length, end, KEYS):
        positions = start + tl.arange(0, KEYS).to(tl.int64)
        live = positions < end
        if table is None:
            page = sequence + tl.zeros_like(positions)
        else:
            entries = table + sequence * table_row_stride + positions // page_size * table_column_stride
            page = tl.minimum(tl.maximum(tl.load(entries, mask=live, other=0).to(tl.int64), 0), pages - 1)
        # Dead slots are masked in the loads too: they may hold NaN, which a weight of zero would not hide.
        place, present = (page, positions % page_size, kv_head, d), live[:, None] & (d < head_dim)
        logits = tl.dot(q, tl.trans(_load_cache(keys, key_stride, place, present)), input_precision="tf32x3")
        logits = tl.where(live[None, :], logits * log2_scale, float("-inf"))
        highest = tl.maximum(maximum, tl.max(logits, 1))
        weights, shrink = tl.exp2(logits - highest[:, None]), tl.exp2(maximum - highest)
        v = _load_cache(values, value_stride, place, present)
        sums = tl.dot(weights.to(v.dtype), v, sums * shrink[:, None], input_precision="tf32x3")
        maximum, total = highest, total * shrink + tl.sum(weights, 1)

    mean = sums / tl.where(total == 0, 1.0, total)[:, None]
    rows = (sequence * kv_heads * ratio + heads) * parts + part
    if parts == 1:
        tl.store(out + rows[:, None] * head_dim + d, mean.to(out.dtype.element_ty), mask=wanted)
    else:
        tl.store(means + rows[:, None] * head_dim + d, mean, mask=wanted)
        tl.store(log_weights + rows, maximum + tl.log2(total), mask=members < ratio)


@triton.jit
def _load_cache(cache: tl.tensor, stride: tl.tuple, place: tl.tuple, present: tl.tensor) -> tl.tensor:
    page, offset, kv_head, d = place
    starts = page * stride[0] + offset * stride[1] + kv_head * stride[2]
    return tl.load(cache + starts[:, None] + d * stride[3], mask=present, other=0.0)


@triton.jit(do_not_specialize=["parts"], do_not_specialize_on_alignment=["out"])
def _merge_parts(
    means: tl.tensor,
    log_weights: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    head_dim: tl.tensor,
    WIDTH: tl.constexpr,
    MOST_PARTS: tl.constexpr,
) -> None:
    head, part, d = tl.program_id(0).to(tl.int64), tl.arange(0, MOST_PARTS), tl.arange(0, WIDTH)
    rows = head * parts + part
    logs = tl.load(log_weights + rows, mask=part < parts, other=float("-inf"))
    weights = tl.exp2(logs - tl.maximum(tl.max(logs), _LOWEST))
    present = (part < parts)[:, None] & (d < head_dim)[None, :]
    sums = tl.sum(weights[:, None] * tl.load(means + rows[:, None] * head_dim + d[None, :], mask=present, other=0.0), 0)
    total = tl.sum(weights)
    mean = sums / tl.where(total == 0, 1.0, total)
    tl.store(out + head * head_dim + d, mean.to(out.dtype.element_ty), mask=d < head_dim)
