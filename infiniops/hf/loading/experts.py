"""Finds a mixture's experts among a checkpoint's tensors, and loads them a module at a time."""

import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ...checkpoints.experts_reader import CannotStackError, quantize_stored_experts, read_experts, read_float_stacks
from ...checkpoints.stored_experts import ExpertKey, StoredExperts
from ...config import CheckpointSettings, QuantizationConfig
from ...config.checkpoint_settings import prefix_errors
from ..architecture.meta_model import MetaModel


def take_experts(source: str, meta: MetaModel, tensors: dict[str, Tensor]) -> dict[str, StoredExperts]:
    """Remove the experts' tensors. A module with any that only `transformers` can convert is left to it whole."""
    keys, left = defaultdict[str, dict[str, ExpertKey]](dict), set[str]()
    for key in tensors if meta.experts else ():
        if found := meta.expert_key(key):
            keys[found.module][key] = found
        elif (name := meta.model_key(key)[0]).endswith("_proj"):
            left.add(name.rpartition(".")[0])
    stored = {}
    for module in (module for module in meta.experts if module in keys and module not in left):
        as_stored = ExpertKey.parse(next(iter(keys[module])))
        taken = {found: tensors.pop(key) for key, found in keys[module].items()}
        with prefix_errors(source):
            name = as_stored.module if as_stored else module
            stored[module] = StoredExperts.gather(name, module, meta.experts[module], taken)
    return stored


def load_experts(
    module: Any,
    stored: StoredExperts,
    settings: CheckpointSettings,
    config: QuantizationConfig | None,
    device: torch.device,
) -> nn.Module:
    """Return `Experts` on `device`, or else the architecture's own module, filled, on the CPU.

    `module`'s parameters hold no values yet, but have the dtypes that it is to get.
    """
    dtype = module.down_proj.dtype
    try:
        if stored.quantized_layers:
            return read_experts(settings, stored, torch.device("cpu") if device.type == "meta" else device).to(dtype)
    except CannotStackError as reason:
        warnings.warn(
            f"hf.load: experts in {settings.source} are dequantized to {dtype}, which takes more memory, as {reason}",
            stacklevel=1,  # The message is then shown once, and not for each layer.
        )
    if config:
        return quantize_stored_experts(settings.source, stored, config, device).to(dtype)
    for name, tensor in read_float_stacks(settings, stored, dtype).items():
        setattr(module, name, nn.Parameter(tensor.to(getattr(module, name).dtype)))
    filled: nn.Module = module
    return filled
