"""Flash attention over a paged KV cache, for decoding and for ragged prefill.

A program takes one KV split of one sequence, for a tile of (token, head) pairs that share a KV head (GQA packing). It
reads only the keys that those tokens see. schedule.py lists a prefill's tiles and splits, load_balance.py finds a
decoding batch's splits, and split_kv.py combines the splits.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Attention, Call, Plan
from infiniops.ops.attention_decode import AttentionDecode
from infiniops.ops.attention_prefill import AttentionPrefill
from infiniops.utils.arithmetic import strides

from ..codes import fit_float16, loadable
from ..gemm.tiles import check_dot_dtype, finish_step
from ..kernel import Kernel, dependent_launch, wait_for_previous
from .grid import decode_grid, prefill_grid
from .load_balance import find_split, group_size
from .paging import find_offsets, find_pages, is_below, keep_layout, load_columns, load_scales, locate, prefetch_columns
from .schedule import load_item
from .softmax import LOG2_E, LOWEST, add_sink, advance, tanh
from .split_kv import STATE_WIDTH, combine_splits, store_partial, store_result, store_split_tokens
from .tiling import choose_tiling


def attention(
    plan: Plan,
    call: Call[Attention],
    operands: AttentionDecode | AttentionPrefill,
    out: Tensor,
    lse: Tensor | None = None,
) -> None:
    check_dot_dtype(call.device, out.dtype)
    (heads, kv_heads, head_dim), (pages, page_size) = call.problem, operands.key_cache.shape[:2]
    tiling, batch, ratio = choose_tiling(call, operands, out.itemsize), len(operands.seq_lens), heads // kv_heads
    value_parts = tiling.value_parts(operands.value_dim)
    if isinstance(operands, AttentionDecode):
        tokens, query_stride = operands.tokens, operands.queries.stride()
        grid = decode_grid(plan, call, tiling, operands, out)
    else:
        tokens, query_stride = len(out), (0, *operands.query.stride())
        grid = prefill_grid(plan, call, tiling, operands, out)
    tensors = [loadable(each, call.device) for each in (operands.query, operands.key_cache, operands.value_cache)]
    scales, slopes = (operands.k_scale, operands.v_scale), operands.alibi_slopes
    vectors = operands.seq_lens, operands.sinks, slopes
    table, capacity, splits = operands.block_table, operands.capacity, grid.splits
    # The softmax applies a positive scale for free, if only the mask comes between them.
    scale_last = tiling.specialized and operands.scale > 1e-30 and operands.softcap is None and slopes is None
    widths = tiling.head_dim + tiling.extra_dim, tiling.value_dim * value_parts
    _attention.plan(
        plan,
        grid.programs,
        *(*tensors, *scales, *vectors, table, out, lse, splits.partials, splits.split_tokens, grid.items),
        *(query_stride, operands.key_cache.stride(), operands.value_cache.stride()),
        *(None if each is None else strides(each, 3) for each in scales),
        *(0 if each is None else each.stride(0) for each in vectors),
        *((0, 0) if table is None else table.stride()),
        *(grid.balance or (0, 0, 0)),
        *(splits.most, batch, tokens, kv_heads, ratio, head_dim, operands.value_dim, pages),
        *(capacity, min(operands.window or capacity, capacity), operands.scale, operands.softcap, operands.v_factor),
        PAGE_SIZE=None if table is None else page_size or 1,
        RUN=math.gcd(page_size, tiling.keys) if tiling.specialized and table is not None else 1,
        GROUP=grid.balance and group_size(batch),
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
    combine_splits(plan, call.device, splits, out, lse, operands.v_factor)


@Kernel
@triton.jit(
    do_not_specialize=[
        *("length_stride", "sink_stride", "slope_stride", "table_row_stride"),
        *("groups", "shares", "split_items"),
        *("num_splits", "batch", "tokens", "kv_heads", "gqa_ratio", "pages", "capacity", "window"),
    ],
    do_not_specialize_on_alignment=["k_scales", "v_scales", "lengths", "sinks", "slopes", "table", "lse"],
)
def _attention(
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
    split_tokens: tl.tensor,
    items: tl.tensor,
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
    groups: tl.tensor,
    shares: tl.tensor,
    split_items: tl.tensor,
    num_splits: tl.tensor,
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
    GROUP: tl.constexpr,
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
    """`tokens` counts the whole query's if there are `items`, and otherwise each sequence's."""
    OUT: tl.constexpr = out.dtype.element_ty
    DTYPE: tl.constexpr = tl.float16 if IN_FLOAT16 else OUT
    if not PADDED:  # Constant widths remove the columns' masks.
        head_dim, value_dim = HEAD_DIM + EXTRA_DIM, VALUE_DIM * VALUE_PARTS
    kv_head, rest = (tl.program_id(0) % kv_heads).to(tl.int64), tl.program_id(0) // kv_heads
    column, rest = rest % VALUE_PARTS * VALUE_DIM, rest // VALUE_PARTS
    wait_for_previous(PDL)
    if items is None:
        tiles, count = tl.cdiv(tokens * gqa_ratio, ROWS), tokens
        if split_tokens is None:
            split, tile, splits = rest % num_splits, rest // num_splits, num_splits
            sequence, tile = (tile // tiles).to(tl.int64), tile % tiles
        else:
            item, tile = rest // tiles, rest % tiles
            balance, sequences = (groups, shares, split_items), (lengths, length_stride, batch, window)
            sequence, split, splits, first_state = find_split(item, balance, sequences, num_splits, KEYS, GROUP)
            if sequence >= batch:
                return
            first_state *= tokens
        first_token = sequence * tokens
        query += sequence * query_stride[0]
    else:
        sequence, tile, split, splits, first_token, count, first_state = load_item(items, rest)
        if tile < 0:
            return
        sequence, first_token = sequence.to(tl.int64), first_token.to(tl.int64)
        query += first_token * query_stride[1]

    is_sequence = (sequence >= 0) & (sequence < batch)
    length = tl.load(lengths + sequence * length_stride, mask=is_sequence, other=0)
    cached = tl.minimum(tl.maximum(length, 0), capacity).to(capacity.dtype) - count
    oldest = cached + tile * ROWS // gqa_ratio  # These are the positions of the tile's first and last tokens.
    newest = cached + tl.minimum((tile * ROWS + ROWS - 1) // gqa_ratio, count - 1)
    first = tl.maximum(oldest + 1, window) - window
    start = first // RUN * RUN
    split_length = tl.cdiv(tl.maximum(newest + 1 - start, 0), splits * KEYS) * KEYS
    start += split * split_length
    end = tl.minimum(newest + 1, start + split_length)

    pairs = tile * ROWS + tl.arange(0, ROWS)
    token, head = pairs // gqa_ratio, kv_head * gqa_ratio + pairs % gqa_ratio
    query += token.to(tl.int64) * query_stride[1] + head * query_stride[2]
    q = load_columns(query, query_stride[3], token < count, 0, HEAD_DIM, head_dim, OUT)
    if IN_FLOAT16:
        q, q_unit = fit_float16(q)
    if EXTRA_DIM:
        q_extra = load_columns(query, query_stride[3], token < count, HEAD_DIM, EXTRA_DIM, head_dim, OUT)
        q_extra, extra_unit = fit_float16(q_extra) if IN_FLOAT16 else (q_extra, 1.0)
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
        k = load_columns(key_rows, key_stride[3], valid, 0, HEAD_DIM, head_dim, DTYPE, IN_FLOAT16)
        if IN_FLOAT16 and LATENT:  # Both MMAs then read one widened tile.
            k = keep_layout(k)
        logits = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        if IN_FLOAT16:
            logits *= q_unit
        if EXTRA_DIM:
            k_extra = load_columns(key_rows, key_stride[3], valid, HEAD_DIM, EXTRA_DIM, head_dim, DTYPE, IN_FLOAT16)
            # Each part has its own unit. Triton would also turn an addition into an MMA that feeds another: see below.
            if IN_FLOAT16 or SPLITS_COLUMNS:
                logits = tl.fma(tl.dot(q_extra, tl.trans(k_extra), input_precision=PRECISION), extra_unit, logits)
            else:
                logits = tl.dot(q_extra, tl.trans(k_extra), logits, input_precision=PRECISION)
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
            v = load_columns(value_rows, value_stride[3], valid, 0, VALUE_DIM, value_dim - column, DTYPE, IN_FLOAT16)
            if IN_FLOAT16:
                v = keep_layout(v)
        acc = tl.dot(weights.to(DTYPE), v, acc * decay, input_precision=PRECISION)

    if items is not None:  # Loading these again leaves their registers to the loop.
        _, tile, split, splits, first_token, count, first_state = load_item(items, rest)
        first_token = first_token.to(tl.int64)
    if SKIPS_MASKS:
        # The minimum changes nothing. It makes the compiler compute these again, and not hold them through the loop.
        pairs = tl.minimum(tile, tokens * gqa_ratio) * ROWS + tl.arange(0, ROWS)
        token, head = pairs // gqa_ratio, kv_head * gqa_ratio + pairs % gqa_ratio
    state = (acc if v_scales is None else acc * acc_unit, row_max, row_sum)
    if sinks is not None:
        sink = tl.load(sinks + head * sink_stride).to(tl.float32)[:, None] * LOG2_E
        state = add_sink(state, tl.where(is_sequence & (split == 0), sink, float("-inf")))
    heads = kv_heads * gqa_ratio
    rows, row_mask = ((first_token + token) * heads + head)[:, None], (token < count)[:, None]
    if split_tokens is None:
        states = rows * splits
    else:
        first_states = first_state + token * splits
        states = (first_states.to(tl.int64) * heads + head * splits)[:, None]
        if items is None and kv_head == 0:
            entry = (first_token + token, splits, first_states)
            store_split_tokens(split_tokens, first_token + token, entry, token < count)
    if splits == 1:
        store_result(out, lse, rows, state, row_mask, column, value_dim, v_factor)
    else:
        store_partial(partials + (states + split) * (value_dim + STATE_WIDTH), state, row_mask, column, value_dim)
