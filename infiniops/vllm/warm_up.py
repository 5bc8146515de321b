"""Building the kernels for long prompts while vLLM starts, so that no request waits for a compilation."""

from collections.abc import Iterable
from typing import Any

import torch

from ..utils.arithmetic import next_power_of_two


def warm_up(layers: Iterable[Any], config: Any) -> None:
    """Run one layer of each kind on each range of batches that vLLM does not run itself when it captures its graphs.

    A range reaches up to a power of two. An eager engine is meant to start soon, so it builds kernels as it needs them.
    """
    if config.model_config.enforce_eager:
        return
    captured, most = (
        config.compilation_config.max_cudagraph_capture_size,
        config.scheduler_config.max_num_batched_tokens,
    )
    batches = [2**power for power in range(next_power_of_two(most).bit_length()) if 2**power > (captured or 0)]
    for layer in {_kind(layer): layer for layer in layers}.values():
        width = getattr(layer, "input_size_per_partition", layer.input_size)
        for batch in batches:
            x = torch.zeros(batch, width, dtype=layer.params_dtype, device=config.device_config.device)
            layer.quant_method.apply(layer, x, None)


def _kind(layer: Any) -> tuple[object, ...]:
    return tuple((name, each.shape, each.dtype) for name, each in layer.named_parameters(recurse=False))
