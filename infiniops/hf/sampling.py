"""Choosing the next token from its logits, without waiting for the device."""

import math

import torch
from torch import Tensor

from ..ops.checks import Checks

_COLDEST = 1e-30
"""A lower temperature acts the same, but has no reciprocal in float32."""


def likeliest(logits: Tensor, out: Tensor) -> Tensor:
    """`argmax`, from [B, vocabulary] to [B]. In two rounds, as a GPU gives each row of a reduction to one block.

    Returns the highest logits. That of a row with a NaN is NaN, and its token is still one of the vocabulary.
    """
    width = math.gcd(logits.shape[1], 256)
    best, places = logits.unflatten(1, (-1, width)).max(dim=2)
    highest, winner = best.max(dim=1, keepdim=True)
    torch.add(places.gather(1, winner), winner, alpha=width, out=out[:, None])
    return torch.squeeze(highest, 1)


class Sampler:
    """A draw from the `top_k` likeliest tokens, cut to a mass of `top_p`."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None, device: torch.device
    ) -> None:
        check = Checks("hf.generate")
        if not 0 <= (temperature := check.number("temperature", temperature)) < math.inf:
            raise ValueError(check.wrong("temperature", "finite, and 0 or more", temperature))
        if top_k is not None and (top_k := check.integer("top_k", top_k)) < 1:
            raise ValueError(check.wrong("top_k", "None or an integer from 1 up", top_k))
        if top_p is not None and not 0 < (top_p := check.number("top_p", top_p)) <= 1:
            raise ValueError(check.wrong("top_p", "None, or above 0 and at most 1", top_p))
        if seed is not None and not -(2**63) <= (seed := check.integer("seed", seed)) < 2**64:
            raise ValueError(check.wrong("seed", "None or an integer of 64 bits", seed))
        self.greedy = temperature == 0 or top_k == 1
        self._temperature, self._top_k, self._top_p = max(temperature, _COLDEST), top_k, top_p or 1
        self._generator = None if seed is None else torch.Generator(device).manual_seed(seed)

    def __call__(self, logits: Tensor) -> Tensor:
        """From [B, vocabulary] to [B]. Logits are put in order only if they must be, and before they are widened."""
        tokens = None
        if self._top_k is not None and self._top_k < logits.shape[1]:
            logits, tokens = logits.topk(self._top_k)
        elif self._top_p < 1:
            logits, tokens = logits.sort(descending=True, stable=True)
        highest = logits.amax(dim=1, keepdim=True) if tokens is None else logits[:, :1]
        weights = (logits - highest.float()).div_(self._temperature).exp_()
        if self._top_p < 1:
            mass = weights.cumsum(dim=1)
            weights[:, 1:].masked_fill_(mass[:, :-1] >= self._top_p * mass[:, -1:], 0)
        # Each token waits an exponential time at the rate of its weight, and the first to finish is a fair draw.
        winner = logits.new_empty(len(logits), dtype=torch.int64)
        likeliest(weights.div_(torch.empty_like(weights).exponential_(generator=self._generator)), out=winner)
        return winner if tokens is None else tokens.gather(1, winner[:, None])[:, 0]
