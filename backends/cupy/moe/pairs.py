"""The routing as the kernels see it (moe/pairs.cuh), and the launchers of the kernels around the GEMMs."""

from typing import NamedTuple

import torch
from torch import Tensor

from infiniops.backend import Call, Device, Mixture, Plan
from infiniops.utils.arithmetic import ceil_div, next_power_of_two

from ..jit.arguments import vector_size, view
from ..jit.compiler import Setting
from ..jit.kernel import Field, cached_kernel

MOST_EXPERTS = 1024
"""The sort has a thread for each expert."""


class Pairs(NamedTuple):
    rows: int
    """The number of pairs, each of which has a row in the buffers between the kernels."""
    most_tiles: int
    """The most tiles of tokens that any routing could need."""
    fields: tuple[Field, ...]
    settings: dict[str, Setting]


def plan_pairs(plan: Plan, call: Call[Mixture], ids: Tensor, tile_tokens: int) -> Pairs:
    """Sort the pairs by expert into tiles. A tile of one token needs no sort."""
    count, experts = ids.numel(), call.problem.experts
    settings: dict[str, Setting] = {"Id": ids.dtype, "TOP_K": ids.shape[1], "SORTED": tile_tokens > 1}
    if tile_tokens == 1:
        return Pairs(count, count, (*view(ids), count, experts, None, None, None, None), settings)
    used = min(count, experts)
    most_tiles = used + (count - used) // tile_tokens
    tables = (plan.workspace(ids.new_empty(size, dtype=torch.int32)) for size in (count, count, 1, 4 * most_tiles))
    fields = *view(ids), count, experts, *tables
    threads = min(max(128, next_power_of_two(max(count, experts))), MOST_EXPERTS)
    kernel = cached_kernel("moe/sort_pairs", call.device, threads, THREADS=threads, TOKENS=tile_tokens, **settings)
    kernel.plan(plan, ceil_div(count, threads), *fields)
    return Pairs(count, most_tiles, fields, settings)


def reorder_pairs(plan: Plan, device: Device, pairs: Pairs, x: Tensor, order: Tensor, gathers: bool) -> Tensor:
    """Return each pair's input in its expert's act-order. If it `gathers`, `x` has a row for each token."""
    out, threads = plan.workspace(x.new_empty(pairs.rows, order.shape[1])), 256
    settings = {"Element": f"u{8 * x.itemsize}", "GATHERS": gathers, "THREADS": threads, **pairs.settings}
    kernel = cached_kernel("moe/reorder_pairs", device, threads, **settings)
    kernel.plan(plan, pairs.rows, *pairs.fields, *view(x), *view(order), out, x.shape[1], out.shape[1])
    return out


def sum_pairs(plan: Plan, device: Device, pairs: Pairs, terms: Tensor, out: Tensor) -> None:
    threads, vec_size = 128, vector_size(terms, out)
    settings = {"Term": terms.dtype, "Out": out.dtype, "VEC_SIZE": vec_size, "THREADS": threads, **pairs.settings}
    blocks = ceil_div(out.numel(), threads * vec_size)
    kernel = cached_kernel("moe/sum_pairs", device, threads, FEW=blocks <= 4 * device.sm_count, **settings)
    kernel.plan(plan, blocks, *pairs.fields, terms, out, *out.shape)
