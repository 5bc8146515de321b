"""The operands and the custom op of a cache write, for `write_kv_cache` and `rotate_and_cache`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...backend import PLAIN, CacheWrite
from ...formats.casts import divide_and_store
from ...runtime.operands import Operands
from ...runtime.operator import Operator, to_be_written
from ...utils.checks import ACTIVATIONS, INDICES, Checks
from .checks import CacheScale, cache_options, check_caches, split_scale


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
    check.tensor("value", value, (key.dtype,), (tokens, kv_heads, "Dv"))
    check_caches(check, key_cache, value_cache, key.dtype, kv_heads, head_dim, value.shape[2])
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
    """The operands of a cache write. On a GPU, slots are unchecked: a kernel skips those past `capacity`.

    A backend gets keys and values of one width. They may be the same tensors, with the same cache and scale.
    """

    key: Tensor
    value: Tensor
    key_cache: Tensor
    value_cache: Tensor
    slots: Tensor
    k_scale: Tensor | None
    """float16, bfloat16 or float32: [Hkv] to divide by, or [pages, page_size, Hkv] to compute, write and divide by."""
    v_scale: Tensor | None
    k_factor: float
    """The divisor of the keys where there is no `k_scale`."""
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
        """Return the tensors that the call writes: the caches, and then the scales that it computes."""
        computed = [scale for scale in (self.k_scale, self.v_scale) if scale is not None and scale.ndim == 3]
        return [self.key_cache, self.value_cache, *computed]

    def by_width(self) -> list["WriteKVCache"]:
        """Return the writes that kernels take. Keys and values of different widths each stand in for both."""
        if self.key.shape[2] == self.value.shape[2]:
            return [self]
        keys = self.key, self.key_cache, self.k_scale, self.k_factor
        values = self.value, self.value_cache, self.v_scale, self.v_factor
        return [
            WriteKVCache(new, new, cache, cache, self.slots, scale, scale, factor, factor)
            for new, cache, scale, factor in (keys, values)
        ]

    def without_kernels(self) -> Callable[[], None] | None:
        """Return the PyTorch fallback if the call must compute scales in a dtype that no kernel writes."""
        return None if all(scale.dtype in ACTIVATIONS for scale in self.targets()[2:]) else self.write_by_indexing

    def arguments(self) -> list[Any]:
        return [getattr(self, name) for name in self.__match_args__]

    def rows(self) -> list[Tensor]:
        """Return the rows that the tokens put into each of the `targets`."""
        if not self.options():
            return [self.key, self.value]
        key, *k_scale = divide_and_store(self.key, self.key_cache.dtype, self.k_scale, self.k_factor)
        value, *v_scale = divide_and_store(self.value, self.value_cache.dtype, self.v_scale, self.v_factor)
        return [key, value, *k_scale, *v_scale]

    def write_by_indexing(self) -> None:
        """Write with PyTorch's indexing. This is the operator's reference definition."""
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
        location = (slots // page_size, slots % page_size)
        for new, target in zip(rows, map(to_be_written, self.targets()), strict=True):
            if target.dtype == torch.float8_e8m0fnu:  # PyTorch cannot index it.
                new, target = new.view(torch.uint8), target.view(torch.uint8)
            wide = torch.float32 if target.itemsize == 1 else target.dtype  # Inductor has no `where` for fp8.
            target[location] = new[token].to(wide).where(kept.any(), target[location].to(wide)).to(target.dtype)


def check_slots(operator: str, slots: Tensor, capacity: int) -> Tensor:
    if (last := slots.numpy().max(initial=-1)) >= capacity:
        raise ValueError(Checks(operator).wrong("slots", f"below {capacity}", last))
    return slots


WRITE = Operator(
    "write_kv_cache",
    WriteKVCache,
    "Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slots, "
    "Tensor(c!)? k_scale, Tensor(d!)? v_scale, float k_factor, float v_factor",
    results=0,
)
