"""Storing new tokens' keys and values in a paged cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backend import PLAIN, CacheWrite
from ..formats.casts import divide_and_store
from ..runtime.operator import Operands, Operator, define, operator, to_be_written
from ..utils.checks import ACTIVATIONS, INDICES, Checks
from .kv_cache import CacheScale, cache_options, check_caches, split_scale


@operator
def write_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: CacheScale = None,
    v_scale: CacheScale = None,
) -> None:
    """Store each token's key and value at its slot, in place, divided by their scales.

    Args:
        key: [tokens, Hkv, D].
        value: likewise.
        key_cache: [pages, page_size, Hkv, D] in the key's dtype, fp8 or int8, with any strides.
        value_cache: likewise.
        slots: [tokens], each `page * page_size + offset`, none twice. A negative slot is skipped.
        k_scale: a float, one element or [Hkv]; or [pages, page_size, Hkv], which the call computes and writes.
        v_scale: likewise.
    """
    operands = check_write(Checks("write_kv_cache"), key, value, key_cache, value_cache, slots, k_scale, v_scale)
    with torch.no_grad():
        run_write(operands)


def check_write(
    check: Checks,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    k_scale: CacheScale,
    v_scale: CacheScale,
) -> "WriteKVCache":
    check.tensor("key", key, ACTIVATIONS, ("tokens", "Hkv", "D"))
    tokens, kv_heads, head_dim = key.shape
    check.tensor("value", value, (key.dtype,), (tokens, kv_heads, head_dim))
    check_caches(check, key_cache, value_cache, key.dtype, kv_heads, head_dim)
    check.writable("key_cache", key_cache)
    check.writable("value_cache", value_cache)
    check.tensor("slots", slots, INDICES, (tokens,))
    k_scale, k_factor = split_scale(check, "k_scale", k_scale, key_cache)
    v_scale, v_factor = split_scale(check, "v_scale", v_scale, key_cache)
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        if scale is not None and scale.ndim == 3:
            check.writable(name, scale)
    return WriteKVCache(key, value, key_cache, value_cache, slots, k_scale, v_scale, k_factor, v_factor)


@dataclass(slots=True)
class WriteKVCache(Operands):
    """On a GPU, slots are unchecked: a kernel skips those past `capacity`."""

    key: Tensor
    value: Tensor
    key_cache: Tensor
    value_cache: Tensor
    slots: Tensor
    k_scale: Tensor | None
    """float16, bfloat16 or float32: [Hkv] to divide by, or [pages, page_size, Hkv] to compute, write and divide by."""
    v_scale: Tensor | None
    k_factor: float
    """What to divide by where there is no `k_scale`."""
    v_factor: float

    @property
    def capacity(self) -> int:
        return self.key_cache.shape[0] * self.key_cache.shape[1]

    def describe(self) -> tuple[Tensor, CacheWrite, str]:
        return self.key, CacheWrite(*self.key.shape[1:]), PLAIN

    def options(self) -> frozenset[str]:
        scaled = self.k_scale is not None or self.v_scale is not None or self.k_factor != 1 or self.v_factor != 1
        return cache_options(self.key_cache, scaled)

    def check_indices(self) -> None:
        check_slots("write_kv_cache", self.slots, self.capacity)

    def targets(self) -> list[Tensor]:
        """What the call writes: the caches, then the scales that it computes."""
        computed = [scale for scale in (self.k_scale, self.v_scale) if scale is not None and scale.ndim == 3]
        return [self.key_cache, self.value_cache, *computed]

    def without_kernels(self) -> Callable[[], None] | None:
        """Where there are scales to compute in another dtype."""
        return None if all(scale.dtype in ACTIVATIONS for scale in self.targets()[2:]) else self.write_by_indexing

    def arguments(self) -> list[Any]:
        return [getattr(self, name) for name in self.__match_args__]

    def rows(self) -> list[Tensor]:
        """What each token puts into the `targets`."""
        if not self.options():
            return [self.key, self.value]
        key, *k_scale = divide_and_store(self.key, self.key_cache.dtype, self.k_scale, self.k_factor)
        value, *v_scale = divide_and_store(self.value, self.value_cache.dtype, self.v_scale, self.v_factor)
        return [key, value, *k_scale, *v_scale]

    def write_by_indexing(self) -> None:
        """The operator's definition."""
        if self.key.numel():
            self.scatter(self.rows())

    def scatter(self, rows: list[Tensor]) -> None:
        """Put each token's `rows` into the `targets`.

        Dropping the skipped tokens would wait for the device. Instead they repeat the write of the first kept token
        or, if there is none, put back what the slot held.
        """
        slots, page_size = self.slots, self.key_cache.shape[1]
        if self.capacity == 0 or self.key.numel() == 0:
            return
        kept = (slots >= 0) & (slots < self.capacity)
        token = torch.arange(slots.shape[0], device=slots.device).where(kept, kept.int().argmax())
        slots = slots[token].long().clamp(0, self.capacity - 1)
        place = (slots // page_size, slots % page_size)
        for new, target in zip(rows, map(to_be_written, self.targets()), strict=True):
            if target.dtype == torch.float8_e8m0fnu:  # PyTorch cannot index it.
                new, target = new.view(torch.uint8), target.view(torch.uint8)
            wide = torch.float32 if target.itemsize == 1 else target.dtype  # Inductor has no `where` for fp8.
            target[place] = new[token].to(wide).where(kept.any(), target[place].to(wide)).to(target.dtype)


def run_write(operands: WriteKVCache) -> None:
    if torch.compiler.is_compiling():
        _trace(operands)
    else:
        _OPERATOR(*operands.arguments())


def _trace(operands: WriteKVCache) -> None:
    """Inductor (seen in PyTorch 2.11 and 2.13) loses the offset of a view, such as `kv[1]`, that a custom operator
    writes to, and it rounds quotients its own way. So it gets only the indexing, of rows that a backend has made."""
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
    """A write of the tokens, in order, to a new cache of one page."""
    keys, values = (key.new_empty(1, *key.shape, dtype=dtype) for _ in range(2))
    k_scale, v_scale = (
        scale if scale is None or scale.ndim == 1 else scale.new_empty(keys.shape[:3]) for scale in (k_scale, v_scale)
    )
    slots = torch.arange(key.shape[0], device=key.device)
    return WriteKVCache(key, value, keys, values, slots, k_scale, v_scale, *factors)


def _filled(page: WriteKVCache) -> list[Tensor]:
    _OPERATOR(*page.arguments())
    return page.targets()


_write_to_new_page = define(
    "_write_to_new_page(Tensor key, Tensor value, ScalarType dtype, Tensor? k_scale, Tensor? v_scale, "
    "float k_factor, float v_factor) -> Tensor[]",
    lambda *args: _filled(_new_page(*args)),
    lambda *args: _new_page(*args).targets(),
)


def check_slots(operator: str, slots: Tensor, capacity: int) -> Tensor:
    if (last := slots.numpy().max(initial=-1)) >= capacity:
        raise ValueError(Checks(operator).wrong("slots", f"below {capacity}", last))
    return slots


_checked_slots = define(
    "_checked_slots(Tensor slots, SymInt capacity) -> Tensor",
    lambda slots, capacity: check_slots("write_kv_cache", slots, capacity).clone(),
    lambda slots, capacity: slots.clone(),
)


_OPERATOR = Operator(
    "write_kv_cache",
    WriteKVCache,
    "Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slots, "
    "Tensor(c!)? k_scale, Tensor(d!)? v_scale, float k_factor, float v_factor",
    results=0,
)
