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


class Hessian:
    """The sum of `x xᵀ` over a layer's inputs, in float32."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._lower = torch.zeros(size, size, dtype=torch.float32, device=device)
        self.tokens = 0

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
            self.hessians[layer].add(input)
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
