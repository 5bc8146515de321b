"""Cutting prompts into the chunks of a prefill, on the host."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad


class Chunk(NamedTuple):
    """The fields of a `Batch` that differ from chunk to chunk."""

    input_ids: Tensor
    positions: Tensor
    slots: Tensor
    seq_lens: Tensor
    query_starts: Tensor
    logit_indices: Tensor

    def filled_to(self, tokens: int) -> Self:
        """Add tokens that belong to no sequence, so that the chunk has the shape of a recorded one."""
        ends = (0, tokens - len(self.input_ids))
        input_ids, positions = pad(self.input_ids, ends), pad(self.positions, ends)
        return self._replace(input_ids=input_ids, positions=positions, slots=pad(self.slots, ends, value=-1))


def left_aligned(input_ids: Tensor, valid: Tensor) -> Tensor:
    """Drop the padding of [B, T] prompts. A token's column is then its position, and -1 follows a shorter prompt."""
    lengths = valid.sum(dim=1, keepdim=True)
    inside = torch.arange(int(lengths.max()), device="cpu") < lengths
    return input_ids.new_full(inside.shape, -1).masked_scatter_(inside, input_ids[valid])


def lengths_of(texts: Tensor) -> Tensor:
    """The length of each of these left-aligned texts."""
    return (texts >= 0).sum(dim=1)


def chunks_of(prompts: Tensor, cached: Tensor, capacity: int, size: int) -> Iterator[Chunk]:
    """Lay the tokens end to end, and cut them after every `size`. A prompt may begin and end anywhere in a chunk.

    Args:
        prompts: [B, T], left-aligned.
        cached: [B], how many of each prompt's first tokens to leave out. At least one token remains.
        capacity: the number of consecutive slots that each sequence has.
        size: the most tokens in a chunk.
    """
    counts = lengths_of(prompts) - cached
    starts = pad(counts.cumsum(dim=0), (1, 0))
    last_tokens, total = starts[1:] - 1, int(starts[-1])
    for begin in range(0, total, size):
        end = min(begin + size, total)
        tokens = torch.arange(begin, end, device="cpu")
        rows = torch.searchsorted(last_tokens, tokens)
        positions = tokens - starts[rows] + cached[rows]
        yield Chunk(
            input_ids=prompts[rows, positions],
            positions=positions,
            slots=rows * capacity + positions,
            seq_lens=cached + (end - starts[:-1]).clamp(min=0).minimum(counts),
            query_starts=(starts.clamp(begin, end) - begin).int(),
            logit_indices=last_tokens[(begin <= last_tokens) & (last_tokens < end)] - begin,
        )
