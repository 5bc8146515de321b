"""Collects what GPTQ needs to know of each layer's inputs."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .blocks import writes_to
from .originals import FloatExperts, Originals, by_expert
from .tokens import BATCH_TOKENS

_STRIPS = 4
_FIRST_TOKEN_SHARE, _FIRST_TOKEN_DAMPING = 1 / 8, 1e-3
_MOST_GAIN, _MASSIVE = 4, 10


class Hessian:
    """The sum of `x xᵀ` over a layer's inputs, in float32."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._lower = torch.zeros(size, size, dtype=torch.float32, device=device)
        self.tokens = 0
        self.undamped = torch.zeros(size, dtype=torch.float32, device=device)
        """The part of the diagonal that needs no damping, as other text gives much the same inputs."""

    def add_weighted(self, inputs: Tensor) -> None:
        """Add a linear layer's inputs, with each token weighted by how much its error matters.

        Later tokens attend to a sequence's first as a sink. Its activations are massive and the last blocks cancel
        them, which magnifies any error. They hardly vary with the text, so fitting them closely costs little.
        """
        if inputs.ndim == 3 and (length := inputs.shape[1]) > 1:
            first, inputs = inputs[:, 0].float() * max(1, length * _FIRST_TOKEN_SHARE) ** 0.5, inputs[:, 1:]
            self.add(first)
            self.undamped += (1 - _FIRST_TOKEN_DAMPING) * first.square().sum(dim=0)
        for rows in inputs.reshape(-1, len(self._lower)).split(BATCH_TOKENS):
            self.add(_with_even_norms(rows.float()))

    def add(self, inputs: Tensor) -> None:
        """Only the strips that cover the lower triangle are multiplied, which saves over a third of the work."""
        size = len(self._lower)
        step = max(128, size // _STRIPS)
        for rows in inputs.reshape(-1, size).split(BATCH_TOKENS):
            rows = rows.float()
            for start in range(0, size, step):
                end = start + step
                self._lower[start:end, :end].addmm_(rows[:, start:end].T, rows[:, :end])
            self.tokens += len(rows)

    def take(self) -> Tensor:
        """Return the symmetric matrix, which the Hessian then holds no longer."""
        lower = vars(self).pop("_lower").tril_()
        matrix: Tensor = lower + lower.T
        matrix.diagonal().copy_(lower.diagonal())
        return matrix


def _with_even_norms(rows: Tensor) -> Tensor:
    """Scale rows to their median norm, so that a few large ones do not decide the correlations.

    A massive row keeps its size, as some models have a second attention sink at the first delimiter.
    """
    norms = rows.norm(dim=1, keepdim=True)
    median = norms.median()
    return rows * torch.where(norms < _MASSIVE * median, (median / norms).clamp(max=_MOST_GAIN), 1)


class Observer:
    """Runs layers with their float weights, and notes their inputs."""

    def __init__(self, originals: Originals) -> None:
        self.originals = originals
        self.hessians: dict[nn.Module, Hessian] = {}
        """Linear layers that take the same tensor, as Q, K and V do, share one."""
        self.routed: dict[nn.Module, list[tuple[Tensor, ...]]] = defaultdict(list)
        """The arguments of experts, on the host. The Hessians of all experts at once can take tens of gigabytes."""
        self._last: tuple[Tensor | None, int, Hessian | None] = None, 0, None

    def forward(self, layer: Any, input: Tensor, *routing: Tensor) -> Tensor:
        if routing:
            self.routed[layer].append(tuple(each.to("cpu", copy=True) for each in (input, *routing)))
        else:
            self._add(layer, input)
        return self.originals[layer].forward(layer, input, *routing)

    def _add(self, layer: Any, input: Tensor) -> None:
        last, version, hessian = self._last
        shared = hessian if input is last and writes_to(input) == version else None
        if layer not in self.hessians:
            self.hessians[layer] = shared or Hessian(layer.in_features, input.device)
        if self.hessians[layer] is not shared:
            self.hessians[layer].add_weighted(input)
        self._last = input, writes_to(input), self.hessians[layer]


class RoutedInputs:
    """The tokens that reached a layer of experts. Each counts by its routing weight, as its error does."""

    def __init__(self, layer: Any, original: FloatExperts, calls: list[tuple[Tensor, ...]]) -> None:
        self._layer, self._original, self._device = layer, original, original.downs[0].device
        self._hidden, ids, weights = (torch.cat(parts).to(self._device) for parts in zip(*calls, strict=True))
        self._routes = by_expert(ids, weights, layer.num_experts)

    def of_gate_up(self, expert: int) -> Hessian:
        hessian = Hessian(self._layer.hidden_size, self._device)
        for hidden, weights in self._batches(expert):
            hessian.add(hidden * weights)
        return hessian

    def of_down(self, expert: int) -> Hessian:
        hessian = Hessian(self._layer.intermediate_size, self._device)
        for hidden, weights in self._batches(expert):
            hessian.add(self._original.gated(self._layer, expert, hidden) * weights)
        return hessian

    def _batches(self, expert: int) -> Iterator[tuple[Tensor, Tensor]]:
        for tokens, weights in zip(*(each.split(BATCH_TOKENS) for each in self._routes[expert]), strict=True):
            yield self._hidden[tokens], weights[:, None]
