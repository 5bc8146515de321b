"""Building the kernels while vLLM starts, so that no request waits for a compilation."""

from collections.abc import Iterable
from typing import Any

import torch

from ..utils.arithmetic import next_power_of_two
from .interfaces import LinearBase, RoutedExperts


def warm_up(layers: Iterable[Any], config: Any) -> None:
    """Run one layer of each kind on each range of batches that vLLM does not run itself when it captures its graphs.

    A range reaches up to a power of two. An eager engine is meant to start soon, so it builds kernels as it needs them.
    """
    if config.model_config.enforce_eager:
        return
    limits, captured = config.scheduler_config, config.compilation_config.max_cudagraph_capture_size or 0
    uncaptured = [batch for batch in range_tops(limits.max_num_batched_tokens) if batch > captured]
    for layer in {_kind(layer): layer for layer in layers}.values():
        if isinstance(layer, LinearBase):
            width, batches = getattr(layer, "input_size_per_partition", layer.input_size), uncaptured
        elif isinstance(layer, RoutedExperts):
            width, batches = layer.hidden_size, uncaptured
        else:  # The head runs outside the graphs, on a token of each sequence.
            width, batches = layer.embedding_dim, range_tops(limits.max_num_seqs)
        for batch in batches:
            x = torch.zeros(batch, width, dtype=layer.params_dtype, device=config.device_config.device)
            if isinstance(layer, RoutedExperts):
                _run_experts(layer, x)
            else:
                layer.quant_method.apply(layer, x, getattr(layer, "bias", None))


def _run_experts(layer: Any, x: torch.Tensor) -> None:
    method, config = layer.quant_method, layer.moe_config
    if method.route:
        method.route(x, x.new_zeros(len(x), config.num_experts, dtype=config.router_logits_dtype))
    ids = torch.arange(len(x) * layer.top_k, dtype=torch.int32, device=x.device).view(len(x), -1) % config.num_experts
    method.kernel.apply(layer, x, torch.zeros_like(ids, dtype=torch.float32), ids)


def range_tops(most: int) -> list[int]:
    return [2**power for power in range(next_power_of_two(most).bit_length())]


def _kind(layer: Any) -> tuple[object, ...]:
    return tuple((name, each.shape, each.dtype) for name, each in layer.named_parameters(recurse=False))
