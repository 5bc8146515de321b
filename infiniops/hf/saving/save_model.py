"""`hf.save`, which writes a model as a compressed-tensors checkpoint."""

import json
import os
import re
import shutil
from collections.abc import Collection
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel, ProcessorMixin
from transformers.core_model_loading import revert_weight_conversion

from ...checkpoints import check_writable, write_layer
from ...checkpoints.experts_writer import write_experts, write_gpt_oss
from ...config import KV_CACHE_KEY, LayerScheme
from ...config.parsers.compressed_tensors import write_settings
from ...config.parsers.mxfp4 import write_gpt_oss_settings
from ...models.sharding import refuse_to_save
from ...nn import Experts, QuantizedLinear
from ...nn.experts import ExpertStack
from ...nn.parallel.row_parallel import is_sharded
from ...quantization.adapters import has_adapter
from ...quantization.config_hook import is_marker, mark_config
from ...utils.paths import expand_path
from ...utils.settings_file import JsonObject
from ..architecture.config_match import config_describes
from ..architecture.linear_layers import layer_configs
from ..architecture.meta_model import MetaModel
from ..architecture.model_classes import configs_of, head_name, outside_language_model, untie_embeddings
from ..files.atomic_write import atomic_write
from ..files.manifest import FILES_KEY, manifest_of
from ..files.model_files import WEIGHTS_KEY
from .experts import fits_gpt_oss_format, float_routers, schemes_by_target
from .output_folder import check_destination, outdated_files
from .portability import check_portable, portable_dtype, share_global_scales, would_misread_experts
from .source_files import passthrough_of, write_preprocessor_files
from .source_lookup import hub_commit
from .targets import experts_target, fused_targets, with_fused_targets
from .unused_weights import convert_unused_weights, matrix_names


def save(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    tokenizer: Any = None,
    portable: bool = True,
    max_shard_size: int | str | None = None,
) -> None:
    """Write the model as compressed-tensors, which `hf.load` and `transformers` read. No weight changes.

    The source's tokenizer, processor and template files come along, and so do tensors that the model did not load. If
    saving fails or is interrupted, the folder holds the old checkpoint or the new one, whole.

    Args:
        model: from `hf.load`, or a `transformers` model after `quantize_`.
        folder: the files that InfiniOps wrote there are replaced, and files that are no model's stay.
        overwrite: also replace any other model or tokenizer in the folder, or float weights by quantized ones.
        tokenizer: a tokenizer or a processor, in place of the one that came with the model. False writes none, and
            leaves the one in the folder as it is.
        portable: if False, also write what `hf.load` reads but `transformers` or vLLM does not.
        max_shard_size: of each weights file, in bytes or as a string such as "5GB", which is the default.
    """
    if isinstance(model, nn.Module) and has_adapter(model):
        raise NotImplementedError(
            "hf.save: the model has a PEFT adapter, which a checkpoint cannot hold. Save the model as loaded without "
            "it, keep the adapter in a folder of its own, and give that to hf.load as adapter="
        )
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"hf.save: model must be a transformers model, got {type(model).__name__}")
    keeps = tokenizer is False
    if tokenizer is not None and not keeps and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"hf.save: tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}")
    if is_sharded(model):
        refuse_to_save()
    shard_size = _shard_size_argument(max_shard_size)
    folder = Path(expand_path("hf.save: folder", folder))
    layers = {name: module for name, module in model.named_modules() if isinstance(module, QuantizedLinear | Experts)}
    for name, layer in layers.items():
        check_writable(name, layer.scheme)
    if quantized := bool(layers):  # The config has no marker yet if `quantize_` was given only some of the modules.
        mark_config(model.config)
    check_destination(folder, "" if hub_commit(model) else model.name_or_path, overwrite, quantized, (), keeps)
    meta = MetaModel.build(model.config, type(model))
    # This comes before the folder is made: one with the model's name on the Hub would be mistaken for the source.
    lacks_processor = outside_language_model(model) and not keeps and not isinstance(tokenizer, ProcessorMixin)
    passthrough = passthrough_of(model, meta, needs_preprocessors=tokenizer is None or bool(lacks_processor))
    as_gpt_oss = fits_gpt_oss_format(meta, {name: layer.scheme for name, layer in layers.items()})
    tensors, schemes = _collect_tensors(model, meta, as_gpt_oss)
    unused, unused_schemes = convert_unused_weights(passthrough, schemes)
    every_scheme, head = schemes | unused_schemes, head_name(model)
    floats = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    floats += [name for name in matrix_names(unused) if name not in every_scheme]
    floats += [experts_target(key.removesuffix(".down_proj")) for key in unused if key.endswith(".experts.down_proj")]
    if portable:
        check_portable(meta, every_scheme, {*every_scheme, *floats})
        share_global_scales(unused | tensors, every_scheme)
    dtype = portable_dtype(model, every_scheme.values()) if portable else model.dtype
    config = _config_of(model, dtype, untied=head in layers)
    if kv_cache := getattr(model, KV_CACHE_KEY, None):
        config[KV_CACHE_KEY] = kv_cache
    reverts = not meta.first_converted(meta.linears.keys() & schemes)
    if reverts:
        tensors = _revert_conversions(model, tensors)
    if as_gpt_oss:
        config["quantization_config"] = write_gpt_oss_settings(
            [name for name in layers if name not in meta.experts], _quantized_by(model, layers)
        )
    elif every_scheme:
        stored_names = {name: _stored_name(model, name) if reverts else name for name in meta.experts}
        floats += [experts_target(stored) for name, stored in stored_names.items() if name not in layers]
        floats += [name for name in float_routers(tensors, stored_names.values()) if name not in floats]
        floats += fused_targets(floats)
        targets = with_fused_targets(schemes_by_target(every_scheme, stored_names))
        guarded = would_misread_experts(meta, schemes)
        config["quantization_config"] = write_settings(targets, floats, head, _quantized_by(model, layers), guarded)
    with atomic_write(folder, lambda: outdated_files(folder, overwrite, quantized, config[FILES_KEY], keeps)) as new:
        if not keeps:
            write_preprocessor_files(new, passthrough, tokenizer)
        # `save_pretrained` would refuse generation settings that many published models have.
        if generation := getattr(model, "generation_config", None):
            generation.to_json_file(new / "generation_config.json")
        try:
            save_torch_state_dict(unused | tensors, new, **shard_size)
        except SafetensorError as error:
            raise OSError(f"hf.save: cannot write the weights to {folder}: {error}") from None
        config[FILES_KEY] = manifest_of(new)
        (new / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        for path in new.glob("*.safetensors"):  # safetensors makes them private, whatever the umask.
            shutil.copymode(new / "config.json", path)


def _shard_size_argument(size: int | str | None) -> dict[str, Any]:
    if size is None:
        return {}
    is_text = isinstance(size, str) and re.fullmatch(r"\d*\.?\d+ *[KMGT]B", size.strip().upper())
    if not is_text and not (type(size) is int and size > 0):
        raise ValueError(f"hf.save: max_shard_size must be a number of bytes or a size such as '5GB', got {size!r}")
    return {"max_shard_size": size}


def _config_of(model: Any, dtype: torch.dtype, untied: bool) -> JsonObject:
    config = deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for each in configs_of(config):
        each.dtype = dtype
        if is_marker(getattr(each, "quantization_config", None)):  # It is no checkpoint format.
            del each.quantization_config
    if untied:
        untie_embeddings(config)
    return {
        key: value for key, value in json.loads(config.to_json_string()).items() if key not in (WEIGHTS_KEY, FILES_KEY)
    }


def _collect_tensors(model: Any, meta: MetaModel, as_gpt_oss: bool) -> tuple[dict[str, Tensor], dict[str, LayerScheme]]:
    """Copy the tensors to the CPU a layer at a time, because the model's own may be prepacked or share memory."""
    state, schemes, stacks = {}, {}, dict[str, Tensor]()
    tensors: dict[str, Tensor] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." * bool(name)
        if isinstance(module, QuantizedLinear) and as_gpt_oss:  # A 16-bit float holds an MXFP4 value exactly.
            state[f"{prefix}weight"] = module.dequantize().to("cpu", model.dtype)
            state |= {} if module.bias is None else {f"{prefix}bias": module.bias}
        elif isinstance(module, QuantizedLinear):
            schemes[name], parts = write_layer(name, module)
            tensors |= {prefix + part: _on_cpu(tensor) for part, tensor in parts.items()}
            state[f"{prefix}weight"] = torch.empty(module.out_features, module.in_features, device="meta")
            state |= {} if module.bias is None else {f"{prefix}bias": module.bias}
        elif isinstance(module, Experts):
            stacks |= _float_stacks(meta, name, module)
            if as_gpt_oss:
                parts = write_gpt_oss(module, meta.experts[name])
                tensors |= {prefix + part: _on_cpu(tensor) for part, tensor in parts.items()}
                continue
            for matrix, (scheme, parts) in write_experts(name, module, meta.projection_names()):
                schemes[matrix] = scheme
                tensors |= {f"{matrix}.{part}": _on_cpu(tensor) for part, tensor in parts.items()}
        elif not isinstance(module, ExpertStack):
            module._save_to_state_dict(state, prefix, keep_vars=True)
    _check_shapes(meta, state | stacks, schemes)
    # One setting governs all of a model's ties, and a quantized head switches it off.
    ties = {} if head_name(model) in schemes else meta.model.all_tied_weights_keys
    for name, tensor in state.items():
        if name.removesuffix(".weight") not in schemes and tensor is not state.get(ties.get(name, "")):
            tensors[name] = _on_cpu(tensor)
    return tensors, schemes


def _float_stacks(meta: MetaModel, name: str, experts: Experts) -> dict[str, Tensor]:
    """Return the architecture's parameters that these experts stand for. Refuse experts that are not the config's."""
    form = meta.experts.get(name)
    actual = experts.num_experts, experts.hidden_size, experts.intermediate_size, experts.gating
    biases = {each.bias is not None for each in (experts.gate_up, experts.down)}
    wanted = form and (form.num_experts, form.hidden_size, form.intermediate_size, form.gating)
    if not form or actual != wanted or biases != {form.has_bias} or experts.first_expert:
        raise ValueError(f"hf.save: {name} is not what the model's config describes: it has {experts.extra_repr()}")
    return {f"{name}.{part}": meta.state[f"{name}.{part}"] for part in form.parameter_names}


def _stored_name(model: Any, experts: str) -> str:
    """Return the name that `_revert_conversions` gives a module of quantized experts."""
    [key] = revert_weight_conversion(model, {f"{experts}.0.matrix": torch.empty(0)})
    return str(key).removesuffix(".0.matrix")


def _quantized_by(model: Any, layers: Collection[str]) -> JsonObject | None:
    """Return the config that quantized the model as a dict, unless its layers have changed since."""
    config = getattr(model, "infiniops_config", None)
    wanted = layer_configs(model, config, layers) if config else {}
    if config and all(config_describes(each, model.get_submodule(name)) for name, each in wanted.items()):
        return dict(config.to_dict())
    return None


def _check_shapes(meta: MetaModel, state: dict[str, Tensor], schemes: dict[str, LayerScheme]) -> None:
    """Without this check, a model that was changed after it was built would save and then never load."""
    wanted = {name: list(tensor.shape) for name, tensor in meta.state.items()}
    wanted |= {f"{name}.weight": list(meta.linears[name]) for name in schemes if name in meta.linears}
    for name in sorted(wanted.keys() | state.keys()):
        if (shape := list(state[name].shape) if name in state else None) != wanted.get(name):
            raise ValueError(
                f"hf.save: {name} is {shape or 'absent'}, but by the model's config is {wanted.get(name, 'absent')}"
            )


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format).detach()


def _revert_conversions(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo the renaming and stacking that `transformers` did on loading. Unstacked experts are views, so copy them."""
    return {
        name: tensor if tensor.nbytes == tensor.untyped_storage().nbytes() else _on_cpu(tensor)
        for name, tensor in revert_weight_conversion(model, tensors).items()
    }
