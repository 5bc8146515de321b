"""A stable counting sort of the routed pairs by expert, which also lists the GEMMs' row tiles.

A program takes one expert and reads all the ids twice: to count the pairs before its own, and to place its own. That
needs no atomics, and no program waits for another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import PLAIN, Call, Gemm, Mixture, Plan
from infiniops.utils.arithmetic import next_power_of_two

from ..gemm.weight_gemm import Schedule
from ..gemm.weight_tilings import tile_height
from ..kernel import Kernel


def sort_pairs(plan: Plan, call: Call[Mixture], expert_ids: Tensor) -> Schedule:
    """The number of tiles allows for any routing, so that one captured graph serves them all."""
    experts, hidden, intermediate, top_k = call.problem
    rows = Gemm(hidden, intermediate, experts).rows_per_group(next_power_of_two(call.rows * top_k))
    rows, count = min(max(rows, 8), call.rows), expert_ids.numel()  # Eight rows cost a tile little more than one.
    height = tile_height(call.device, rows, call.layout != PLAIN)
    pairs = plan.workspace(expert_ids.new_empty(count, dtype=torch.int32))
    row_tiles = plan.workspace(pairs.new_empty((min(count, count // height + experts), 3)))
    _sort_pairs.plan(
        plan,
        experts,
        *(expert_ids, pairs, row_tiles, count, len(row_tiles), top_k, *expert_ids.stride(), height),
        BLOCK=1024,
    )
    return Schedule(expert_ids, pairs, row_tiles, rows)


@Kernel
@triton.jit(
    do_not_specialize=["count", "tiles", "top_k", "token_stride", "place_stride", "height"],
    do_not_specialize_on_alignment=["ids"],
)
def _sort_pairs(
    ids: tl.tensor,
    pairs: tl.tensor,
    row_tiles: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    top_k: tl.tensor,
    token_stride: tl.tensor,
    place_stride: tl.tensor,
    height: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        chosen = _load_ids(ids, start + lanes, count, top_k, token_stride, place_stride)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    first = tl.sum(earlier)
    stop = first
    for start in range(0, count, BLOCK):
        own = (_load_ids(ids, start + lanes, count, top_k, token_stride, place_stride) == expert).to(tl.int32)
        tl.store(pairs + stop + tl.cumsum(own, 0) - 1, start + lanes, mask=own != 0)
        stop += tl.sum(own)

    # The experts' ranges of tiles follow one another with no gap, and the last reaches the end, so all are written.
    first_tile = _first_tile(first, expert, height)
    stop_tile = tl.where(expert == tl.num_programs(0) - 1, tiles, _first_tile(stop, expert + 1, height))
    for start in range(first_tile, stop_tile, BLOCK):
        tile = (start + lanes).to(tl.int64)
        tile_first = tl.minimum(first + (tile - first_tile) * height, stop)
        tl.store(row_tiles + 3 * tile, expert + 0 * lanes, mask=tile < stop_tile)
        tl.store(row_tiles + 3 * tile + 1, tile_first, mask=tile < stop_tile)
        tl.store(row_tiles + 3 * tile + 2, tl.minimum(tile_first + height, stop), mask=tile < stop_tile)


@triton.jit
def _first_tile(earlier_pairs: tl.tensor, earlier_experts: tl.tensor, height: tl.tensor) -> tl.tensor:
    """A bound on the earlier experts' tiles: each tile has a pair, and each expert has at most one short tile."""
    return tl.minimum(earlier_pairs, earlier_pairs // height + earlier_experts)


@triton.jit
def _load_ids(
    ids: tl.tensor,
    pairs: tl.tensor,
    count: tl.tensor,
    top_k: tl.tensor,
    token_stride: tl.tensor,
    place_stride: tl.tensor,
) -> tl.tensor:
    offsets = (pairs // top_k).to(tl.int64) * token_stride + (pairs % top_k).to(tl.int64) * place_stride
    return tl.load(ids + offsets, mask=pairs < count, other=-1)
