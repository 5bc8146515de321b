"""Choosing the next token from its logits as `transformers` does, without waiting for the device."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

_BY_SCORE_ALONE = (TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper)
"""These never ask which token has a score, so they give the same result on any subset that holds the top k."""
_ROOM_FOR_TIES = 32
"""Top-k keeps every token that ties with the k-th, as 16-bit logits often do."""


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
    """Applies logits processors, and then takes the likeliest token or draws one.

    Where they end in top-k and its kin, those see only the candidates, which saves top-p a sort of the vocabulary.
    """

    def __init__(self, processors: list[Any], draws: bool, generator: torch.Generator | None) -> None:
        split = next((index for index in range(len(processors)) if _narrows(processors[index:])), len(processors))
        self._on_all, self._on_candidates = (
            LogitsProcessorList(each) for each in (processors[:split], processors[split:])
        )
        self._draws, self._generator = draws, generator

    def __call__(self, input_ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """From [B, T] and [B, vocabulary] to the tokens, [B], and whether each one's scores had a NaN."""
        scores, candidates = self._on_all(input_ids, logits.to(torch.float32, copy=True)), None
        shape = scores.shape
        if self._on_candidates:
            scores, candidates = scores.topk(min(self._on_candidates[0].top_k + _ROOM_FOR_TIES, shape[1]), sorted=False)
            scores = self._on_candidates(input_ids, scores)
        if self._draws:
            # The exponential race of `torch.multinomial`, on the same random numbers, without its checks on the host.
            times = scores.new_empty(shape).exponential_(generator=self._generator)
            scores = scores.softmax(dim=1) / (times if candidates is None else times.gather(1, candidates))
        if candidates is None:
            highest = likeliest(scores, out=(tokens := input_ids.new_empty(len(scores))))
        else:
            highest, winner = scores.max(dim=1)
            tokens = candidates.gather(1, winner[:, None])[:, 0]
        return tokens, highest.isnan()


def _narrows(processors: list[Any]) -> bool:
    return type(processors[0]) is TopKLogitsWarper and all(
        type(each) in _BY_SCORE_ALONE and getattr(each, "filter_value", -math.inf) == -math.inf for each in processors
    )


def nan_logits(dtype: torch.dtype) -> RuntimeError:
    return RuntimeError(f"hf.generate: the logits are NaN: a weight is damaged, or {dtype} overflows")
