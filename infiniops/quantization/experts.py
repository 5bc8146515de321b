"""Recognizing `transformers`' experts modules, and quantizing those whose function `nn.Experts` computes."""

import inspect
import re
from copy import copy
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ..config import QuantizationConfig
from ..device import DeviceLike
from ..nn.experts import Experts
from ..ops.moe import GATINGS, apply_gating

WEIGHTS = ("gate_up_proj", "down_proj")
BIASES = ("gate_up_proj_bias", "down_proj_bias")

_ROUTER = re.compile(r"(^|_)(gate|router)$")


@dataclass(frozen=True)
class ExpertsForm:
    """How a float module stacks its experts, and what they compute."""

    num_experts: int
    hidden_size: int
    intermediate_size: int
    transposed: bool
    """Whether its weights are [E, K, N]."""
    interleaved: bool
    """Whether the gate's and up's outputs alternate."""
    gated: bool = True
    """If not, `up_proj` takes the place of `gate_up_proj`."""
    has_bias: bool = False
    gating: str | None = None
    """The `gating` by which `moe` computes the module's function, if there is one."""

    @property
    def weight_names(self) -> tuple[str, str]:
        return WEIGHTS if self.gated else ("up_proj", "down_proj")

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return self.weight_names + BIASES * self.has_bias

    def matrices(self, stack: Tensor) -> Tensor:
        """View one of the module's weights as [E, N, K]."""
        return stack.mT if self.transposed else stack

    def gate_and_up(self, stack: Tensor) -> tuple[Tensor, Tensor]:
        """Split [E, 2I, ...] into two views."""
        size = stack.shape[1] // 2
        return (stack[:, 0::2], stack[:, 1::2]) if self.interleaved else (stack[:, :size], stack[:, size:])

    def in_module_order(self, stack: Tensor) -> Tensor:
        """Reorder [E, 2I, ...], which has the gate's rows first."""
        return torch.stack(stack.chunk(2, dim=1), dim=2).flatten(1, 2) if self.interleaved else stack

    def biases(self, module: nn.Module) -> dict[str, Tensor]:
        """The module's biases as `Experts` takes them."""
        if not self.has_bias:
            return {}
        first, second = (module.get_parameter(name).detach() for name in BIASES)
        return {"gate_up_bias": torch.cat(self.gate_and_up(first), dim=1), "down_bias": second}


def holds_float_experts(module: nn.Module) -> bool:
    """Whether a module has experts' weights as bare parameters, as opposed to linear layers."""
    if isinstance(module, Experts) or not type(module).__name__.endswith("Experts"):
        return _is_stack(module, "down_proj")
    leaves = [each for each in module.modules() if each._parameters]
    return bool(leaves) and not any(hasattr(each, "in_features") for each in leaves)


def form_of(module: nn.Module) -> ExpertsForm | None:
    """Describe a module that has the usual stacks. It may be on the meta device."""
    gated = _is_stack(module, "gate_up_proj")
    if not _is_stack(module, "down_proj") or not (gated or getattr(module, "has_gate", None) is False):
        return None
    first, down = (module.get_parameter(name) for name in (WEIGHTS[0] if gated else "up_proj", WEIGHTS[1]))
    for transposed in (False, True) if gated else (bool(module.is_transposed),):
        experts, hidden, intermediate = (down.mT if transposed else down).shape
        if (first.mT if transposed else first).shape == (experts, (1 + gated) * intermediate, hidden):
            interleaved = not getattr(module, "is_concatenated", True)
            layout = transposed, interleaved, gated, all(module._parameters.get(name) is not None for name in BIASES)
            return _with_gating(module, ExpertsForm(experts, hidden, intermediate, *layout))
    return None


def quantizable_form(module: nn.Module) -> ExpertsForm | None:
    return form if (form := form_of(module)) and form.gating else None


def config_for_experts(config: QuantizationConfig, name: str) -> QuantizationConfig | None:
    return config.for_layer(pattern_name(name))


def pattern_name(name: str) -> str:
    """The name that patterns see, by which `experts` and `experts.*` both match the module."""
    return f"{name}.*"


def spared_routers(modules: dict[str, nn.Module], config: QuantizationConfig) -> set[str]:
    """Return the modules of the routers and shared experts' gates, where rounding could change a token's experts.

    An override may still single one out. Beside experts that the config ignores, they are layers like any other, which
    gives the model that version 0.1.0 made.
    """
    routers = {}
    for name, module in modules.items():
        if (isinstance(module, Experts) or holds_float_experts(module)) and (own := config_for_experts(config, name)):
            parent = name.rpartition(".")[0]
            for child in filter(_ROUTER.search, modules[parent]._modules):
                routers[f"{parent}.{child}.".lstrip(".")] = own
    return {
        name
        for router, own in routers.items()
        for name in modules
        if f"{name}.".startswith(router) and any(config.for_layer(name) is each for each in (config, own))
    }


def quantize_experts(module: nn.Module, config: QuantizationConfig, device: DeviceLike | None) -> Experts:
    """Quantize a module that `plan_layers` has checked."""
    form = quantizable_form(module)
    assert form
    gate_up, down = (form.matrices(module.get_parameter(name).detach()) for name in WEIGHTS)
    experts = Experts.from_projections(
        *form.gate_and_up(gate_up), down, config, gating=form.gating, device=device, **form.biases(module)
    )
    return experts.train(module.training)


def _is_stack(module: nn.Module, name: str) -> bool:
    return getattr(module._parameters.get(name), "ndim", None) == 3


def _with_gating(module: nn.Module, form: ExpertsForm) -> ExpertsForm:
    """Run the module's own code on small random weights, and find the gating that gives the same values.

    Names and flags cannot tell, as a family may clamp, cap or normalize by its config. The inputs span many orders of
    magnitude, so that any limit shows.
    """
    held = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if not hasattr(module, "has_gate") or held != {*form.parameter_names} or not (form.gated and form.num_experts):
        return form
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        generator, count, hidden, width = torch.Generator().manual_seed(0), form.num_experts, 8, 12
        shapes = (count, 2 * width, hidden), (count, hidden, width), (count, 2 * width), (count, hidden)
        drawn = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in (*shapes, (32, hidden))]
        gate_up, down, gate_up_bias, down_bias = drawn[0], drawn[1], *(each * form.has_bias for each in drawn[2:4])
        inputs = drawn[4] * torch.logspace(-2, 6, 32, dtype=torch.float64)[:, None]
        ids, weights = torch.tensor([count - 1, 0]), torch.tensor([0.5, 0.75], dtype=torch.float64)
        probe: Any = copy(module)
        stacks = form.matrices(gate_up), form.matrices(down), gate_up_bias, down_bias
        probe._parameters = dict(zip(form.parameter_names, stacks, strict=False))
        try:  # The decorator's forward would pick a kernel, and the one inside it is the family's definition.
            actual = inspect.unwrap(type(module).forward)(probe, inputs, ids.repeat(32, 1), weights.repeat(32, 1))
        except Exception:
            return form
        projected = gate_up[ids] @ inputs.T + gate_up_bias[ids, :, None]
        for interleaved, gating in product((False, True), GATINGS):
            found = replace(form, interleaved=interleaved, gating=gating)
            outputs = down[ids] @ apply_gating(*found.gate_and_up(projected), gating) + down_bias[ids, :, None]
            expected = torch.einsum("e,eht->th", weights, outputs)
            comparable = isinstance(actual, Tensor) and actual.shape == expected.shape
            if comparable and ((actual - expected).norm(dim=1) <= 1e-5 * expected.norm(dim=1)).all():
                return found
    return form
