"""A batch of sequences on the device. It advances with no word from the host, so a step is one graph and no more."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..models.forward.batch import PAGE_SIZE, Step
from ..nn import DecodeAttention
from .sampling import likeliest


class Sequences:
    """Both steps return the logits of each sequence's next token, and put the likeliest one in `tokens`.

    This is apart from the graphs, and has a `forward` only during a call, so that no cycle keeps GPU memory once the
    model is dropped.
    """

    forward: Callable[[Tensor, Step], Tensor]

    def __init__(self, batch: int, capacity: int, kv_cache: str | None, device: torch.device) -> None:
        self.batch, self._kv_cache = batch, kv_cache
        self._layers: list[DecodeAttention] = []
        self.state = torch.zeros(5, batch, dtype=torch.int64, device=device)
        """The tokens to feed next, and 1 where their logits had a NaN; then the last step's position, length, slot."""
        self.outcome, self._places = self.state[:2], self.state[2:]
        self.tokens, self._failed = self.outcome.unbind()
        self._lay_out(capacity)

    def prefill(self, input_ids: Tensor, positions: Tensor, padded: bool, longest: int) -> Tensor:
        """`positions` is [B, T], and negative for padding; `longest` is the most tokens that a sequence may reach."""
        torch.add(self._offsets, positions[:, -1], out=self._places)
        slots = (positions + self._offsets[2, :, None]).where(positions >= 0, -1).flatten()
        return self._run(input_ids, positions.clamp(min=0), slots, padded=padded, longest=longest)

    def decode(self) -> Tensor:
        positions, lengths, slots = self._places.add_(1).unbind()
        return self._run(self.tokens[:, None], positions[:, None], slots, seq_lens=lengths)

    def choose(self, scores: Tensor, candidates: Tensor | None = None) -> None:
        """Take each row's highest score. They are those of the whole vocabulary, or of these tokens."""
        if candidates is None:
            highest = likeliest(scores, out=self.tokens)
        else:
            highest, winner = scores.max(dim=1)
            torch.gather(candidates, 1, winner[:, None], out=self.tokens[:, None])
        torch.ne(highest, highest, out=self._failed)  # `isnan` has no `out`, and would need a copy.

    def grow(self, capacity: int) -> None:
        """Give each sequence room for `capacity` tokens. The caches move, a tensor at a time."""
        for layer in self._layers:
            for name, old in list(layer.cache.named_buffers()):
                new = old.new_zeros(self.batch, capacity // PAGE_SIZE, *old.shape[1:])
                new[:, : self.capacity // PAGE_SIZE] = old.unflatten(0, (self.batch, -1))
                setattr(layer.cache, name, new.flatten(0, 1))
        self._lay_out(capacity)
        self._places.copy_(self._offsets + self._places[0])

    def _lay_out(self, capacity: int) -> None:
        """A sequence's pages are in order, so its length and its slot are its position plus a constant."""
        self.capacity, rows = capacity, torch.arange(self.batch, device=self.state.device)
        pages = torch.arange(self.batch * capacity // PAGE_SIZE, dtype=torch.int32, device=rows.device)
        self._block_table = pages.view(self.batch, -1)
        self._offsets = torch.stack([torch.zeros_like(rows), torch.ones_like(rows), capacity * rows])

    def _run(self, tokens: Tensor, positions: Tensor, slots: Tensor, **kind: Any) -> Tensor:
        logits = self.forward(tokens, Step(self._layers, self._block_table, self._kv_cache, positions, slots, **kind))
        self.choose(logits)
        return logits
