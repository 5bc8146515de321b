"""A model's paged caches and its captured decoding step, kept from one `generate` to the next."""

import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch import forced_backend
from ..graph import capture
from ..nn import DecodeAttention
from ..planning import ceil_div
from .attention import PAGE_SIZE, Step
from .support import refusal
from .tape import Tape

_CAPACITY_STEP = 256
"""Caches grow by this many tokens, so that requests of like length share one graph."""
_PLAIN = (int, float, str)
_decoders: "weakref.WeakKeyDictionary[Any, Decoder]" = weakref.WeakKeyDictionary()


class Decoder:
    """Both methods return the logits of each sequence's next token, and run inside `our_attention`."""

    def __init__(self, model: Any, batch: int, tokens: int) -> None:
        self.batch, self.capacity = batch, _CAPACITY_STEP * ceil_div(tokens, _CAPACITY_STEP)
        self.identity = _identity(model)
        pages = torch.arange(batch * self.capacity // PAGE_SIZE, dtype=torch.int32, device=model.device)
        self._forward = _Forward(model, pages.view(batch, -1))
        # On a CPU a recording is our own choice, and must not keep a hook from being called at each step.
        unrecorded = model.device.type == "cpu" and _hooks(model)
        self._step: Callable[[Tensor, Tensor], Tensor] | None = self._forward.decode if unrecorded else None

    @classmethod
    def for_model(cls, model: Any, batch: int, tokens: int) -> "Decoder":
        kept = _decoders.pop(model, None)
        if not (kept and kept.batch == batch and kept.capacity >= tokens and kept.identity == _identity(model)):
            del kept  # Free the old caches before making new ones.
            kept = cls(model, batch, tokens)
        _decoders[model] = kept
        return kept

    def prefill(self, input_ids: Tensor, positions: Tensor, longest: int) -> Tensor:
        """`positions` is [B, T], and negative for padding; `longest` is the most tokens that a sequence will reach."""
        logits = self._forward.prefill(input_ids, positions, longest)
        if logits.isnan().any():
            raise RuntimeError(f"hf.generate: the logits are NaN: a weight is damaged, or {logits.dtype} overflows")
        return logits

    def decode(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Both are [B, 1]."""
        if self._step is None:
            self._step = self._record(tokens, positions)
        return self._step(tokens, positions)

    def _record(self, *inputs: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Recording runs the step, which stores the same keys as the real one will, and so is harmless."""
        tape = Tape(self._forward.decode, *inputs)
        if not tape.repeatable:
            return self._forward.decode
        return capture(tape if inputs[0].is_cpu else self._forward.decode, *inputs)


class _Forward:
    """Apart from the graph and weak in the model, so that no cycle keeps GPU memory once the model is dropped."""

    def __init__(self, model: Any, block_table: Tensor) -> None:
        self._model, self._block_table = weakref.ref(model), block_table
        self._layers: list[DecodeAttention] = []

    def prefill(self, input_ids: Tensor, positions: Tensor, longest: int) -> Tensor:
        step = Step(self._layers, self._block_table, positions, padded=bool(positions.min() < 0), longest=longest)
        return self._run(input_ids, positions.clamp(min=0), step)

    def decode(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self._run(tokens, positions, Step(self._layers, self._block_table, positions, positions[:, 0] + 1))

    def _run(self, tokens: Tensor, positions: Tensor, step: Step) -> Tensor:
        model: Any = self._model()
        output = model(tokens, position_ids=positions, use_cache=False, logits_to_keep=1, infiniops_step=step)
        if step.calls < max(model.config.get_text_config(decoder=True).num_hidden_layers, len(self._layers)):
            raise refusal(model, "layers that bypass our attention")
        logits: Tensor = output.logits[:, -1]
        return logits


def _identity(model: Any) -> list[Any]:
    """What a recording depends on: the kernels chosen, where the weights lie, and each module's own settings."""
    owners = [*model.modules(), model.config.get_text_config(decoder=True)]
    settings = [[value if isinstance(value, _PLAIN) else id(value) for value in vars(each).values()] for each in owners]
    places = [tensor.data_ptr() for tensor in chain(model.parameters(), model.buffers())]
    return [forced_backend(), _hooks(model), [type(each) for each in owners], settings, places]


def _hooks(model: Any) -> list[int]:
    """The ids of the forward hooks that reach the model."""
    everywhere = [*nn.modules.module._global_forward_hooks, *nn.modules.module._global_forward_pre_hooks]
    return everywhere + [key for each in model.modules() for key in (*each._forward_hooks, *each._forward_pre_hooks)]
