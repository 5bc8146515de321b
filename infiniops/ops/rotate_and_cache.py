"""The fused step between the QKV projection and attention: QK norm, rotary embedding (RoPE) and KV cache write."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backend import PLAIN, Attention
from ..runtime.operands import Operands
from ..runtime.operator import Operator, operator
from ..utils.checks import ACTIVATIONS, Checks
from .add_rms_norm import check_eps, rms_norm
from .kv_cache.checks import CacheScale
from .kv_cache.compiled_write import run_write
from .kv_cache.write import WriteKVCache, check_slots, check_write


@operator
def rotate_and_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor,
    sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    k_scale: CacheScale = None,
    v_scale: CacheScale = None,
) -> Tensor:
    """Rotate the query and the key, store the key and the value as `write_kv_cache` does, and return the query.

    A head with the halves `[a, b]` becomes `[a, b] * cos + [-b, a] * sin`, as in Llama. The norm and the rotation are
    computed in float32 and rounded once, to the query's dtype. The query of a skipped token is rotated too.

    Args:
        query: [tokens, H, D] with D even, such as a slice of a joined QKV projection.
        key: [tokens, Hkv, D], in the query's dtype.
        value: likewise.
        cos: [tokens, D].
        sin: of the same shape and dtype.
        key_cache: as in `write_kv_cache`, like `value_cache`, `slots`, `k_scale` and `v_scale`.
        q_norm: [D], the weight of an RMS norm of each query head before its rotation, as in Qwen3.
        k_norm: likewise, for the key.
        eps: of those norms.
    """
    tensors = query, key, value, cos, sin, key_cache, value_cache, slots, q_norm, k_norm
    return run_rotation(check_rotation(Checks("rotate_and_cache"), *tensors, eps, k_scale, v_scale))


def check_rotation(
    check: Checks,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor,
    sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    k_scale: CacheScale,
    v_scale: CacheScale,
) -> "RotateAndCache":
    check.tensor("query", query, ACTIVATIONS, ("tokens", "H", "D"))
    tokens, heads, head_dim = query.shape
    if heads == 0 or head_dim % 2:
        raise ValueError(check.wrong("query", "of at least one head, and an even last size D", list(query.shape)))
    check.tensor("key", key, (query.dtype,), (tokens, "Hkv", head_dim))
    check.tensor("value", value, (query.dtype,), tuple(key.shape))
    check.tensor("cos", cos, ACTIVATIONS, (tokens, head_dim))
    check.tensor("sin", sin, (cos.dtype,), (tokens, head_dim))
    for name, weight in (("q_norm", q_norm), ("k_norm", k_norm)):
        if weight is not None:
            check.tensor(name, weight, ACTIVATIONS, (head_dim,))
    eps = check_eps(check, eps)
    write = check_write(check, key, value, key_cache, value_cache, slots, k_scale, v_scale)
    return RotateAndCache(query, cos, sin, q_norm, k_norm, eps, write)


def run_rotation(rotation: "RotateAndCache") -> Tensor:
    with torch.no_grad():
        if rotation.needs_separate_write():
            rotated, write = rotation.rotate()
            run_write(write)
        else:
            rotated = _OPERATOR(*rotation.arguments())
    return rotated


@dataclass(slots=True)
class RotateAndCache(Operands):
    """The output is the rotated query. `cos`, `sin` and the norms are float16, bfloat16 or float32, as given."""

    query: Tensor
    """[tokens, H, D]."""
    cos: Tensor
    """[tokens, D]. Its two halves may differ."""
    sin: Tensor
    """[tokens, D], in the dtype of `cos`."""
    q_norm: Tensor | None
    """[D]."""
    k_norm: Tensor | None
    eps: float
    write: WriteKVCache
    """The cache write, whose key is not yet normed or rotated."""

    def describe(self) -> tuple[Tensor, Attention, str]:
        return self.query, Attention(self.query.shape[1], *self.write.key.shape[1:]), PLAIN

    def options(self) -> frozenset[str]:
        return self.write.options()

    def allocate(self) -> tuple[Tensor, ...]:
        return (self.query.new_empty(self.query.shape),)

    def check_indices(self) -> None:
        check_slots("rotate_and_cache", self.write.slots, self.write.capacity)

    def needs_separate_write(self) -> bool:
        """Whether the write cannot be part of a fused kernel. compiled_write.py says why for `torch.compile`."""
        return torch.compiler.is_compiling() or self.write.without_kernels() is not None

    def arguments(self) -> list[Any]:
        return [self.query, self.cos, self.sin, self.q_norm, self.k_norm, self.eps, *self.write.arguments()]

    def rotate(self) -> tuple[Tensor, WriteKVCache]:
        """Return the rotated query and the write that remains. This is the operator's reference definition."""
        key = self._rotate(self.write.key, self.k_norm)
        return self._rotate(self.query, self.q_norm).contiguous(), WriteKVCache(key, *self.write.arguments()[1:])

    def _rotate(self, heads: Tensor, norm: Tensor | None) -> Tensor:
        x = heads.float() if norm is None else rms_norm(heads, norm, self.eps)
        a, b = x.chunk(2, dim=-1)
        return (x * self.cos[:, None] + torch.cat([-b, a], dim=-1) * self.sin[:, None]).to(heads.dtype)


def gather_rotation(
    query: Tensor, cos: Tensor, sin: Tensor, q_norm: Tensor | None, k_norm: Tensor | None, eps: float, *write: Any
) -> RotateAndCache:
    return RotateAndCache(query, cos, sin, q_norm, k_norm, eps, WriteKVCache(*write))


PARAMETERS = (
    "Tensor query, Tensor cos, Tensor sin, Tensor? q_norm, Tensor? k_norm, float eps, "
    "Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slots, "
    "Tensor(c!)? k_scale, Tensor(d!)? v_scale, float k_factor, float v_factor"
)
_OPERATOR = Operator("rotate_and_cache", gather_rotation, PARAMETERS)
