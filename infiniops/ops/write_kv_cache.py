"""Storing new tokens' keys and values in a paged cache."""

from dataclasses import dataclass

from torch import Tensor

from ..backend import PLAIN
from .attention_decode import check_caches
from .checks import ACTIVATIONS, INDICES, Checks
from .operator import Operands, Operator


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
    if key.requires_grad or value.requires_grad:
        key, value = key.detach(), value.detach()
    _OPERATOR(key, value, key_cache, value_cache, slots)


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
        if (last := self.slots.numpy().max(initial=-1)) >= self.capacity:
            raise ValueError(Checks("write_kv_cache").wrong("slots", f"below {self.capacity}", last))


_OPERATOR = Operator(
    "write_kv_cache",
    WriteKVCache,
    "Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slots",
    results=0,
)
