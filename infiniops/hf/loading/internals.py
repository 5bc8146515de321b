"""What loading needs and the quantizer interface lacks. All of its uses of `transformers`' private names are here."""

import os
import re
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import modeling_utils

from ...config import QuantizationConfig
from ...quantization.config_hook import is_marker
from ..architecture.model_classes import configs_of


class LoadingReport(Protocol):
    missing_keys: set[str]
    unexpected_keys: set[str]
    mismatched_keys: set[tuple[str, torch.Size, torch.Size]]


def let_config_override_checkpoints() -> None:
    """Let an `InfiniOpsConfig` choose the quantizer, whichever the checkpoint names.

    `transformers` refuses a config of another class than the checkpoint's, and its names, such as `awq`, cannot be
    registered again. What belongs inside one is refused here, as `transformers` would only miss an attribute.
    Calls with any other config are unaffected.
    """
    choose = modeling_utils.get_hf_quantizer

    @wraps(choose)
    def get_hf_quantizer(config: Any, quantization_config: Any, *args: Any, **options: Any) -> Any:
        if isinstance(quantization_config, str | os.PathLike | QuantizationConfig):
            given = "config" if isinstance(quantization_config, QuantizationConfig) else repr(str(quantization_config))
            raise TypeError(
                f"from_pretrained takes no {type(quantization_config).__name__} as quantization_config; for InfiniOps' "
                f"layers, pass quantization_config=infiniops.hf.InfiniOpsConfig({given})"
            )
        if is_marker(quantization_config):
            for each in configs_of(config):  # The config is `from_pretrained`'s own copy.
                vars(each).pop("quantization_config", None)
        return choose(config, quantization_config, *args, **options)

    modeling_utils.get_hf_quantizer = get_hf_quantizer


def on_loading_report(model: Any, receive: Callable[[LoadingReport], None]) -> None:
    """Pass the report to `receive` once, before it is logged. The interface never shows it to a quantizer."""

    def adjust(report: LoadingReport) -> None:
        del model._adjust_missing_and_unexpected_keys
        model._adjust_missing_and_unexpected_keys(report)
        receive(report)

    model._adjust_missing_and_unexpected_keys = adjust


def dtypes_when_loaded(model: Any, parameters: Iterable[str]) -> dict[str, torch.dtype]:
    """Return the dtype that `transformers` would give each parameter. An architecture may keep some in float32."""
    plan = {pattern.replace("*", ".*"): dtype for pattern, dtype in model._get_dtype_plan(model.config.dtype).items()}
    return {
        name: next(
            (dtype for pattern, dtype in plan.items() if re.search(pattern, name)),
            model.get_parameter(name).dtype,
        )
        for name in parameters
    }


def withhold_weights(model: Any, dtypes: dict[str, torch.dtype]) -> RemovableHandle:
    """Keep `transformers` from loading or initializing these parameters, until the hook is removed.

    It loads what the state dict lists, so a hook takes them out of that. They remain parameters, of the right shape and
    with no memory, because an architecture's initializer and `device_map="auto"` both look at them.
    """
    for name, dtype in dtypes.items():
        module, _, part = name.rpartition(".")
        empty: Any = nn.Parameter(torch.zeros((), dtype=dtype, device="cpu").expand(model.get_parameter(name).shape))
        empty._is_hf_initialized = True
        setattr(model.get_submodule(module), part, empty)

    def leave_out(module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
        for name in dtypes:
            del state[prefix + name]

    handle: RemovableHandle = model.register_state_dict_post_hook(leave_out)
    return handle


def inputs_that_stay(model: Any) -> Any:
    """Return the arguments, such as the KV cache, that `accelerate` must not move between devices."""
    return model._skip_keys_device_placement
