"""Choosing the next token from its logits."""

import torch
from torch import Tensor

from ..ops.checks import Checks


class Sampler:
    """Greedy at temperature 0. Otherwise a draw from the `top_k` likeliest tokens, cut to a mass of `top_p`."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None, device: torch.device
    ) -> None:
        check = Checks("hf.generate")
        if not (isinstance(temperature, int | float) and temperature >= 0):
            raise ValueError(check.wrong("temperature", "0 or more", temperature))
        if top_k is not None and not (isinstance(top_k, int) and top_k >= 1):
            raise ValueError(check.wrong("top_k", "None or an integer from 1 up", top_k))
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(check.wrong("top_p", "None, or above 0 and at most 1", top_p))
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self._generator = None if seed is None else torch.Generator(device).manual_seed(seed)

    def __call__(self, logits: Tensor) -> Tensor:
        """From [B, vocabulary] to [B, 1]."""
        if self.temperature == 0:
            return logits.argmax(dim=-1, keepdim=True)
        vocabulary = logits.shape[-1]
        best, tokens = logits.double().topk(min(self.top_k or vocabulary, vocabulary))
        chances = ((best - best[:, :1]) / self.temperature).softmax(dim=-1)
        if self.top_p is not None:
            chances = chances.where(chances.cumsum(dim=-1) - chances < self.top_p, 0)
        return tokens.gather(1, torch.multinomial(chances, 1, generator=self._generator))
