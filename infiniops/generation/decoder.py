"""A model's KV caches and recorded steps, which are kept from one `generate` call to the next.

A recorded step is a CUDA graph on a GPU, and a trace on a CPU.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ..models.forward.fused_pass import has_fused_kernels
from ..models.forward.layer_caches import LayerCaches
from ..models.forward.transformers_pass import TransformersPass
from ..models.registry import fused_pass_for
from ..models.shallow_copy import private_rotaries, with_submodules
from ..models.unsupported import Unsupported
from ..nn.parallel.row_parallel import group_of
from ..quantization.kv_cache import kv_cache_of
from ..runtime.capture import Graph, capture
from ..utils.arithmetic import ceil_div
from .fingerprint import fingerprint
from .foreign_code import foreign_code
from .sequences import Sequences
from .trace import Trace

_CAPACITY_BUCKET = 256
"""Caches hold a multiple of this many tokens, so that requests of like length share one graph."""
_RECORDED_PROMPT_TOKENS = {"cuda": 256}
"""With up to this many tokens in a batch, a prefill is bound by the host's launches, so it is a graph too."""
_PROMPT_BUCKET = 64
"""Such prompts are padded to a multiple of this, so that they share a few graphs."""
_decoders: "weakref.WeakKeyDictionary[Any, Decoder]" = weakref.WeakKeyDictionary()
"""These are the idle decoders. A call removes the one that it uses."""


class Decoder:
    """Runs the steps of `Sequences`, in caches that grow with the text."""

    def __init__(self, model: Any, batch_size: int, capacity: int) -> None:
        if found := foreign_code(model):  # Code that is added later changes the fingerprint.
            raise Unsupported(found)
        kv_cache = kv_cache_of(model)
        fused_pass = fused_pass_for(model) if has_fused_kernels(model.device, kv_cache) else None
        self._caches = LayerCaches(kv_cache)
        self._fused = fused_pass(model, self._caches) if fused_pass else None
        self._fingerprint = fingerprint(model)
        self._rotaries = private_rotaries(model)
        self._sequences = Sequences(batch_size, capacity, model.device)
        self._prefills: dict[int, Callable[..., Tensor]] = {}
        self._step: Callable[[], Tensor] | None = None
        self._group = group_of(model)
        self._records = _can_record(model.device, self._group)

    @classmethod
    @contextmanager
    def borrowed(cls, model: Any, batch_size: int, prompt_length: int, max_length: int) -> Iterator["Decoder"]:
        """Lend the model's decoder to a call whose texts have `prompt_length` tokens and may reach `max_length`.

        A call that finds the model's decoder in use makes its own, so none waits for another. After an error, the
        decoder is in no known state, and is dropped.
        """
        capacity = _round_capacity(min(max_length, prompt_length + _CAPACITY_BUCKET))
        decoder = _decoders.pop(model, None)
        with torch.inference_mode():
            if not (decoder and decoder._fits(model, batch_size, capacity)):
                del decoder  # Free the old caches before making new ones.
                decoder = cls(model, batch_size, capacity)
            decoder._begin(model, max_length)
        try:
            yield decoder
        finally:
            del decoder._model, decoder._sequences.forward
            if model.device.type == "cuda":  # A step may still be running, and the next call may use another stream.
                torch.cuda.current_stream(model.device).synchronize()
        _decoders[model] = decoder

    @property
    def has_graph(self) -> bool:
        """Whether a decoding step is one launch."""
        return isinstance(self._step, Graph)

    @torch.inference_mode()
    def prefill(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        """Run `Sequences.prefill` on tensors that are on the CPU."""
        sequences, self._length = self._sequences, int(positions.max()) + 1
        device, length = sequences.state.device, _PROMPT_BUCKET * ceil_div(input_ids.shape[1], _PROMPT_BUCKET)
        is_short = sequences.batch_size * length <= _RECORDED_PROMPT_TOKENS.get(device.type, 0)
        if self._fused and self._records and is_short:
            padding = (length - input_ids.shape[1], 0)
            inputs = (pad(input_ids, padding).to(device), pad(positions, padding, value=-1).to(device), True)
            if length not in self._prefills:
                self._prefills[length] = capture(sequences.prefill, *inputs)
            return self._prefills[length](*inputs)
        return sequences.prefill(input_ids.to(device), positions.to(device), bool(positions.min() < 0))

    @torch.inference_mode()
    def decode(self) -> Tensor:
        """Feed the last step's tokens. The logits are overwritten by the next step."""
        self._length += 1
        if self._length > self._sequences.capacity:
            self._grow()
        if self._step is None:
            self._step = self._record() if self._records else self._sequences.decode
        return self._step()

    @torch.inference_mode()
    def choose(self, scores: Tensor, candidates: Tensor | None) -> None:
        """Feed the tokens with the highest `scores` next, in place of those with the highest logits."""
        self._sequences.choose(scores, candidates)

    @torch.inference_mode()
    def outcome(self) -> Tensor:
        """Return [2, B]: the tokens to feed next, and 1 where their logits had a NaN."""
        return self.broadcast(self._sequences.outcome)

    def broadcast(self, values: Tensor) -> Tensor:
        """Take the first rank's values, so that sampling, near ties and clocks cannot make the ranks diverge."""
        if self._group is not None:
            dist.broadcast(values, group=self._group, group_src=0)
        return values

    def _fits(self, model: Any, batch_size: int, capacity: int) -> bool:
        if self._sequences.batch_size != batch_size or self._sequences.capacity < capacity:
            return False
        return self._fingerprint == fingerprint(model) and (not self._fused or self._fused.joins_are_valid(model))

    def _begin(self, model: Any, max_length: int) -> None:
        self._model, self._max_length = model, max_length
        model = with_submodules(model, self._rotaries)
        if self._fused:
            self._fused.prepare(model, self._sequences.capacity, max_length)
            self._sequences.forward = partial(self._fused, model)
        else:
            self._sequences.forward = TransformersPass(model, self._caches, max_length)

    def _grow(self) -> None:
        """Doubling keeps the copies and the new recordings few."""
        self._step, self._prefills = None, {}
        capacity = _round_capacity(min(self._max_length, 2 * self._sequences.capacity))
        self._caches.grow(self._sequences.batch_size, capacity)
        self._sequences.grow(capacity)
        self._begin(self._model, self._max_length)

    def _record(self) -> Callable[[], Tensor]:
        """Recording runs the step, which stores the same keys as the real step will. The state is then restored."""
        state, step = self._sequences.state, self._sequences.decode
        before = state.clone()
        try:
            if self._fused and not state.is_cpu:
                return capture(step)
            if not (trace := Trace(step)).repeatable:
                return step
            state.copy_(before)
            if state.is_cpu:
                return capture(trace)
            del trace
            # A kernel may sync with the host where no trace sees it, as `grouped_mm` does for any dtype but bfloat16.
            with suppress(RuntimeError):
                return capture(step)
            return step
        finally:
            state.copy_(before)


def _round_capacity(tokens: int) -> int:
    return _CAPACITY_BUCKET * ceil_div(tokens, _CAPACITY_BUCKET)


def _can_record(device: torch.device, group: "dist.ProcessGroup | None") -> bool:
    """A CUDA graph cannot hold gloo's all-reduce, which adds up a GPU's tensors on the host."""
    return device.type == "cpu" or group is None or "cuda:gloo" not in dist.get_backend_config(group)
