"""The launcher of the kernels over decode.cuh: paged decode attention with split-KV."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from infiniops.backend import Attention, Call, Plan
from infiniops.ops.attention_decode import AttentionDecode
from infiniops.utils.arithmetic import ceil_div

from ..jit.arguments import copy_bytes, dtype_of, view
from ..jit.compiler import Setting
from ..jit.kernel import Field, cached_kernel
from .tiling import STAGES, Tiling, choose_tiling

_NO_WINDOW = 2**31


class DecodeKernel(NamedTuple):
    """A kernel, with the fields that precede attention's `Arguments` and the settings that it adds."""

    name: str
    fields: tuple[Field, ...]
    settings: Mapping[str, Setting]


def attention_decode(
    plan: Plan, call: Call[Attention], operands: AttentionDecode, out: Tensor, lse: Tensor | None = None
) -> None:
    plan_decode(plan, call, operands, out, lse, DecodeKernel("attention/attention_decode", (), {}))


def plan_decode(
    plan: Plan, call: Call[Attention], operands: AttentionDecode, out: Tensor, lse: Tensor | None, kernel: DecodeKernel
) -> None:
    keys, batch = operands.key_cache, operands.query.shape[0]
    tiling = choose_tiling(call, operands.tokens, keys.itemsize)
    query_tiles = tiling.workers * tiling.tiles_per_worker
    # Each query tile has two sets of partial rows and an arrival counter. A lone worker splits nothing and needs none.
    workspace_bytes = query_tiles * (2 * tiling.partials_bytes + 8) if tiling.workers > 1 else 8
    settings = {**_settings(call, operands, tiling, out), **kernel.settings}
    cached_kernel(kernel.name, call.device, 32 * tiling.warps, tiling.shared_bytes, **settings).plan(
        plan,
        ceil_div(query_tiles * tiling.tile_warps, tiling.warps),
        *kernel.fields,
        *(*view(operands.queries), *view(keys), *view(operands.value_cache)),
        *(*view(operands.k_scale, rank=3), *view(operands.v_scale, rank=3)),
        *(*view(operands.seq_lens), *view(operands.block_table, rank=2)),
        *(*view(operands.sinks), *view(operands.alibi_slopes)),
        *(out, lse, batch, operands.tokens, keys.shape[2], keys.shape[0]),
        *(operands.capacity, operands.reach, min(operands.window or _NO_WINDOW, _NO_WINDOW)),
        *(tiling.workers, tiling.tiles_per_worker, *tiling.range_fraction(batch)),
        floats=(operands.scale, operands.softcap or 0, operands.v_factor),
        workspace=plan.workspace(out.new_empty(workspace_bytes, dtype=torch.uint8)),
    )


def _settings(call: Call[Attention], operands: AttentionDecode, tiling: Tiling, out: Tensor) -> dict[str, Setting]:
    (heads, kv_heads, head_dim), keys, table = call.problem, operands.key_cache, operands.block_table
    largest_count = max(keys.shape[0], operands.capacity, call.rows * (2 + operands.reach // tiling.keys))
    return {
        "Query": call.dtype,
        "Cached": keys.dtype,
        "Operand": torch.float16 if keys.itemsize == 1 else keys.dtype,
        "Out": out.dtype,
        "Length": operands.seq_lens.dtype,
        "Page": dtype_of(table, torch.int32),
        "Count": "u32" if largest_count < 2**31 else "u64",
        "KeyScale": dtype_of(operands.k_scale),
        "ValueScale": dtype_of(operands.v_scale),
        "Sink": dtype_of(operands.sinks),
        "Slope": dtype_of(operands.alibi_slopes),
        "KEY_SCALES": operands.k_scale is not None,
        "VALUE_SCALES": operands.v_scale is not None,
        "SINKS": operands.sinks is not None,
        "ALIBI": operands.alibi_slopes is not None,
        "SOFTCAP": operands.softcap is not None,
        "HEAD_DIM": head_dim,
        "GQA_RATIO": heads // kv_heads,
        "PAGE_SIZE": 0 if table is None else max(keys.shape[1], 1),
        "QUERY_ALIGNED": copy_bytes(operands.query) == 16,
        "OUT_ALIGNED": copy_bytes(out) == 16,
        "CACHE_COPY_BYTES": min(copy_bytes(keys), copy_bytes(operands.value_cache)),
        # A block with several query tiles also reads the next KV head, so it prefetches further.
        "L2_PREFETCH_BYTES": 128 if tiling.tile_warps == tiling.warps else 256,
        "ROW_TILES": tiling.row_tiles,
        "KEYS": tiling.keys,
        "STAGES": STAGES,
        "TILE_WARPS": tiling.tile_warps,
        "WARPS": tiling.warps,
        "FEW_SEQUENCES": call.rows <= 32,
        "ONE_SEQUENCE": call.rows == 1,
        # With more sequences, the search for a worker's first would cost more than it saves.
        "PREFETCHES": call.device.architecture >= 90 and call.rows <= 32,
    }
