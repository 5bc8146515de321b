"""Prefix caching: which tokens a decoder's caches hold, so that a prompt that continues them need not compute them.

Keys and values depend on the tokens up to their own, and on the model. The decoder's fingerprint covers all of the
model but the values of its weights, and a checksum covers those.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ..models.checksum import checksum
from ..runtime.capture import capture
from .chunks import lengths_of

_LEAST_REUSED_TOKENS = {"cuda": 256}
"""A batch with fewer tokens to reuse computes them again, which takes no longer than waiting for the checksum."""


class CachedText:
    """Its texts are [B, T] on the host, and left-aligned. A call that fails drops it along with the caches."""

    def __init__(self, model: Any, batch_size: int, group: "dist.ProcessGroup | None") -> None:
        self._device, self._group = model.device, group
        self._least = _LEAST_REUSED_TOKENS.get(self._device.type, 1)
        self._prompts = self._text = torch.empty(batch_size, 0, dtype=torch.int64, device="cpu")
        self._reused = lengths_of(self._text)
        self._read: Callable[[], Tensor] = partial(_checksum_of, weakref.ref(model))
        self._checksum: Tensor | None = None
        self._is_due, self._is_recorded = False, False

    def begin(self, prompts: Tensor, max_length: int) -> Tensor:
        """Return how many of each prompt's first tokens are cached, [B]. The caller computes the others.

        A call that repeats the last one's prompts computes the same tokens as that one did. It is then rounded in the
        same way, so a seed draws the same text.
        """
        reused = self._reused if torch.equal(prompts, self._prompts) else _common_prefixes(self._text, prompts)
        before, self._checksum = self._checksum, None
        self._is_due = len(prompts) * (max_length - 1) >= self._least  # A shorter text can never be reused.
        is_worthwhile = int(reused.sum()) >= self._least
        if is_worthwhile or self._device.type == "cpu":
            self.read_weights()
        if not (is_worthwhile and _are_equal(before, self._checksum)):
            reused = torch.zeros_like(reused)
        if is_worthwhile and self._group is not None:  # The ranks must agree, even if only one has new weights.
            dist.all_reduce(reused := reused.to(self._device), dist.ReduceOp.MIN, self._group)
        self._prompts, self._text, self._reused = prompts, prompts, reused.cpu()
        return self._reused

    def read_weights(self) -> None:
        """Take the call's checksum if it is still due. A GPU takes it after the first token, which a user waits for."""
        if not self._is_due:
            return
        if self._device.type == "cuda" and not self._is_recorded:  # It has a launch for each tensor.
            self._read, self._is_recorded = capture(self._read), True
        self._checksum, self._is_due = self._read().clone(), False

    def extend(self, tokens: Tensor) -> None:
        """Note the tokens that the decoding steps have fed, [B, steps]."""
        columns = lengths_of(self._text)[:, None] + torch.arange(tokens.shape[1], device="cpu")
        self._text = pad(self._text, (0, tokens.shape[1]), value=-1).scatter(1, columns, tokens)


def _common_prefixes(text: Tensor, prompts: Tensor) -> Tensor:
    """A prompt's last token never counts, because its logits are needed."""
    width = min(text.shape[1], prompts.shape[1])
    return (text[:, :width] == prompts[:, :width]).cumprod(dim=1).sum(dim=1).minimum(lengths_of(prompts) - 1)


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    return first is not None and second is not None and torch.equal(first, second)


def _checksum_of(reference: Callable[[], Any]) -> Tensor:
    """The LM head is left out, as no key depends on it. So is a tower that the user has moved to another device."""
    model = reference()
    head, device = model.get_output_embeddings(), model.device
    tables = (
        table for each in model.modules() if each is not head for table in (each._parameters, each._buffers, vars(each))
    )
    values = (value for table in tables for value in table.values())
    return checksum(value for value in values if isinstance(value, Tensor) and value.device == device)
