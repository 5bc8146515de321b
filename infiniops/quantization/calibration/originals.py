"""The float weights behind quantized layers, and running a quantized model with them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ...config import QuantizationConfig
from ...nn.quantized_module import QuantizedModule
from ...ops.moe import apply_gating
from ..experts import WEIGHTS, quantizable_form


@dataclass(frozen=True)
class FloatLinear:
    config: QuantizationConfig
    weight: Tensor

    def to(self, device: torch.device) -> Self:
        return replace(self, weight=self.weight.to(device))

    def forward(self, layer: Any, input: Tensor) -> Tensor:
        """Compute what `layer` did before it was quantized."""
        return linear(input, _like(self.weight, input), None if layer.bias is None else _like(layer.bias, input))


@dataclass(frozen=True)
class FloatExperts:
    """Each expert's matrices, as [N, K]."""

    config: QuantizationConfig
    gates: Sequence[Tensor] | Tensor
    ups: Sequence[Tensor] | Tensor
    downs: Sequence[Tensor] | Tensor

    def to(self, device: torch.device) -> Self:
        moved = ([each.to(device) for each in role] for role in (self.gates, self.ups, self.downs))
        return type(self)(self.config, *moved)

    def forward(self, layer: Any, hidden: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """Compute what `layer` did before it was quantized."""
        total = torch.zeros_like(hidden, dtype=torch.float32)
        for expert, (tokens, weights) in enumerate(by_expert(expert_ids, expert_weights, layer.num_experts)):
            if len(tokens):
                bias = None if layer.down.bias is None else _like(layer.down.bias[expert], hidden)
                output = linear(self.gated(layer, expert, hidden[tokens]), _like(self.downs[expert], hidden), bias)
                total.index_add_(0, tokens, output * weights[:, None])
        return total.to(hidden.dtype)

    def gated(self, layer: Any, expert: int, hidden: Tensor) -> Tensor:
        """Return the input of one expert's down projection."""
        biases = (None, None) if layer.gate_up.bias is None else _like(layer.gate_up.bias[expert], hidden).chunk(2)
        gate = linear(hidden, _like(self.gates[expert], hidden), biases[0])
        return apply_gating(gate, linear(hidden, _like(self.ups[expert], hidden), biases[1]), layer.gating)


Original = FloatLinear | FloatExperts
Originals = dict[nn.Module, Original]
"""The float weights of each quantized layer. They stay where they were, which may be a memory-mapped file."""


def original_of(module: nn.Module, config: QuantizationConfig) -> Original:
    """Take the weights of a float module that `plan_layers` has checked, with no copy."""
    if isinstance(module, nn.Linear):
        return FloatLinear(config, module.weight.detach())
    form = quantizable_form(module)
    assert form
    gate_up, down = (form.matrices(module.get_parameter(name).detach()) for name in WEIGHTS)
    return FloatExperts(config, *form.gate_and_up(gate_up), down)


def by_expert(expert_ids: Tensor, expert_weights: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
    """Return each expert's tokens and their float32 routing weights. An id out of range selects no expert."""
    ids, pairs = expert_ids.flatten().sort(stable=True)
    bounds = torch.searchsorted(ids, torch.arange(count + 1, dtype=ids.dtype, device=ids.device)).tolist()
    tokens, weights = pairs // expert_ids.shape[1], expert_weights.flatten()[pairs].float()
    return list(zip(tokens.tensor_split(bounds), weights.tensor_split(bounds), strict=True))[1:-1]


def layer_device(layer: nn.Module) -> torch.device:
    return next(layer.buffers()).device


@contextmanager
def replacing_forwards(forwards: Mapping[nn.Module, Callable[..., Tensor]]) -> Iterator[None]:
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in forwards:
            del vars(layer)["forward"]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch off dropout, gradients and autocast. A CPU computes in float32, as most are far slower in 16 bits."""
    modes = {module: module.training for module in model.modules()}
    tensors = chain(
        model.parameters(), *(each.buffers(False) for each in modes if not isinstance(each, QuantizedModule))
    )
    narrow = {each: each.data for each in tensors if each.is_cpu and each.dtype in (torch.float16, torch.bfloat16)}
    try:
        model.eval()
        for tensor in narrow:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.data.float()
        with (
            torch.inference_mode(False),  # That mode keeps no count of the writes to a tensor, which a recording needs.
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            yield
    finally:
        for tensor, data in narrow.items():
            tensor.data = data
        for module, mode in modes.items():
            module.training = mode


def _like(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor.to(other.device, other.dtype)
