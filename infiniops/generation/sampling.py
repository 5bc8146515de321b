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
"""These read neither the text nor which token has a score."""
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
    """Applies logits processors and, to draw a token, random noise. The token is then the one with the highest score.

    Where the processors end in top-k and its kin, those see only candidates, which saves sorting the vocabulary.
    """

    def __init__(self, processors: list[Any], draws: bool, generator: torch.Generator | None) -> None:
        self.reads_text = any(type(each) not in _BY_SCORE_ALONE for each in processors)
        split = next((index for index in range(len(processors)) if _top_k(processors[index:])), len(processors))
        if not all(type(each).__module__.startswith("transformers.") for each in processors):
            split = len(processors)  # A caller's processor may give any number of tokens the same score.
        self._on_all = LogitsProcessorList(processors[:split])
        self._on_candidates = LogitsProcessorList(processors[split:])
        self._top_k, self._draws, self._generator = _top_k(self._on_candidates), draws, generator

    def __call__(self, input_ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """From [B, T] and [B, vocabulary] to scores, and their tokens unless they are the whole vocabulary."""
        scores, candidates = logits, None
        if self._on_all:
            scores = self._on_all(input_ids, logits.to(torch.float32, copy=True))
        shape = scores.shape
        if self._top_k:
            scores, candidates = scores.topk(min(self._top_k + _ROOM_FOR_TIES, shape[1]), sorted=False)
        scores = self._on_candidates(input_ids, scores.float())
        if self._draws:
            # The exponential race of `torch.multinomial`, on the same random numbers, without its checks on the host.
            times = scores.new_empty(shape).exponential_(generator=self._generator)
            scores = scores.softmax(dim=1) / (times if candidates is None else times.gather(1, candidates))
        return scores, candidates


def _top_k(processors: list[Any]) -> int:
    """The k of processors that would give the same result on any candidates that include the top k, or else 0."""
    if any(
        type(each) not in _BY_SCORE_ALONE or getattr(each, "filter_value", -math.inf) > -math.inf for each in processors
    ):
        return 0
    cutoffs = [each for each in processors if type(each) is not TemperatureLogitsWarper]
    return cutoffs[0].top_k if cutoffs and type(cutoffs[0]) is TopKLogitsWarper else 0


def nan_logits(dtype: torch.dtype) -> RuntimeError:
    return RuntimeError(f"hf.generate: the logits are NaN: a weight is damaged, or {dtype} overflows")
