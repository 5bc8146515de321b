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
        # A hook expects to be called at each step, so then nothing is recorded.
        self._step: Callable[[Tensor, Tensor], Tensor] | None = self._forward.decode if _has_hooks(model) else None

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
    return [forced_backend(), _has_hooks(model), [type(each) for each in owners], settings, places]


def _has_hooks(model: Any) -> bool:
    everywhere = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return bool(everywhere) or any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
