"""A cache write under `torch.compile`.

Inductor (seen in PyTorch 2.11 and 2.13) loses the offset of a view, such as `kv[1]`, that a custom op writes to, and it
rounds quotients its own way. So a backend quantizes the tokens into a new page, and Inductor only scatters its rows.
"""

import torch
from torch import Tensor

from ...runtime.library import define
from .write import WRITE, WriteKVCache, check_slots


def run_write(operands: WriteKVCache) -> None:
    """Write, eagerly or into the graph that is being traced."""
    if torch.compiler.is_compiling():
        _trace(operands)
    else:
        WRITE(*operands.arguments())


def _trace(operands: WriteKVCache) -> None:
    rows = [operands.key, operands.value]
    if operands.options():
        scales = (operands.k_scale, operands.v_scale, operands.k_factor, operands.v_factor)
        rows = [page[0] for page in _write_to_new_page(*rows, operands.key_cache.dtype, *scales)]
    if operands.slots.is_cpu:
        operands.slots = _checked_slots(operands.slots, operands.capacity)
    operands.scatter(rows)


def _new_page(
    key: Tensor, value: Tensor, dtype: torch.dtype, k_scale: Tensor | None, v_scale: Tensor | None, *factors: float
) -> WriteKVCache:
    """Return the operands that write the tokens, in order, to a new cache of one page."""
    keys, values = (key.new_empty(1, *key.shape, dtype=dtype) for _ in range(2))
    k_scale, v_scale = (
        scale if scale is None or scale.ndim == 1 else scale.new_empty(keys.shape[:3]) for scale in (k_scale, v_scale)
    )
    slots = torch.arange(key.shape[0], device=key.device)
    return WriteKVCache(key, value, keys, values, slots, k_scale, v_scale, *factors)


def _filled(page: WriteKVCache) -> list[Tensor]:
    WRITE(*page.arguments())
    return page.targets()


_write_to_new_page = define(
    "_write_to_new_page(Tensor key, Tensor value, ScalarType dtype, Tensor? k_scale, Tensor? v_scale, "
    "float k_factor, float v_factor) -> Tensor[]",
    lambda *args: _filled(_new_page(*args)),
    lambda *args: _new_page(*args).targets(),
)


_checked_slots = define(
    "_checked_slots(Tensor slots, SymInt capacity) -> Tensor",
    lambda slots, capacity: check_slots("write_kv_cache", slots, capacity).clone(),
    lambda slots, capacity: slots.clone(),
)
