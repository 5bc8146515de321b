"""The state of a batch of sequences. It stays on the device, so that a decoding step needs nothing from the host."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..models.forward.batch import Batch
from ..models.forward.layer_caches import PAGE_SIZE
from .chunks import Chunk
from .sampling import argmax


class Sequences:
    """Builds the `Batch` of each forward pass, and keeps the tokens that the next one takes.

    The graphs refer to this object, so it holds none of them, and has a `forward` only during a call. No reference
    cycle then keeps GPU memory once the model is dropped.
    """

    forward: Callable[[Batch], Tensor]

    def __init__(self, batch_size: int, capacity: int, device: torch.device) -> None:
        self.batch_size = batch_size
        self.state = torch.zeros(5, batch_size, dtype=torch.int64, device=device)
        """The rows are the next token, 1 if its logits had a NaN, and the last token's position, length and slot."""
        self.outcome, self._counters = self.state[:2], self.state[2:]
        self._tokens, self._failed = self.outcome.unbind()
        self._assign_pages(capacity)

    def begin(self, lengths: Tensor) -> None:
        """Decode after prompts of these lengths, [B]."""
        torch.add(self._offsets, (lengths - 1).to(self.state.device), out=self._counters)

    def prefill(self, *chunk: Tensor) -> Tensor:
        """Run the tensors of a `Chunk`, and return the logits that follow the prompts that end in it."""
        return self.forward(Batch(block_table=self._block_table, **Chunk(*chunk)._asdict()))

    def decode(self) -> Tensor:
        """Feed the chosen tokens, and return the logits that follow them.

        The greedy choice is part of every step, and a sampler overwrites it. A greedy step is then a single graph
        launch, and calls that sample share that graph.
        """
        positions, seq_lens, slots = self._counters.add_(1).unbind()
        logits = self.forward(Batch(self._tokens, positions, slots, seq_lens, self._block_table))
        self.choose(logits)
        return logits

    def choose(self, scores: Tensor, candidates: Tensor | None = None) -> None:
        """Choose each row's token with the highest score. The scores are for the `candidates`, or for all tokens."""
        if candidates is None:
            highest = argmax(scores, out=self._tokens)
        else:
            highest, winner = scores.max(dim=1)
            torch.gather(candidates, 1, winner[:, None], out=self._tokens[:, None])
        torch.ne(highest, highest, out=self._failed)  # `isnan` has no `out`, and would need a copy.

    def grow(self, capacity: int) -> None:
        """Follow the caches, which now hold `capacity` tokens for each sequence."""
        self._assign_pages(capacity)
        self._counters.copy_(self._offsets + self._counters[0])

    def _assign_pages(self, capacity: int) -> None:
        """A sequence's pages are consecutive, so its length and its slot are its position plus a constant offset."""
        self.capacity, rows = capacity, torch.arange(self.batch_size, device=self.state.device)
        pages = torch.arange(self.batch_size * capacity // PAGE_SIZE, dtype=torch.int32, device=rows.device)
        self._block_table = pages.view(self.batch_size, -1)
        self._offsets = torch.stack([torch.zeros_like(rows), torch.ones_like(rows), capacity * rows])
