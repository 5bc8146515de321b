"""The launcher of both attention operators. Each sequence goes to the kernel that suits its number of rows."""

import torch
from torch import Tensor

from infiniops.backend import Attention, Call, Plan
from infiniops.ops.attention_decode import AttentionDecode
from infiniops.ops.attention_prefill import AttentionPrefill
from infiniops.utils.arithmetic import ceil_div

from ..jit.kernel import Kernel, Task, target_of
from ..jit.vectors import Value
from ..jit.views import View
from .arguments import Arguments
from .by_tile import MOST_ROWS, attend_by_tile
from .by_token import attend_by_token
from .products import GAP, KEYS, MatrixProducts, VectorProducts

_TILES_PER_THREAD = 4


def attention(
    plan: Plan,
    call: Call[Attention],
    operands: AttentionDecode | AttentionPrefill,
    out: Tensor,
    lse: Tensor | None = None,
) -> None:
    (heads, kv_heads, width), target, threads = call.problem, target_of(call), torch.get_num_threads()
    batch, ratio, widest = len(operands.seq_lens), heads // kv_heads, max(width, operands.value_dim)
    method = MatrixProducts if target.has_amx and out.dtype == torch.bfloat16 else VectorProducts
    panel = method.vectors * target.lanes
    few_tokens = (panel // 2 - 1) // ratio  # More fill half of a panel.
    if isinstance(operands, AttentionDecode):
        query, starts, few_tokens = operands.queries, None, operands.tokens * (operands.tokens <= few_tokens)
    else:
        query, starts = operands.query, operands.query_starts
    window = min(operands.window or 2**62, 2**62)
    tensors = (
        *(query, operands.key_cache, operands.value_cache, operands.seq_lens, starts, operands.block_table),
        *(operands.k_scale, operands.v_scale, operands.sinks, operands.alibi_slopes),
        *(out.view(*query.shape[:-1], operands.value_dim), None if lse is None else lse.view(query.shape[:-1])),
    )
    numbers = operands.capacity, window, *map(float, (operands.scale, operands.softcap or 0, operands.v_factor))

    def launch(method: type[VectorProducts] | None, rows: int, unit_rows: int, buffer_rows: int) -> None:
        work, buffer = rows * width * max(min(window, operands.capacity), 1), buffer_rows * (widest + 32 + GAP)
        sizes = {"units": max(ceil_div(rows, unit_rows), batch * kv_heads), "work": work, "buffer": buffer}
        _attend(plan, call, *tensors, few_tokens, unit_rows, *numbers, **sizes, method=method)

    if few_tokens:
        # The heads of a group share each key that is read, unless that would leave threads idle.
        together = ratio if batch * kv_heads * (few_tokens if starts is None else 1) >= threads else 1
        launch(None, batch * few_tokens * heads, together, max(together, target.lanes))
    if not few_tokens or starts is not None:
        rows = query.numel() // width
        wanted = ceil_div(rows, threads * (1 if starts is None else _TILES_PER_THREAD))
        tile_rows = panel * ceil_div(min(wanted, MOST_ROWS // ceil_div(widest, 256)), panel)
        launch(method, rows, min(tile_rows, MOST_ROWS), max(tile_rows, KEYS))


@Kernel
def _attend(
    task: Task,
    query: View,
    key_cache: View,
    value_cache: View,
    lengths: View,
    starts: View,
    table: View,
    k_scale: View,
    v_scale: View,
    sinks: View,
    slopes: View,
    out: View,
    lse: View,
    few_tokens: Value,
    unit_rows: Value,
    capacity: Value,
    window: Value,
    scale: Value,
    softcap: Value,
    v_factor: Value,
    *,
    method: type[VectorProducts] | None,
) -> None:
    views = query, key_cache, value_cache, lengths, starts, table, k_scale, v_scale, sinks, slopes, out, lse
    arguments = Arguments(*views, few_tokens, unit_rows, capacity, window, scale, softcap, v_factor)
    if method is None:
        attend_by_token(task, arguments)
    else:
        attend_by_tile(task, arguments, method)
