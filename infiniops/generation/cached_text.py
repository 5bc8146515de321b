"""Prefix caching: which tokens a decoder's caches hold, so that a prompt that continues them need not compute them.

Keys and values depend on the tokens up to their own, and on the model. The decoder's fingerprint covers all of the
model but the values of its weights, and `WeightWatch` covers those.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from .chunks import lengths_of
from .weight_watch import WeightWatch

_LEAST_REUSED_TOKENS = {"cuda": 256}
"""A batch with fewer tokens to reuse computes them again, which takes no longer than waiting for the checksum."""


class CachedText:
    """Its texts are [B, T] on the host, and left-aligned. A call that fails drops it along with the caches."""

    def __init__(self, model: Any, batch_size: int, group: "dist.ProcessGroup | None") -> None:
        self._device, self._group = model.device, group
        self._least = _LEAST_REUSED_TOKENS.get(self._device.type, 1)
        self._prompts = self._text = torch.empty(batch_size, 0, dtype=torch.int64, device="cpu")
        self._reused = lengths_of(self._text)
        self._weights, self._is_watched, self._is_due = WeightWatch(model), False, False

    def begin(self, prompts: Tensor, max_length: int) -> Tensor:
        """Return how many of each prompt's first tokens are cached, [B]. The caller computes the others.

        A call that repeats the last one's prompts computes the same tokens as that one did. It is then rounded in the
        same way, so a seed draws the same text.
        """
        reused = self._reused if torch.equal(prompts, self._prompts) else _common_prefixes(self._text, prompts)
        is_worthwhile = int(reused.sum()) >= self._least
        if not self._weights.restart(compare=is_worthwhile):
            reused = torch.zeros_like(reused)
        if is_worthwhile and self._group is not None:  # The ranks must agree, even if only one has new weights.
            dist.all_reduce(reused := reused.to(self._device), dist.ReduceOp.MIN, self._group)
        self._prompts, self._text, self._reused = prompts, prompts, reused.cpu()
        # A text that stays shorter than this is never reused, and so needs no checksum.
        self._is_due = self._is_watched = len(prompts) * (max_length - 1) >= self._least
        if self._device.type == "cpu":
            self.read_weights()
        return self._reused

    def read_weights(self) -> None:
        """Take the call's checksum if it is still due. A GPU takes it after the first token, which a user waits for."""
        if self._is_due:
            self._weights.watch(self._prompts)
            self._is_due = False

    def extend(self, tokens: Tensor) -> None:
        """Note the tokens that the decoding steps have fed, [B, steps]."""
        columns = lengths_of(self._text)[:, None] + torch.arange(tokens.shape[1], device="cpu")
        self._text = pad(self._text, (0, tokens.shape[1]), value=-1).scatter(1, columns, tokens)
        if self._is_watched and tokens.numel():
            self._weights.watch(tokens)


def _common_prefixes(text: Tensor, prompts: Tensor) -> Tensor:
    """A prompt's last token never counts, because its logits are needed."""
    width = min(text.shape[1], prompts.shape[1])
    return (text[:, :width] == prompts[:, :width]).cumprod(dim=1).sum(dim=1).minimum(lengths_of(prompts) - 1)
