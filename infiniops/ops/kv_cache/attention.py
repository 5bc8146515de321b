"""The argument checks and the operands that `attention_decode` and `attention_prefill` share."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...backend import ALIBI, LOG_SUM_EXP, PLAIN, SINKS, SOFTCAP, WIDE_HEADS, WINDOW, Attention
from ...runtime.operands import Operands
from ...runtime.operator import Operator, fill
from ...utils.checks import ACTIVATIONS, FLOATS, FP8, INDICES, Checks
from .checks import CacheScale, cache_options, check_caches, split_scale

LARGEST_HEAD_DIM, LARGEST_VALUE_DIM = 576, 512
_LARGEST_NARROW_DIM = 256
_SOFTCAP_LIMIT = 2.0**50
"""The soft cap is clamped between this and its reciprocal. Beyond them results do not change, but float32 overflows."""
_PARAMETERS = (
    "Tensor query, Tensor key_cache, Tensor value_cache, Tensor seq_lens, Tensor? block_table, float scale, "
    "float v_factor, SymInt? window, float? softcap, Tensor? k_scale, Tensor? v_scale, Tensor? sinks, "
    "Tensor? alibi_slopes"
)


def check_batch(
    check: Checks,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    seq_lens: Tensor,
    block_table: Tensor | None,
    batch: int | str,
) -> None:
    """Check the caches and the sequences against a query that is already checked."""
    heads, head_dim = query.shape[-2:]
    if not 0 < head_dim <= LARGEST_HEAD_DIM:
        raise ValueError(check.wrong("query's last size D", f"from 1 to {LARGEST_HEAD_DIM}", head_dim))
    check_caches(check, key_cache, value_cache, query.dtype, "Hkv", head_dim, "Dv")
    pages, _, kv_heads, value_dim = value_cache.shape
    if not 0 < value_dim <= LARGEST_VALUE_DIM:
        raise ValueError(check.wrong("value_cache's last size Dv", f"from 1 to {LARGEST_VALUE_DIM}", value_dim))
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(check.wrong("query's heads", f"a multiple of key_cache's {kv_heads}", heads))
    check.tensor("seq_lens", seq_lens, INDICES, (batch,))
    batch = seq_lens.shape[0]
    if block_table is not None:
        check.tensor("block_table", block_table, INDICES, (batch, "max_pages"))
    elif pages < batch:
        raise ValueError(check.wrong("key_cache", f"at least {batch} pages long without a block_table", pages))


def check_settings(
    check: Checks,
    query: Tensor,
    key_cache: Tensor,
    scale: float | None,
    k_scale: CacheScale,
    v_scale: CacheScale,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
) -> tuple[Any, ...]:
    """Check the keywords, and return them as the fields of `CacheAttention` from `scale` on."""
    heads, head_dim = query.shape[-2:]
    scale = 1 / math.sqrt(head_dim) if scale is None else check.number("scale", scale)
    k_scale, k_factor = split_scale(check, "k_scale", k_scale, key_cache)
    v_scale, v_factor = split_scale(check, "v_scale", v_scale, key_cache)
    if window is not None and (window := check.integer("window", window)) < 1:
        raise ValueError(check.wrong("window", "None or at least 1", window))
    if softcap is not None and not 0 < (softcap := check.number("softcap", softcap)) < math.inf:
        raise ValueError(check.wrong("softcap", "None, or finite and above 0", softcap))
    softcap = softcap and min(max(softcap, 1 / _SOFTCAP_LIMIT), _SOFTCAP_LIMIT)
    for name, each in (("sinks", sinks), ("alibi_slopes", alibi_slopes)):
        if each is not None:
            check.tensor(name, each, FLOATS, (heads,))
    return scale * k_factor, v_factor, window, softcap, *map(_readable, (k_scale, v_scale, sinks, alibi_slopes))


def _readable(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.dtype in ACTIVATIONS else tensor.float()


def _result_type(query: Tensor, value_cache: Tensor) -> tuple[torch.dtype, tuple[int, ...]]:
    return torch.bfloat16 if query.dtype == FP8 else query.dtype, (*query.shape[:-1], value_cache.shape[3])


@dataclass(slots=True)
class CacheAttention(Operands):
    """The outputs are the result and, with the option `LOG_SUM_EXP`, the lse.

    On a GPU, lengths and page ids are unchecked: a kernel clamps them to `capacity` and to the cache's pages. The
    scales, sinks and slopes are float16, bfloat16 or float32, each as the caller gave it.
    """

    query: Tensor
    key_cache: Tensor
    value_cache: Tensor
    """Its width may differ from the keys' only with the option `WIDE_HEADS`."""
    seq_lens: Tensor
    block_table: Tensor | None
    scale: float
    """The factor of q·k. It includes a `k_scale` that was given as a number."""
    v_factor: float
    """The factor of the result, which is a `v_scale` that was given as a number."""
    window: int | None
    softcap: float | None
    k_scale: Tensor | None
    """[Hkv] or [pages, page_size, Hkv]."""
    v_scale: Tensor | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None

    @property
    def value_dim(self) -> int:
        return self.value_cache.shape[3]

    @property
    def latent(self) -> bool:
        """Whether the values are the keys' first columns, so that a kernel may read the shared bytes once.

        A plan may depend on this, since the plan caches know which operands begin at the same address. The scales of
        the keys and of the values may still differ.
        """
        keys, values = self.key_cache, self.value_cache
        same_rows = keys.data_ptr() == values.data_ptr() and keys.stride() == values.stride()
        return same_rows and self.value_dim <= keys.shape[3]

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        pages, page_size = self.key_cache.shape[:2]
        return (pages > 0) * page_size * (1 if self.block_table is None else self.block_table.shape[1])

    def describe(self) -> tuple[Tensor, Attention, str]:
        return self.query, Attention(self.query.shape[-2], *self.key_cache.shape[2:]), PLAIN

    def options(self) -> frozenset[str]:
        scaled = self.k_scale is not None or self.v_scale is not None or self.v_factor != 1
        given = ((WINDOW, self.window), (SOFTCAP, self.softcap), (SINKS, self.sinks), (ALIBI, self.alibi_slopes))
        options = cache_options(self.key_cache, scaled).union(*(option for option, each in given if each is not None))
        narrow = self.value_dim == self.key_cache.shape[3] <= _LARGEST_NARROW_DIM
        return options if narrow else options | WIDE_HEADS

    def allocate(self) -> tuple[Tensor, ...]:
        dtype, shape = _result_type(self.query, self.value_cache)
        return (self.query.new_empty(shape, dtype=dtype),)

    def check_sequences(self, check: Checks, tokens: NDArray[np.int64]) -> None:
        """Check the lengths, and the ids of the pages that each sequence's last `tokens` see."""
        lengths = self.seq_lens.numpy()
        if (bad := lengths[(lengths < 0) | (lengths > self.capacity)]).size:
            raise ValueError(check.wrong("seq_lens", f"from 0 to {self.capacity}", bad[0]))
        if self.block_table is not None:
            table, (pages, page_size) = self.block_table.numpy(), self.key_cache.shape[:2]
            starts, ends = np.arange(table.shape[1]) * page_size, np.where(tokens > 0, lengths, 0)[:, None]
            reach = min(self.window or self.capacity, self.capacity) + tokens[..., None] - 1
            visible_pages = table[(starts < ends) & (starts + page_size > ends - reach)]
            if (bad := visible_pages[(visible_pages < 0) | (visible_pages >= pages)]).size:
                raise ValueError(check.wrong("block_table", f"from 0 to {pages - 1} within a sequence", bad[0]))


class AttentionOperator:
    """Registers an attention operator's custom op, and its overload that also returns the lse."""

    def __init__(self, name: str, operands: type[CacheAttention], more_parameters: str = "") -> None:
        class WithLse(operands):  # type: ignore[valid-type, misc]
            def options(self) -> frozenset[str]:
                return operands.options(self) | LOG_SUM_EXP

            def allocate(self) -> tuple[Tensor, ...]:
                return *operands.allocate(self), self.query.new_empty(self.query.shape[:-1], dtype=torch.float32)

        self._plain = Operator(name, operands, _PARAMETERS + more_parameters)
        self._with_lse = Operator(f"{name}.with_lse", WithLse, _PARAMETERS + more_parameters, results=2)

    def run(self, check: Checks, args: tuple[Any, ...], return_lse: bool, out: Tensor | None) -> Any:
        """Check `out`, and run on `args`, which are the operands' fields."""
        dtype, shape = _result_type(args[0], args[2])
        check.out(out, dtype, shape)
        if not return_lse:
            return self._plain.result(*args, shape=shape, flat=shape, out=out)
        result, lse = self._with_lse(*args)
        return fill(out, result), lse
