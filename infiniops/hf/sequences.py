"""A batch of sequences on the device. It advances with no word from the host, so a step is one graph and no more."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..nn import DecodeAttention
from .sampling import likeliest
from .step import PAGE_SIZE, Step


class Sequences:
    """Both steps return the logits of each sequence's next token, and put the likeliest one in `tokens`.

    This is apart from the graphs and weak in the model, so that no cycle keeps GPU memory once the model is dropped.
    """

    def __init__(
        self,
        model: Any,
        forward: Callable[[Any, Tensor, Step], Tensor],
        batch: int,
        capacity: int,
        kv_cache: str | None,
    ) -> None:
        self._model, self._forward, self._kv_cache = weakref.ref(model), forward, kv_cache
        self._layers: list[DecodeAttention] = []
        pages = torch.arange(batch * capacity // PAGE_SIZE, dtype=torch.int32, device=model.device)
        self._block_table = pages.view(batch, -1)
        # A sequence's pages are in order, so its length and its slot are its position plus a constant.
        rows = torch.arange(batch, device=model.device)
        self._offsets = torch.stack([torch.zeros_like(rows), torch.ones_like(rows), capacity * rows])
        self.state = rows.new_zeros(5, batch)
        """The tokens to feed next, and 1 where their logits had a NaN; then the last step's position, length, slot."""
        self.outcome, self._places = self.state[:2], self.state[2:]
        self.tokens, self._failed = self.outcome.unbind()

    def prefill(self, input_ids: Tensor, positions: Tensor, padded: bool, longest: int) -> Tensor:
        """`positions` is [B, T], and negative for padding; `longest` is the most tokens that a sequence will reach."""
        torch.add(self._offsets, positions[:, -1], out=self._places)
        slots = (positions + self._offsets[2, :, None]).where(positions >= 0, -1).flatten()
        return self._run(input_ids, positions.clamp(min=0), slots, padded=padded, longest=longest)

    def decode(self) -> Tensor:
        positions, lengths, slots = self._places.add_(1).unbind()
        return self._run(self.tokens[:, None], positions[:, None], slots, seq_lens=lengths)

    def _run(self, tokens: Tensor, positions: Tensor, slots: Tensor, **kind: Any) -> Tensor:
        step = Step(self._layers, self._block_table, self._kv_cache, positions, slots, **kind)
        logits = self._forward(self._model(), tokens, step)
        highest = likeliest(logits, out=self.tokens)
        torch.ne(highest, highest, out=self._failed)  # `isnan` has no `out`, and would need a copy.
        return logits
