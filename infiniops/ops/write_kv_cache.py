"""Storing new tokens' keys and values in a paged cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..backend import PLAIN
from .attention_decode import check_caches
from .checks import ACTIVATIONS, INDICES, Checks
from .operator import Operands, Operator, define


def write_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Store each token's key and value at its slot, in place.

    Args:
        key: [tokens, Hkv, D].
        value: likewise.
        key_cache: [pages, page_size, Hkv, D] in the key's dtype, with any strides.
        value_cache: likewise.
        slots: [tokens], each `page * page_size + offset`, none twice. A negative slot is skipped.
        k_scale: not implemented yet.
        v_scale: not implemented yet.
    """
    check = Checks("write_kv_cache")
    check.absent(k_scale=k_scale, v_scale=v_scale)
    check.tensor("key", key, ACTIVATIONS, ("tokens", "Hkv", "D"))
    tokens, kv_heads, head_dim = key.shape
    check.tensor("value", value, (key.dtype,), (tokens, kv_heads, head_dim))
    check_caches(check, key_cache, value_cache, key.dtype, kv_heads, head_dim)
    check.writable("key_cache", key_cache)
    check.writable("value_cache", value_cache)
    check.tensor("slots", slots, INDICES, (tokens,))
    with torch.no_grad():
        if not torch.compiler.is_compiling():
            _OPERATOR(key, value, key_cache, value_cache, slots)
            return
        # Inductor (seen in PyTorch 2.11 and 2.13) loses the offset of a view, such as `kv[1]`, that a custom operator
        # writes to. It compiles plain indexing correctly.
        slots = _checked_slots(slots, key_cache.shape[0] * key_cache.shape[1]) if slots.is_cpu else slots
        WriteKVCache(key, value, key_cache, value_cache, slots).write_by_indexing()


@dataclass(slots=True)
class WriteKVCache(Operands):
    """On a GPU, slots are unchecked: a kernel skips those past `capacity`."""

    key: Tensor
    value: Tensor
    key_cache: Tensor
    value_cache: Tensor
    slots: Tensor

    @property
    def capacity(self) -> int:
        return self.key_cache.shape[0] * self.key_cache.shape[1]

    def describe(self) -> tuple[Tensor, tuple[int, ...], str]:
        return self.key, tuple(self.key.shape[1:]), PLAIN

    def check_indices(self) -> None:
        _check_slots(self.slots, self.capacity)

    def write_by_indexing(self) -> None:
        """The operator's definition.

        Dropping the skipped tokens would wait for the device. Instead they repeat the write of the first kept token
        or, if there is none, put back what the slot held.
        """
        slots, page_size = self.slots, self.key_cache.shape[1]
        if self.capacity == 0 or slots.numel() == 0:
            return
        kept = (slots >= 0) & (slots < self.capacity)
        token = torch.arange(slots.shape[0], device=slots.device).where(kept, kept.int().argmax())
        slots, kept = slots[token].clamp(0, self.capacity - 1), kept[token, None, None]
        place = (slots // page_size, slots % page_size)
        for new, cache in ((self.key, self.key_cache), (self.value, self.value_cache)):
            cache[place] = new[token].where(kept, cache[place])


def _check_slots(slots: Tensor, capacity: int) -> Tensor:
    if (last := slots.numpy().max(initial=-1)) >= capacity:
        raise ValueError(Checks("write_kv_cache").wrong("slots", f"below {capacity}", last))
    return slots


_checked_slots = define(
    "_checked_slots(Tensor slots, SymInt capacity) -> Tensor",
    lambda slots, capacity: _check_slots(slots, capacity).clone(),
    lambda slots, capacity: slots.clone(),
)


_OPERATOR = Operator(
    "write_kv_cache",
    WriteKVCache,
    "Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slots",
    results=0,
)
