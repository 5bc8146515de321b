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
"""These processors read only the scores' values, and neither the text nor the token ids."""
_ROOM_FOR_TIES = 32
"""Top-k keeps every token that ties with the k-th, as 16-bit logits often do."""


def argmax(logits: Tensor, out: Tensor) -> Tensor:
    """Write the argmax of each row of [B, vocabulary] to `out`, and return the highest logits.

    It is a two-stage reduction, because PyTorch gives each row of a reduction to a single thread block. For a row with
    a NaN, the highest logit is NaN and the token is still in the vocabulary.
    """
    width = math.gcd(logits.shape[1], 256)
    best, indices = logits.unflatten(1, (-1, width)).max(dim=2)
    highest, winner = best.max(dim=1, keepdim=True)
    torch.add(indices.gather(1, winner), winner, alpha=width, out=out[:, None])
    return torch.squeeze(highest, 1)


class Sampler:
    """Applies logits processors and, to draw a token, random noise. The token is then the one with the highest score.

    If the last processors are top-k and filters such as top-p, they see only the top-k candidates, which saves sorting
    the vocabulary.
    """

    def __init__(self, processors: list[Any], do_sample: bool, generator: torch.Generator | None) -> None:
        self.reads_text = any(type(each) not in _BY_SCORE_ALONE for each in processors)
        split = next((index for index in range(len(processors)) if _top_k(processors[index:])), len(processors))
        if not all(type(each).__module__.startswith("transformers.") for each in processors):
            split = len(processors)  # A caller's processor may give any number of tokens the same score.
        self._on_all = LogitsProcessorList(processors[:split])
        self._on_candidates = LogitsProcessorList(processors[split:])
        self._top_k, self._do_sample, self._generator = _top_k(self._on_candidates), do_sample, generator

    def __call__(self, input_ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return scores and the token ids that they belong to. The ids are None for the whole vocabulary."""
        scores, candidates = logits, None
        if self._on_all:
            scores = self._on_all(input_ids, logits.to(torch.float32, copy=True))
        shape = scores.shape
        if self._top_k:
            scores, candidates = scores.topk(min(self._top_k + _ROOM_FOR_TIES, shape[1]), sorted=False)
        scores = self._on_candidates(input_ids, scores.float())
        if self._do_sample:
            # This is the exponential race of `torch.multinomial` on the same random numbers, without its host sync.
            times = scores.new_empty(shape).exponential_(generator=self._generator)
            scores = scores.softmax(dim=1) / (times if candidates is None else times.gather(1, candidates))
        return scores, candidates


def _top_k(processors: list[Any]) -> int:
    """Return k if the processors give the same result on any candidates that include the top k, and otherwise 0."""
    if any(
        type(each) not in _BY_SCORE_ALONE or getattr(each, "filter_value", -math.inf) > -math.inf for each in processors
    ):
        return 0
    cutoffs = [each for each in processors if type(each) is not TemperatureLogitsWarper]
    return cutoffs[0].top_k if cutoffs and type(cutoffs[0]) is TopKLogitsWarper else 0


def nan_logits(dtype: torch.dtype) -> RuntimeError:
    return RuntimeError(f"hf.generate: the logits are NaN: a weight is damaged, or {dtype} overflows")
