"""Flash attention over a paged KV cache, for decoding and for ragged prefill.

A program takes one KV split of one sequence, for a tile of (token, head) pairs that share a KV head (GQA packing). It
reads only the keys that those tokens see. ragged.py finds a prefill's tiles, and split_kv.py combines the splits.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Attention, Call, Plan
from infiniops.ops.attention_decode import AttentionDecode
from infiniops.ops.attention_prefill import AttentionPrefill
from infiniops.utils.arithmetic import ceil_div, strides

from ..codes import fit_float16, loadable
from ..gemm.tiles import finish_step
from ..kernel import Kernel, dependent_launch, wait_for_previous
from .paging import find_offsets, find_pages, is_below, keep_layout, load_columns, load_scales, locate, prefetch_columns
from .ragged import find_tile, likely_tiles, most_tiles, tokens_of
from .softmax import LOG2_E, LOWEST, add_sink, advance, tanh
from .split_kv import STATE_WIDTH, combine_splits, plan_splits, store_count, store_partial, store_result
from .tiling import choose_tiling


def attention(
    plan: Plan,
    call: Call[Attention],
    operands: AttentionDecode | AttentionPrefill,
    out: Tensor,
    lse: Tensor | None = None,
) -> None:
    (heads, kv_heads, head_dim), (pages, page_size) = call.problem, operands.key_cache.shape[:2]
    tiling, batch, ratio = choose_tiling(call, operands, out.itemsize), len(operands.seq_lens), heads // kv_heads
    value_parts = ceil_div(operands.value_dim, tiling.value_dim)
    if isinstance(operands, AttentionDecode):
        starts, tokens, query_stride = None, operands.tokens, operands.queries.stride()
        programs = batch * ceil_div(tokens * ratio, tiling.rows) * value_parts * kv_heads
        splits, shortest_split = tiling.decode_splits(call.device, programs, operands.capacity), None
    else:
        starts, tokens, query_stride = operands.query_starts, len(out), (0, *operands.query.stride())
        programs = most_tiles(tokens * ratio, batch, tiling.rows) * value_parts * kv_heads
        busy = likely_tiles(tokens, ratio, batch, tiling.rows) * value_parts * kv_heads
        shortest_split = tiling.shortest_split(busy)
        splits = tiling.prefill_splits(call.device, busy), max(operands.capacity // shortest_split, 1)
    partials = plan_splits(plan, out, *splits)
    tensors = [loadable(each, call.device) for each in (operands.query, operands.key_cache, operands.value_cache)]
    scales, slopes = (operands.k_scale, operands.v_scale), operands.alibi_slopes
    vectors = operands.seq_lens, starts, operands.sinks, slopes
    table, capacity, num_splits = operands.block_table, operands.capacity, partials.shape[1]
    # The softmax applies a positive scale for free, if only the mask comes between them.
    scale_last = tiling.specialized and operands.scale > 1e-30 and operands.softcap is None and slopes is None
    widths = tiling.head_dim + tiling.extra_dim, tiling.value_dim * value_parts
    _attention.plan(
        plan,
        programs * num_splits,
        *(*tensors, *scales, *vectors, table, out, lse, partials),
        *(query_stride, operands.key_cache.stride(), operands.value_cache.stride()),
        *(None if each is None else strides(each, 3) for each in scales),
        *(0 if each is None else each.stride(0) for each in vectors),
        *((0, 0) if table is None else table.stride()),
        *(num_splits, shortest_split, batch, tokens, kv_heads, ratio, head_dim, operands.value_dim, pages, capacity),
        *(min(operands.window or capacity, capacity), operands.scale, operands.softcap, operands.v_factor),
        PAGE_SIZE=None if table is None else page_size or 1,
        RUN=math.gcd(page_size, tiling.keys) if tiling.specialized and table is not None else 1,
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        HEAD_DIM=tiling.head_dim,
        EXTRA_DIM=tiling.extra_dim,
        VALUE_DIM=tiling.value_dim,
        VALUE_PARTS=value_parts,
        LATENT=tiling.keys_hold_values(operands),
        IN_FLOAT16=tiling.in_float16,
        PADDED=not tiling.specialized or (head_dim, operands.value_dim) != widths,
        SCALE_LAST=scale_last,
        SKIPS_MASKS=tiling.specialized,
        SPLITS_COLUMNS=tiling.splits_columns,
        PREFETCHES=tiling.prefetches and table is not None,
        WGMMA=call.device.has_wgmma and tiling.rows >= 64,
        PRECISION=tiling.precision,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **({"maxnreg": tiling.registers} if tiling.registers else {}),
        **dependent_launch(call.device),
    )
    combine_splits(plan, call.device, partials, out, lse, operands.v_factor, counted=starts is not None)


@Kernel
@triton.jit(
    do_not_specialize=[
        *("length_stride", "start_stride", "sink_stride", "slope_stride", "table_row_stride"),
        *("num_splits", "shortest_split", "batch", "tokens", "kv_heads", "gqa_ratio", "pages", "capacity", "window"),
    ],
    do_not_specialize_on_alignment=["k_scales", "v_scales", "lengths", "starts", "sinks", "slopes", "table", "lse"],
)
def _attention(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    k_scales: tl.tensor,
    v_scales: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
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
    start_stride: tl.tensor,
    sink_stride: tl.tensor,
    slope_stride: tl.tensor,
    table_row_stride: tl.tensor,
    table_column_stride: tl.tensor,
    num_splits: tl.tensor,
    shortest_split: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    kv_heads: tl.tensor,
    gqa_ratio: tl.tensor,
    head_dim: tl.tensor,
    value_dim: tl.tensor,
    pages: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    v_factor: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    EXTRA_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_PARTS: tl.constexpr,
    LATENT: tl.constexpr,
    IN_FLOAT16: tl.constexpr,
    PADDED: tl.constexpr,
    SCALE_LAST: tl.constexpr,
    SKIPS_MASKS: tl.constexpr,
    SPLITS_COLUMNS: tl.constexpr,
    PREFETCHES: tl.constexpr,
    WGMMA: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`tokens` counts the whole query's if there are `starts`, and otherwise each sequence's."""
    DTYPE: tl.constexpr = tl.float16 if IN_FLOAT16 else out.dtype.element_ty
    if not PADDED:  # Constant widths remove the columns' masks.
        head_dim, value_dim = HEAD_DIM + EXTRA_DIM, VALUE_DIM * VALUE_PARTS
    # The programs go backwards, so that a prompt's last tiles, which have the most keys, start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, rest = (program % kv_heads).to(tl.int64), program // kv_heads
    column, rest = rest % VALUE_PARTS * VALUE_DIM, rest // VALUE_PARTS
    split, tile = rest % num_splits, rest // num_splits
    wait_for_previous(PDL)
    if starts is None:
        tiles = tl.cdiv(tokens * gqa_ratio, ROWS)
        sequence, tile, count = (tile // tiles).to(tl.int64), tile % tiles, tokens
        first_token = sequence * tokens
        query += sequence * query_stride[0]
    else:
        sequence, tile = find_tile(tile, (starts, start_stride, batch, tokens), gqa_ratio, ROWS)
        first_token, count = tokens_of(sequence, (starts, start_stride, batch, tokens))
        sequence, first_token = sequence.to(tl.int64), first_token.to(tl.int64)
        query += first_token * query_stride[1]

    is_sequence = (sequence >= 0) & (sequence < batch)
    length = tl.load(lengths + sequence * length_stride, mask=is_sequence, other=0)
    cached = tl.minimum(tl.maximum(length, 0), capacity).to(capacity.dtype) - count
    oldest = cached + tile * ROWS // gqa_ratio  # These are the positions of the tile's first and last tokens.
    newest = cached + tl.minimum((tile * ROWS + ROWS - 1) // gqa_ratio, count - 1)
    first = tl.maximum(oldest + 1, window) - window
    start = first // RUN * RUN
    span, splits, idle = tl.maximum(newest + 1 - start, 0), num_splits, tile * ROWS >= count * gqa_ratio
    if starts is not None:
        splits = tl.minimum(tl.maximum(span // shortest_split, 1), num_splits)
        idle |= split >= splits
    if idle:
        return
    split_length = tl.cdiv(span, splits * KEYS) * KEYS
    start += split * split_length
    end = tl.minimum(newest + 1, start + split_length)

    pairs = tile * ROWS + tl.arange(0, ROWS)
    token, head = pairs // gqa_ratio, kv_head * gqa_ratio + pairs % gqa_ratio
    query += token.to(tl.int64) * query_stride[1] + head * query_stride[2]
    q = load_columns(query, query_stride[3], token < count, 0, HEAD_DIM, head_dim, out.dtype.element_ty)
    if IN_FLOAT16:
        q, q_unit = fit_float16(q)
    if EXTRA_DIM:
        q_extra = load_columns(query, query_stride[3], token < count, HEAD_DIM, EXTRA_DIM, head_dim, DTYPE)
    if slopes is not None:
        slope = tl.load(slopes + head * slope_stride).to(tl.float32)[:, None] * LOG2_E
    if table is not None:
        table += sequence * table_row_stride
    paging = (table, table_column_stride, sequence, pages)
    values += column.to(tl.int64) * value_stride[3]

    acc, acc_unit = tl.zeros((ROWS, VALUE_DIM), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    row_max, row_sum = tl.full((ROWS, 1), LOWEST, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    next_pages = find_pages(paging, start, end, KEYS, PAGE_SIZE, RUN)
    if PREFETCHES:
        later_pages = find_pages(paging, start + 2 * KEYS, end, KEYS, PAGE_SIZE, RUN)
    for step in range(start, end, KEYS):
        finish_step(WGMMA)  # The last step's `wgmma` has run while this one's loads were issued.
        positions = step + tl.arange(0, KEYS)
        # Other slots may hold NaN, which a weight of zero would not hide.
        valid = positions < end if RUN == 1 else is_below(positions - first, end - first)
        # Pages are looked up a step early. Otherwise Triton would give half of the pipeline's stages to that load.
        slots = (next_pages, find_offsets(step, KEYS, PAGE_SIZE, RUN), kv_head)
        next_pages = find_pages(paging, step + KEYS, end, KEYS, PAGE_SIZE, RUN)
        if PREFETCHES:
            later_slots = (later_pages, find_offsets(step + 2 * KEYS, KEYS, PAGE_SIZE, RUN), kv_head)
            later_pages = find_pages(paging, step + 3 * KEYS, end, KEYS, PAGE_SIZE, RUN)
            later = locate(keys, key_stride, later_slots)
            prefetch_columns(later, key_stride[3], 0, HEAD_DIM, head_dim)
            if EXTRA_DIM:
                prefetch_columns(later, key_stride[3], HEAD_DIM, EXTRA_DIM, head_dim)
        key_rows = locate(keys, key_stride, slots)
        k = load_columns(key_rows, key_stride[3], valid, 0, HEAD_DIM, head_dim, DTYPE)
        logits = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        if EXTRA_DIM:
            k_extra = load_columns(key_rows, key_stride[3], valid, HEAD_DIM, EXTRA_DIM, head_dim, DTYPE)
            if SPLITS_COLUMNS:  # Triton would turn an addition into an MMA that feeds another: see below.
                logits = tl.fma(tl.dot(q_extra, tl.trans(k_extra), input_precision=PRECISION), 1.0, logits)
            else:
                logits = tl.dot(q_extra, tl.trans(k_extra), logits, input_precision=PRECISION)
        if IN_FLOAT16:
            logits *= q_unit
        if k_scales is not None:
            logits *= load_scales(k_scales, k_scale_stride, slots, valid)
        if not SCALE_LAST:
            logits = logits * (scale * LOG2_E) if softcap is None else softcap * LOG2_E * tanh(logits * scale / softcap)
        distance = (cached + token)[:, None] - positions[None, :]
        if slopes is not None:
            logits -= slope * distance.to(tl.float32)
        # In most steps every row sees every key. A branch, unlike a second loop, keeps the loads flowing.
        hides_keys, masked = not SKIPS_MASKS or (oldest - step < KEYS - 1) | (newest - step >= window), logits
        if hides_keys:
            masked = tl.where(is_below(distance, window), logits, float("-inf"))
        # This costs nothing. Triton gives each warp whole rows only if it sees, outside a branch, one MMA feed another.
        logits = masked if SPLITS_COLUMNS else tl.where(hides_keys, masked, logits)

        unit = scale * LOG2_E if SCALE_LAST else 1.0
        weights, decay, row_max, row_sum = advance(logits, unit, row_max, row_sum, DTYPE)
        if v_scales is not None:
            # `acc` counts in units of the largest scaled weight so far, so that float16 can hold any scales.
            weights *= load_scales(v_scales, v_scale_stride, slots, valid)
            decay *= acc_unit
            acc_unit = tl.maximum(tl.maximum(decay, tl.max(tl.abs(weights), 1, keep_dims=True)), 2.0**-126)
            weights, decay = weights * (1 / acc_unit), decay / acc_unit
        if LATENT:
            v = k
        else:
            value_rows = locate(values, value_stride, slots)
            v = load_columns(value_rows, value_stride[3], valid, 0, VALUE_DIM, value_dim - column, DTYPE)
            if IN_FLOAT16:
                v = keep_layout(v)
        acc = tl.dot(weights.to(DTYPE), v, acc * decay, input_precision=PRECISION)

    if SKIPS_MASKS:
        # The minimum changes nothing. It makes the compiler compute these again, and not hold them through the loop.
        pairs = tl.minimum(tile, tokens * gqa_ratio) * ROWS + tl.arange(0, ROWS)
        token, head = pairs // gqa_ratio, kv_head * gqa_ratio + pairs % gqa_ratio
    state = (acc if v_scales is None else acc * acc_unit, row_max, row_sum)
    if sinks is not None:
        sink = tl.load(sinks + head * sink_stride).to(tl.float32)[:, None] * LOG2_E
        state = add_sink(state, tl.where(is_sequence & (split == 0), sink, float("-inf")))
    rows, row_mask = ((first_token + token) * kv_heads * gqa_ratio + head)[:, None], (token < count)[:, None]
    partial_rows = partials + (rows * num_splits + split) * (value_dim + STATE_WIDTH)
    if starts is not None and num_splits > 1:
        store_count(partial_rows, splits, row_mask, value_dim)
    if splits == 1:
        store_result(out, lse, rows, state, row_mask, column, value_dim, v_factor)
    else:
        store_partial(partial_rows, state, row_mask, column, value_dim)
