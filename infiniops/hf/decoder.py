"""A model's paged caches and its recorded steps, kept from one `generate` to the next."""

import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ..graph import capture
from ..nn.summed import group_of
from ..planning import ceil_div
from .attention import own_forward
from .fusable import fusable
from .fused import FusedForward
from .identity import hooks, identity
from .sequences import Sequences
from .support import rope_grows
from .tape import Tape

_CAPACITY_STEP = 256
"""Caches grow by this many tokens, so that requests of like length share one graph."""
_RECORDED_PROMPT_TOKENS = {"cuda": 256}
"""Up to this many in a batch, the device would wait for the host's launches, so the prefill too is a graph."""
_PROMPT_STEP = 64
"""Such prompts are padded to a multiple of this, so that they share a few graphs."""
_decoders: "weakref.WeakKeyDictionary[Any, Decoder]" = weakref.WeakKeyDictionary()


class Decoder:
    """Runs the steps of `Sequences`, inside `our_attention`. A caller may put other choices in `tokens`, [B]."""

    def __init__(self, model: Any, batch: int, tokens: int) -> None:
        self.batch, self.capacity = batch, _CAPACITY_STEP * ceil_div(tokens, _CAPACITY_STEP)
        kv_cache = getattr(model, "infiniops_kv_cache", None)
        self._rope_grows = rope_grows(model.config, tokens)
        self._fused = FusedForward(model, self.capacity) if fusable(model, kv_cache) and not self._rope_grows else None
        self._identity = identity(model)
        self._sequences = Sequences(model, self._fused or own_forward, batch, self.capacity, kv_cache)
        self.tokens = self._sequences.tokens
        self._prefills: dict[int, Callable[..., Tensor]] = {}
        self._group = group_of(model)
        self._recorded = _can_record(model, self._group)
        self._step: Callable[[], Tensor] | None = None if self._recorded else self._sequences.decode

    @classmethod
    def for_model(cls, model: Any, batch: int, tokens: int) -> "Decoder":
        kept = _decoders.pop(model, None)
        if not (kept and kept.batch == batch and kept.capacity >= tokens and kept._fits(model, tokens)):
            del kept  # Free the old caches before making new ones.
            kept = cls(model, batch, tokens)
        if kept._fused:
            kept._fused.prepare(model, tokens)
        _decoders[model] = kept
        return kept

    def prefill(self, input_ids: Tensor, positions: Tensor, longest: int) -> Tensor:
        """As `Sequences.prefill`, from tensors on the CPU."""
        device, length = self.tokens.device, _PROMPT_STEP * ceil_div(input_ids.shape[1], _PROMPT_STEP)
        if self._fused and self._recorded and self.batch * length <= _RECORDED_PROMPT_TOKENS.get(device.type, 0):
            padding = (length - input_ids.shape[1], 0)
            inputs = (pad(input_ids, padding).to(device), pad(positions, padding, value=-1).to(device), True, 0)
            if length not in self._prefills:
                self._prefills[length] = capture(self._sequences.prefill, *inputs)
            return self._prefills[length](*inputs)
        return self._sequences.prefill(input_ids.to(device), positions.to(device), bool(positions.min() < 0), longest)

    def decode(self) -> Tensor:
        if self._step is None:
            self._step = self._record()
        return self._step()

    def agreed_outcome(self) -> Tensor:
        """[2, B]: `tokens`, and 1 where their logits had a NaN.

        They are made the first rank's: random draws and near ties then cannot part the ranks of a sharded model.
        """
        if self._group is not None:
            dist.broadcast(self._sequences.outcome, group=self._group, group_src=0)
        return self._sequences.outcome

    def _fits(self, model: Any, tokens: int) -> bool:
        same = self._identity == identity(model) and self._rope_grows == rope_grows(model.config, tokens)
        return same and (not self._fused or self._fused.still_fits(model))

    def _record(self) -> Callable[[], Tensor]:
        """Recording runs the step. That stores the same keys as the real one will, and the state is put back."""
        state = self._sequences.state
        before, step = state.clone(), self._sequences.decode
        if state.is_cpu or not self._fused:
            tape = Tape(step)
            state.copy_(before)
            if not tape.repeatable:
                return step
            step = tape if state.is_cpu else step
        graph = capture(step)
        state.copy_(before)
        return graph


def _can_record(model: Any, group: "dist.ProcessGroup | None") -> bool:
    if model.device.type == "cpu":  # A recording is our own choice, and must not keep a hook from being called.
        return not hooks(list(model.modules()))
    return group is None or "cuda:gloo" not in dist.get_backend_config(group)  # It adds up on the host.
