"""A decoding step's attention, fused: the QK norm, the rotary embedding, the KV cache write and attention."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backend import Attention
from ..runtime.library import define
from ..runtime.operands import FusedOperands
from ..runtime.operator import Operator, operator
from ..utils.checks import Checks
from .attention_decode import AttentionDecode, attention_decode
from .kv_cache.attention import check_batch, check_settings
from .kv_cache.checks import CacheScale
from .rotate_and_cache import PARAMETERS, RotateAndCache, check_rotation, gather_rotation, run_rotation


@operator
def rotate_and_attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor,
    sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    seq_lens: Tensor,
    block_table: Tensor | None = None,
    *,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    scale: float | None = None,
    k_scale: CacheScale = None,
    v_scale: CacheScale = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Return the `attention_decode` of the query that `rotate_and_cache` gives, for one new token in each sequence.

    A few sequences take one kernel where a backend has it. Any other call runs as those two operators, which describe
    the arguments.

    Args:
        query: [B, H, D].
        slots: [B]. Each is negative, or the slot of its sequence's last key, which no other key may share.
        seq_lens: [B] counts of keys, the new ones included.
    """
    check, caches = Checks("rotate_and_attend"), (key_cache, value_cache)
    rotation = check_rotation(check, query, key, value, cos, sin, *caches, slots, q_norm, k_norm, eps, k_scale, v_scale)
    check_batch(check, query, *caches, seq_lens, block_table, query.shape[0])
    scale, _, window, softcap, _, _, sinks, _ = check_settings(
        check, query, key_cache, scale, None, None, window, softcap, sinks, None
    )
    arguments = seq_lens, block_table, scale, window, softcap, sinks
    with torch.no_grad():
        if torch.compiler.is_compiling() and slots.is_cpu:
            rotation.write.slots = _checked_last_slots(*rotation.arguments(), *arguments)
        if rotation.needs_separate_write():
            return RotateAndAttend(rotation, *arguments).run_unfused()[0]
        attended: Tensor = _OPERATOR(*rotation.arguments(), *arguments)
        return attended


@dataclass(slots=True)
class RotateAndAttend(FusedOperands):
    """The output is the result, [B, H, D]. A kernel may count on each slot being seen as its sequence's last alone."""

    rotation: RotateAndCache
    seq_lens: Tensor
    block_table: Tensor | None
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None

    def attention(self, rotated: Tensor) -> AttentionDecode:
        """Return the operands of the attention that follows the write, for the rotated query."""
        write = self.rotation.write
        batch = rotated, write.key_cache, write.value_cache, self.seq_lens, self.block_table
        settings = self.scale * write.k_factor, write.v_factor, self.window, self.softcap
        return AttentionDecode(*batch, *settings, write.k_scale, write.v_scale, self.sinks, None)

    def describe(self) -> tuple[Tensor, Attention, str]:
        return self.rotation.describe()

    def options(self) -> frozenset[str]:
        return self.rotation.options() | self.attention(self.rotation.query).options()

    def allocate(self) -> tuple[Tensor, ...]:
        return self.rotation.allocate()

    def check_indices(self) -> None:
        check, write = Checks("rotate_and_attend"), self.rotation.write
        self.attention(self.rotation.query).check_sequences(check, np.array(1))
        slots, lengths = write.slots.numpy(), self.seq_lens.numpy().astype(np.int64)
        [rows], page_size = lengths.nonzero(), write.key_cache.shape[1]
        columns, offsets = np.divmod(lengths[rows] - 1, page_size)
        pages = rows if self.block_table is None else self.block_table.numpy()[rows, columns].astype(np.int64)
        last_slots = np.full_like(lengths, -1)
        last_slots[rows] = pages * page_size + offsets
        if (bad := slots[(slots >= 0) & (slots != last_slots)]).size:
            raise ValueError(check.wrong("slots", "negative, or those of the sequences' last keys", bad[0]))

    def run_unfused(self) -> tuple[Tensor, ...]:
        write = self.rotation.write
        if write.slots.is_cpu and not torch.compiler.is_compiling():
            self.check_indices()
        attended = attention_decode(
            run_rotation(self.rotation),
            *(write.key_cache, write.value_cache, self.seq_lens, self.block_table),
            scale=self.scale,
            k_scale=write.k_factor if write.k_scale is None else write.k_scale,
            v_scale=write.v_factor if write.v_scale is None else write.v_scale,
            window=self.window,
            softcap=self.softcap,
            sinks=self.sinks,
        )
        return (attended,)


def _gather(*arguments: Any) -> RotateAndAttend:
    return RotateAndAttend(gather_rotation(*arguments[:-6]), *arguments[-6:])


def _check_last_slots(*arguments: Any) -> Tensor:
    """A compiled graph writes to the slots that this returns, so the check comes before the write."""
    operands = _gather(*arguments)
    operands.check_indices()
    return operands.rotation.write.slots.clone()


_PARAMETERS = (
    f"{PARAMETERS}, Tensor seq_lens, Tensor? block_table, float scale, SymInt? window, float? softcap, Tensor? sinks"
)
_READ_ONLY_PARAMETERS = re.sub(r"\(\w!\)", "", _PARAMETERS)
_OPERATOR = Operator("rotate_and_attend", _gather, _PARAMETERS)
_checked_last_slots = define(
    f"_checked_last_slots({_READ_ONLY_PARAMETERS}) -> Tensor",
    _check_last_slots,
    lambda *arguments: _gather(*arguments).rotation.write.slots.clone(),
)
