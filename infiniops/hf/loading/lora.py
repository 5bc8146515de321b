"""The last step of loading: PEFT applies LoRA adapters to the model.

PEFT wraps only the layer classes that it knows. So while it works, a float stand-in that takes no memory holds the
place of each quantized layer, which then returns inside whatever wrapper its stand-in got.
"""

import re
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ...nn import Experts, QuantizedLinear
from ...quantization.adapters import base_modules, check_wrappers, finish_wrappers
from ...utils.weight_checks import check_float_weight
from ..errors import summarize_error
from ..files.adapter_files import AdapterFiles

_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora")
"""The values of `init_lora_weights` that leave the base weights alone. PEFT repeats the others when it loads."""
_LAYER_OF_EXPERTS = re.compile(r"\.(\d+)\.(?:\w+\.)*experts\.")


def apply_adapters(model: Any, adapters: dict[str, AdapterFiles]) -> Any:
    """Return a `PeftModel` whose first adapter is active, or the model itself if there are no adapters."""
    if not adapters:
        return model
    layers = {name: each.module for name, each in base_modules(model).items()}
    quantized = {name: layer for name, layer in layers.items() if isinstance(layer, QuantizedLinear)}
    experts = [name for name, layer in layers.items() if isinstance(layer, Experts)]
    for files in adapters.values() if quantized or experts else ():
        _check_experts(files, experts)
        _check_settings(files, quantized_head=isinstance(model.get_output_embeddings(), QuantizedLinear))
    device, dtype, config = model.device, model.dtype, getattr(model, "infiniops_config", None)
    for name, layer in quantized.items():
        model.set_submodule(name, _StandIn(layer, device, dtype))
    for name, files in adapters.items():
        model = _load(model, name, files, is_first=name == next(iter(adapters)))
    modules = base_modules(model)
    for name, layer in quantized.items():
        check_wrappers(f"hf.load: {name}", modules[name])
        stand_in: Any = modules[name].module
        if not stand_in.has_weight:
            model.set_submodule(modules[name].path, layer)
        elif layer_config := config and config.for_layer(name):  # PEFT saves a head that it adapts whole.
            check_float_weight(f"hf.load: the adapter's {name}", stand_in.weight)
            model.set_submodule(modules[name].path, QuantizedLinear.from_checked(stand_in, layer_config, device))
    for module in model.modules():
        if isinstance(module, _StandIn):  # It now holds an adapter's float weight, as for `modules_to_save`.
            module.__class__ = nn.Linear  # type: ignore[assignment]
    finish_wrappers(model)
    return model.eval().requires_grad_(False)


class _StandIn(nn.Linear):
    """It shares the layer's bias, which an adapter may replace. Its weight gets memory only if one is loaded."""

    def __init__(self, layer: QuantizedLinear, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight = nn.Parameter(torch.zeros((), device=device, dtype=dtype).expand(self.weight.shape), False)
        self.register_parameter("bias", layer.bias)
        self.has_weight = False

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if f"{prefix}weight" in state_dict:
            self.weight.data, self.has_weight = self.weight.new_zeros(self.weight.shape), True
        super()._load_from_state_dict(state_dict, prefix, *args)


def _check_experts(files: AdapterFiles, quantized: list[str]) -> None:
    """PEFT adds an adapter to the experts' float weights. Older adapters use other names, so compare the layers."""
    adapted = {found[1] for key in files.tensor_names if (found := _LAYER_OF_EXPERTS.search(key))}
    for name in quantized:
        if (found := _LAYER_OF_EXPERTS.search(f"{name}.")) and found[1] in adapted:
            raise NotImplementedError(
                f"the adapter {files.source} changes {name}, which is quantized. With a float checkpoint, add "
                '"experts" to the config\'s ignore list, or merge the adapter into the float model and call quantize_'
            )


def _check_settings(files: AdapterFiles, quantized_head: bool) -> None:
    """Refuse the settings by which PEFT would rewrite, copy or tie float weights that a quantized model lacks."""
    config = files.config
    names = ["layer_replication", "kasa_config"] + ["init_lora_weights"] * (
        config.init_lora_weights not in _PLAIN_INITS
    )
    for name in (name for name in names if getattr(config, name, None)):
        raise NotImplementedError(
            f"the adapter {files.source} has {name}={getattr(config, name)!r}, which needs the float weights: load "
            "the float model with the adapter and no config, then call quantize_ on its merge_and_unload()"
        )
    for name in ("trainable_token_indices", "ensure_weight_tying"):
        if quantized_head and getattr(config, name):
            raise NotImplementedError(
                f"the adapter {files.source} has {name}, which needs the LM head in floating point: add the head to "
                "the config's ignore list"
            )


def _load(model: Any, name: str, files: AdapterFiles, is_first: bool) -> Any:
    from peft import PeftModel, get_peft_model_state_dict

    folder, options = str(files.folder), dict[str, Any](strict_adapter_check="error", torch_device="cpu")
    try:
        # PEFT draws random weights before it loads the real ones.
        with torch.random.fork_rng([model.device] * (model.device.type == "cuda")), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # Quantizing has transposed GPT-2's layers.
            if is_first:
                model = PeftModel.from_pretrained(model, folder, name, **options)
            else:
                model.load_adapter(folder, name, **options)
    except torch.OutOfMemoryError:
        raise
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else summarize_error(error)
        raise ValueError(f"the adapter {files.source} does not fit {model.name_or_path}: {reason}") from error
    if files.config.bias != "none":  # PEFT's check does not cover the base layers' biases.
        wanted = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        expected, found = (sum(key.endswith(".bias") for key in keys) for keys in (wanted, files.tensor_names))
        if found < expected:
            raise ValueError(
                f"the adapter {files.source} has bias={files.config.bias!r}, but holds only {found} of the "
                f"{expected} biases that this means"
            )
    return model
