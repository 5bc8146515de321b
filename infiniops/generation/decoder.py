"""A model's paged caches and its recorded steps, kept from one `generate` to the next."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ..models.forward.fused_pass import FusedForward
from ..models.forward.transformers_pass import own_forward, with_our_attention
from ..models.fusable import fusable
from ..models.shallow_copy import private_rotaries, with_submodules
from ..nn.parallel.row_parallel import group_of
from ..quantization.kv_cache import kv_cache_of
from ..runtime.capture import Graph, capture
from ..utils.arithmetic import ceil_div
from .eligibility import Unsupported
from .fingerprint import identity
from .foreign_code import foreign_code
from .sequences import Sequences
from .trace import Trace

_CAPACITY_STEP = 256
"""Caches hold a multiple of this many tokens, so that requests of like length share one graph."""
_RECORDED_PROMPT_TOKENS = {"cuda": 256}
"""Up to this many in a batch, the device would wait for the host's launches, so the prefill too is a graph."""
_PROMPT_STEP = 64
"""Such prompts are padded to a multiple of this, so that they share a few graphs."""
_decoders: "weakref.WeakKeyDictionary[Any, Decoder]" = weakref.WeakKeyDictionary()
"""Those that no call is using."""


class Decoder:
    """Runs the steps of `Sequences`, in caches that grow with the text."""

    def __init__(self, model: Any, batch: int, capacity: int) -> None:
        if found := foreign_code(model):  # Code that comes later changes the identity.
            raise Unsupported(found)
        kv_cache = kv_cache_of(model)
        self._fused = FusedForward(model) if fusable(model, kv_cache) else None
        self._identity = identity(model)
        self._rotaries = private_rotaries(model)
        self._sequences = Sequences(batch, capacity, kv_cache, model.device)
        self._prefills: dict[int, Callable[..., Tensor]] = {}
        self._step: Callable[[], Tensor] | None = None
        self._group = group_of(model)
        self._recorded = _can_record(model.device, self._group)

    @classmethod
    @contextmanager
    def borrowed(cls, model: Any, batch: int, prompt: int, longest: int) -> Iterator["Decoder"]:
        """For texts of `prompt` tokens that may reach `longest`.

        A call that finds the model's decoder in use makes its own, so none waits for another. After an error, the
        decoder is in no known state, and is dropped.
        """
        capacity = _whole_steps(min(longest, prompt + _CAPACITY_STEP))
        decoder = _decoders.pop(model, None)
        with torch.inference_mode():
            if not (decoder and decoder._fits(model, batch, capacity)):
                del decoder  # Free the old caches before making new ones.
                decoder = cls(model, batch, capacity)
            decoder._begin(model, longest)
        try:
            yield decoder
        finally:
            del decoder._model, decoder._sequences.forward
            if model.device.type == "cuda":  # A step may be ahead, and the next call may be on another stream.
                torch.cuda.current_stream(model.device).synchronize()
        _decoders[model] = decoder

    @property
    def has_graph(self) -> bool:
        """Whether a decoding step is one launch."""
        return isinstance(self._step, Graph)

    @torch.inference_mode()
    def prefill(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        """As `Sequences.prefill`, from tensors on the CPU."""
        sequences, self._length = self._sequences, int(positions.max()) + 1
        device, length = sequences.state.device, _PROMPT_STEP * ceil_div(input_ids.shape[1], _PROMPT_STEP)
        if self._fused and self._recorded and sequences.batch * length <= _RECORDED_PROMPT_TOKENS.get(device.type, 0):
            padding = (length - input_ids.shape[1], 0)
            inputs = (pad(input_ids, padding).to(device), pad(positions, padding, value=-1).to(device), True, 0)
            if length not in self._prefills:
                self._prefills[length] = capture(sequences.prefill, *inputs)
            return self._prefills[length](*inputs)
        return sequences.prefill(input_ids.to(device), positions.to(device), bool(positions.min() < 0), self._longest)

    @torch.inference_mode()
    def decode(self) -> Tensor:
        """Feed the last step's tokens. The logits are overwritten by the next step."""
        self._length += 1
        if self._length > self._sequences.capacity:
            self._grow()
        if self._step is None:
            self._step = self._record() if self._recorded else self._sequences.decode
        return self._step()

    @torch.inference_mode()
    def choose(self, scores: Tensor, candidates: Tensor | None) -> None:
        """Feed the tokens with the highest `scores` next, in place of those with the highest logits."""
        self._sequences.choose(scores, candidates)

    @torch.inference_mode()
    def outcome(self) -> Tensor:
        """[2, B]: the tokens to feed next, and 1 where their logits had a NaN."""
        return self.agreed(self._sequences.outcome)

    def agreed(self, values: Tensor) -> Tensor:
        """Make them the first rank's: random draws, near ties and clocks then cannot part a sharded model's ranks."""
        if self._group is not None:
            dist.broadcast(values, group=self._group, group_src=0)
        return values

    def _fits(self, model: Any, batch: int, capacity: int) -> bool:
        sized = self._sequences.batch == batch and self._sequences.capacity >= capacity
        return sized and self._identity == identity(model) and (not self._fused or self._fused.still_fits(model))

    def _begin(self, model: Any, longest: int) -> None:
        self._model, self._longest = model, longest
        model = with_submodules(model, self._rotaries)
        if self._fused:
            self._fused.prepare(model, self._sequences.capacity, longest)
            self._sequences.forward = partial(self._fused, model)
        else:
            self._sequences.forward = partial(own_forward, with_our_attention(model))

    def _grow(self) -> None:
        """Doubling keeps the copies and the new recordings few."""
        self._step, self._prefills = None, {}
        self._sequences.grow(_whole_steps(min(self._longest, 2 * self._sequences.capacity)))
        self._begin(self._model, self._longest)

    def _record(self) -> Callable[[], Tensor]:
        """Recording runs the step. That stores the same keys as the real one will, and the state is put back."""
        state, step = self._sequences.state, self._sequences.decode
        before = state.clone()
        try:
            if self._fused and not state.is_cpu:
                return capture(step)
            if not (tape := Trace(step)).repeatable:
                return step
            state.copy_(before)
            if state.is_cpu:
                return capture(tape)
            del tape
            # A kernel may wait for the host where no tape sees it, as `grouped_mm` does for any dtype but bfloat16.
            with suppress(RuntimeError):
                return capture(step)
            return step
        finally:
            state.copy_(before)


def _whole_steps(tokens: int) -> int:
    return _CAPACITY_STEP * ceil_div(tokens, _CAPACITY_STEP)


def _can_record(device: torch.device, group: "dist.ProcessGroup | None") -> bool:
    """gloo adds up a GPU's tensors on the host."""
    return device.type == "cpu" or group is None or "cuda:gloo" not in dist.get_backend_config(group)
