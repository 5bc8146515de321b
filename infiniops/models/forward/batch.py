"""The inputs and attention metadata of one forward pass."""

from dataclasses import dataclass

import torch
from torch import Tensor

_CHUNK_TOKENS = {"cpu": 1024}
_ACCELERATOR_CHUNK_TOKENS = 8192


@dataclass(frozen=True)
class Batch:
    """The new tokens of B sequences, laid end to end. Every tensor is on the model's device.

    In a decoding step each sequence has one, and the last two fields are None. In a chunk of a prefill it has any
    number, or none.
    """

    input_ids: Tensor
    """[tokens]"""
    positions: Tensor
    """[tokens]: each token's position in its sequence."""
    slots: Tensor
    """[tokens]: where the caches store each token's key and value. A token with -1 only fills up a recorded shape."""
    seq_lens: Tensor
    """[B]: each sequence's length, with the new tokens."""
    block_table: Tensor
    """[B, pages]: each sequence's pages, which are the same in every layer's cache."""
    query_starts: Tensor | None = None
    """[B + 1]: where each sequence's tokens begin, and then their total. FlashAttention calls it `cu_seqlens_q`."""
    logit_indices: Tensor | None = None
    """The tokens whose logits are needed, which are those that end a prompt. A decoding step needs them all."""


def chunk_tokens(device: torch.device) -> int:
    """The most tokens in one forward pass. This bounds a prefill's memory, and is enough for efficient GEMMs."""
    return _CHUNK_TOKENS.get(device.type, _ACCELERATOR_CHUNK_TOKENS)
