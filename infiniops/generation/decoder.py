"""A model's KV caches, their text and its recorded steps, which are kept from one `generate` call to the next.

A recorded step is a CUDA graph on a GPU, and a trace on a CPU.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..models.forward.batch import chunk_tokens
from ..models.forward.fused_pass import has_fused_kernels
from ..models.forward.latent_attention import Absorption
from ..models.forward.layer_caches import LayerCaches
from ..models.forward.transformers_pass import TransformersPass
from ..models.registry import fused_pass_for
from ..models.shallow_copy import private_rotaries, with_submodules
from ..models.unsupported import Unsupported
from ..nn.parallel.row_parallel import group_of
from ..quantization.kv_cache import kv_cache_of
from ..runtime.capture import Graph, capture
from ..utils.arithmetic import ceil_div
from .cached_text import CachedText
from .chunks import Chunk, chunks_of, lengths_of
from .fingerprint import fingerprint
from .foreign_code import foreign_code
from .sequences import Sequences
from .trace import Trace

_CAPACITY_BUCKET = 256
"""Caches hold a multiple of this many tokens, so that requests of like length share one graph."""
_RECORDED_PROMPT_TOKENS = {"cuda": 256}
"""With up to this many tokens to compute, a prefill is bound by the host's launches, so it is a graph too."""
_PROMPT_BUCKET = 64
"""Such a prefill is filled up to a multiple of this, so that a few graphs serve all lengths."""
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
        self._absorptions = defaultdict[str, Absorption](Absorption)
        self._fingerprint = fingerprint(model)
        self._rotaries = private_rotaries(model)
        self._sequences = Sequences(batch_size, capacity, model.device)
        self._prefills: dict[int, Callable[..., Tensor]] = {}
        self._step: Callable[[], Tensor] | None = None
        self._group = group_of(model)
        self._records = _can_record(model.device, self._group)
        self._text = CachedText(model, batch_size, self._group)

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
            if not (decoder and decoder._fits(model, batch_size)):
                del decoder  # Free the old caches before making new ones.
                decoder = cls(model, batch_size, capacity)
            elif decoder._sequences.capacity < capacity:
                decoder._grow(capacity)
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
    def prefill(self, prompts: Tensor) -> Tensor:
        """Return the logits that follow these left-aligned prompts, which are on the host, and choose from them."""
        sequences, self._length, self._steps = self._sequences, prompts.shape[1], 0
        cached, lengths = self._text.begin(prompts, self._max_length), lengths_of(prompts)
        sequences.begin(lengths)
        device, tokens = sequences.state.device, int((lengths - cached).sum())
        chunks = chunks_of(prompts, cached, sequences.capacity, chunk_tokens(device))
        is_short = tokens <= min(_RECORDED_PROMPT_TOKENS.get(device.type, 0), chunk_tokens(device))
        if self._fused and self._records and is_short:
            logits = self._replay_prefill(next(chunks))
        else:
            results = (sequences.prefill(*(each.to(device) for each in chunk)) for chunk in chunks)
            logits = torch.cat([rows for rows in results if len(rows)])
        sequences.choose(logits)
        return logits

    @torch.inference_mode()
    def decode(self) -> Tensor:
        """Feed the last step's tokens. The logits are overwritten by the next step."""
        self._text.read_weights()
        self._steps += 1
        if self._length + self._steps > self._sequences.capacity:  # Doubling keeps the copies and recordings few.
            self._grow(_round_capacity(min(self._max_length, 2 * self._sequences.capacity)))
            self._begin(self._model, self._max_length)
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

    @torch.inference_mode()
    def finish(self, outcomes: Tensor) -> None:
        """Take the tokens of every `outcome`, [B, count] on the host. The caches hold those that a step has fed."""
        self._text.read_weights()
        self._text.extend(outcomes[:, : self._steps])

    def broadcast(self, values: Tensor) -> Tensor:
        """Take the first rank's values, so that sampling, near ties and clocks cannot make the ranks diverge."""
        if self._group is not None:
            dist.broadcast(values, group=self._group, group_src=0)
        return values

    def _fits(self, model: Any, batch_size: int) -> bool:
        if self._sequences.batch_size != batch_size:
            return False
        return self._fingerprint == fingerprint(model) and (not self._fused or self._fused.joins_are_valid(model))

    def _begin(self, model: Any, max_length: int) -> None:
        self._model, self._max_length = model, max_length
        model = with_submodules(model, self._rotaries)
        if self._fused:
            self._fused.prepare(model, self._sequences.capacity, max_length)
            self._sequences.forward = partial(self._fused, model)
        else:
            self._sequences.forward = TransformersPass(model, self._caches, self._absorptions, max_length)

    def _grow(self, capacity: int) -> None:
        self._step, self._prefills = None, {}
        self._caches.grow(self._sequences.batch_size, capacity)
        self._sequences.grow(capacity)

    def _replay_prefill(self, chunk: Chunk) -> Tensor:
        tokens = _PROMPT_BUCKET * ceil_div(len(chunk.input_ids), _PROMPT_BUCKET)
        inputs = [each.to(self._sequences.state.device) for each in chunk.filled_to(tokens)]
        if tokens not in self._prefills:
            self._prefills[tokens] = capture(self._sequences.prefill, *inputs)
        return self._prefills[tokens](*inputs)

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
