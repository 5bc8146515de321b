"""Turns the memory-mapped linear layers and experts into their final form on the device, one at a time."""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import nn

from ...checkpoints import StoredLayer, read_layer
from ...checkpoints.experts_reader import float_projections
from ...config import QuantizationConfig
from ...models.sharding import Parallelism, Sharding
from ...nn import QuantizedLinear
from ...nn.join import join_with_siblings
from ...quantization.calibration.originals import FloatExperts, Original, Originals, original_of
from ...quantization.convert import Progress, plan_layers, plan_migration, quantize_layer
from ...quantization.experts import config_for_experts
from ...quantization.weight_access import layers_read_directly
from ...quantization.weights import quantize_weight
from ..architecture.config_match import config_describes
from ..architecture.linear_layers import layer_configs, left_in_floating_point, linear_shapes, turn_into_linear
from ..files import ModelFiles
from .checkpoint import Checkpoint
from .experts import load_experts
from .internals import dtypes_when_loaded, withhold_weights
from .placement import Placement

_CPU = torch.device("cpu")


class Layers:
    """The model's linear layers and experts. They are withheld from `transformers`, which would cast or copy them."""

    def __init__(
        self, model: Any, files: ModelFiles, checkpoint: Checkpoint, config: QuantizationConfig | None
    ) -> None:
        self._model, self._files, self._config = model, files, config
        self._stored, self._mapped = dict(checkpoint.stored), checkpoint.mapped
        self._experts, self._is_quantized = checkpoint.experts, checkpoint.is_quantized
        self._stacks = [f"{name}.{part}" for name, each in self._experts.items() for part in each.form.parameter_names]
        weights = [f"{name}.weight" for name in (*self._mapped, *self._stored)]
        self._dtypes = dtypes_when_loaded(model, weights + self._stacks)
        self._withheld = withhold_weights(model, self._dtypes)
        self._to_quantize = layer_configs(model, config) if config and not self._is_quantized else {}

    def bytes_per_weight(self, name: str) -> float | None:
        """Estimate the size of a layer that will be quantized. Return None for any other module."""
        if stored := self._first_quantized(name):
            return sum(tensor.nbytes for tensor in stored.tensors.values()) / (stored.shape[0] * stored.shape[1])
        return _bytes_per_weight(config) if (config := self._to_quantize.get(name)) else None

    def load(
        self,
        placement: Placement,
        parallelism: Parallelism | None,
        progress: Progress | None,
        originals: Originals | None,
        caller: str,
    ) -> bool:
        """Return whether any layer is quantized. `originals` receives the float weights of those that are rounded."""
        model, config, stored_config = self._model, self._config, self._files.quantization_config
        self._withheld.remove()
        for name, weight in self._mapped.items():
            model.get_submodule(name).weight = nn.Parameter(weight)
        for name in self._stacks:  # On the meta device, planning does not search them for NaN.
            module, _, part = name.rpartition(".")
            setattr(model.get_submodule(module), part, nn.Parameter(model.get_parameter(name).to("meta")))
        if config and self._is_quantized:
            self._check_config_matches(config, placement)
        plan = {} if config is None or self._is_quantized else _plan(model, config, caller)
        if config and plan and parallelism is None:
            plan_migration(model, config, plan).install(model)
        for name in self._stored.keys() & layers_read_directly(model) if self._stored else ():
            weight = read_layer(self._files.settings, self._stored.pop(name), _CPU).dequantize()
            model.get_submodule(name).weight = nn.Parameter(weight)
        quantized = plan | {name: stored_config and stored_config.for_layer(name) for name in self._stored}
        for name in filter(self._first_quantized, self._experts):
            quantized[name] = stored_config and config_for_experts(stored_config, name)
        sharding = None if parallelism is None else Sharding(model, parallelism, linear_shapes(model), quantized)
        loaded, done = set[str](), 0
        for name in dict.fromkeys([*self._experts, *_largest_first(linear_shapes(model)), *plan]):
            layer = self._move(name, plan.get(name), placement.device_of(name), sharding).eval()
            if originals is not None and name in plan:
                originals[layer] = self._original(name, plan[name])
            model.set_submodule(name, layer)
            loaded.add(name)
            join_with_siblings(model, name, loaded)
            if progress and name in quantized:
                progress(done := done + 1, len(quantized))
        if sharding:
            sharding.finish(model)
        return bool(quantized)

    def _move(
        self, name: str, config: QuantizationConfig | None, device: torch.device, sharding: Sharding | None
    ) -> nn.Module:
        """A layer is sharded after it is quantized, so that its codes and scales are those of the unsharded model."""
        linear = self._model.get_submodule(name)
        layer: nn.Module = linear
        if name in self._stored:
            layer = read_layer(self._files.settings, self._stored[name], device)
            layer.bias = linear.bias
        elif name in self._experts:
            layer = load_experts(linear, self._experts[name], self._files.settings, config, device)
        elif config:
            layer = quantize_layer(linear, config, device)
        elif f"{name}.weight" not in self._dtypes:  # It is tied to the embeddings, and moves with them.
            return layer
        layer = sharding.cut(name, layer) if sharding else layer
        return layer.to(device, None if isinstance(layer, QuantizedLinear) else self._dtypes.get(f"{name}.weight"))

    def _original(self, name: str, config: QuantizationConfig) -> Original:
        if name in self._experts:
            return FloatExperts(config, *float_projections(self._files.source, self._experts[name]))
        return original_of(self._model.get_submodule(name), config)

    def _first_quantized(self, name: str) -> StoredLayer | None:
        """Return a quantized layer as it is stored, or the first matrix of experts that stay quantized."""
        if (experts := self._experts.get(name)) and experts.form.gating:
            return next(iter(experts.quantized_layers), None)
        return self._stored.get(name)

    def _check_config_matches(self, config: QuantizationConfig, placement: Placement) -> None:
        """Refuse a config that differs from a quantized checkpoint's layers in more than `kv_cache`.

        Quantizing twice would add the two errors, and ignoring the config would mislead.
        """
        files, own, weights = self._files, self._files.quantization_config, replace(config, kv_cache=None)
        assert own
        only_cache = config.kv_cache and not config.names_scheme and weights == QuantizationConfig()
        only_scheme = weights in (QuantizationConfig(own.scheme), QuantizationConfig.load(own.scheme))
        if only_cache or only_scheme or weights == replace(own, kv_cache=None):
            return
        for name, wanted in layer_configs(self._model, config, self._stored).items():
            stored = self._first_quantized(name)
            layer = read_layer(files.settings, stored, placement.device_of(name)) if stored else None
            if not config_describes(wanted, layer):
                raise ValueError(
                    f"{files.source} is already quantized, as {own.scheme}, and cannot be quantized again by "
                    f"{config}, which differs on {name}; give no config, or one that sets only kv_cache"
                )


@cache
def _bytes_per_weight(config: QuantizationConfig) -> float:
    sample = torch.ones(128, 1024, device=_CPU)
    return quantize_weight(sample, config).nbytes / sample.numel()


def _largest_first(shapes: dict[str, tuple[int, int]]) -> list[str]:
    """Order the layers so that the largest load while the device has the most room for temporaries.

    Siblings stay together, so that the memory freed by joining them is reused.
    """
    largest: dict[str, int] = defaultdict(int)
    for name, (n, k) in shapes.items():
        parent = name.rpartition(".")[0]
        largest[parent] = max(largest[parent], n * k)
    return sorted(shapes, key=lambda name: -largest[name.rpartition(".")[0]])


def _plan(model: Any, config: QuantizationConfig, caller: str) -> dict[str, QuantizationConfig]:
    skipped = left_in_floating_point(model)
    for name in linear_shapes(model):
        if name not in skipped and config.for_layer(name):
            turn_into_linear(model, name)
    return {name: each for names, each in plan_layers(model, config, skipped, caller) for name in names}
