"""The inputs and attention metadata of one forward pass."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .prefill_attention import PrefillAttention


@dataclass(frozen=True)
class Batch:
    """The new tokens of B sequences, laid end to end. Every tensor is on the model's device.

    All sequences have the same number of tokens: one in a decoding step, and in a prefill those of the longest prompt.
    Shorter prompts are padded on the left.
    """

    input_ids: Tensor
    """[tokens]"""
    positions: Tensor
    """[tokens]: each token's position in its sequence, and 0 for padding."""
    slots: Tensor
    """[tokens]: where the caches store each token's key and value, and -1 for padding."""
    query_starts: Tensor
    """[B + 1]: where each sequence's tokens begin, and then their total. FlashAttention calls it `cu_seqlens_q`."""
    seq_lens: Tensor
    """[B]: each sequence's length, with the new tokens and without padding."""
    block_table: Tensor
    """[B, pages]: each sequence's pages, which are the same in every layer's cache."""
    is_prefill: bool
    padded: bool = False
    """Whether any token may be padding. The host has to know, because it chooses the attention kernel."""

    def by_sequence(self, rows: Tensor) -> Tensor:
        """View [tokens, ...] as [B, T, ...]."""
        return rows.view(len(self.seq_lens), -1, *rows.shape[1:])

    def last_of_each(self, rows: Tensor) -> Tensor:
        """From [tokens, ...], take each sequence's last row. A decoding step has no others, and launches nothing."""
        return rows.index_select(0, self.query_starts[1:] - 1) if self.is_prefill else rows

    @cached_property
    def token_indices(self) -> Tensor:
        return torch.arange(len(self.slots), device=self.slots.device)

    @cached_property
    def prefill_attention(self) -> PrefillAttention:
        """All layers share this object, so that they share its masks."""
        return PrefillAttention(self.by_sequence(self.slots) >= 0, self.padded)
