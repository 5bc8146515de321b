"""The first step of loading: builds the model on the CPU, with its linear layers left as they are stored."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from ...checkpoints import StoredLayer, check_layers
from ...checkpoints.stored_layer import is_quantized_part, parts_by_module
from ...utils.checks import ACTIVATIONS, FLOATS
from ...utils.settings_file import read_json_object
from ..architecture.meta_model import MetaModel, read_meta_model
from ..architecture.model_classes import head_name, outside_language_model, text_only_class, untie_embeddings
from ..errors import errors_from_reading
from ..files import ModelFiles


class CpuModel(NamedTuple):
    model: Any
    """Its linear layers' float weights are memory-mapped, in the checkpoint's dtype. All else is already cast."""
    stored: dict[str, StoredLayer]
    """The quantized layers, whose weights in the model are placeholders that take no memory."""
    dtypes: dict[str, torch.dtype]
    """The dtype to which each memory-mapped linear layer has yet to be cast."""
    unused: dict[str, Tensor]
    """The tensors of parts that the model's class lacks, by their stored names."""


def build_cpu_model(files: ModelFiles, dtype: torch.dtype | None) -> CpuModel:
    """`transformers` renames, ties and checks the tensors. It gets placeholders for the linear weights."""
    source, settings, meta, tensors = files.source, files.settings, read_meta_model(files), files.tensors()
    if (kind := text_only_class(meta.model.config)) and _lacks_towers(meta, tensors):
        meta = MetaModel(meta.config, kind)
    tensors = {key: tensor for key, tensor in tensors.items() if not _can_be_dropped(meta, key, tensor)}
    unused = {key: tensor for key, tensor in tensors.items() if meta.is_unused(key)}
    tensors = {
        key: each for key, each in tensors.items() if not (key in unused and meta.is_multi_token_prediction(key))
    }
    stored = _take_quantized(source, meta, tensors)
    if stored and settings.parser is None:
        layer = next(iter(stored.values()))
        raise NotImplementedError(
            f"{source} is already quantized, by its tensors {layer.name}.{{{', '.join(layer.tensors)}}}, but has no "
            "settings that say how: no quantization_config in config.json, and no quantize_config.json"
        )
    check_layers(settings, list(stored.values()))
    dtype = dtype or _stored_dtype(meta, tensors)
    tied = {*meta.model.all_tied_weights_keys, *meta.model.all_tied_weights_keys.values()}
    mapped = {}
    for key, tensor in tensors.items():
        name, unconverted = meta.model_key(key)
        if unconverted and name in meta.state:
            _check_tensor(source, key, tensor, meta.state[name])
            if name.removesuffix(".weight") in meta.linears and name not in tied:
                mapped[name.removesuffix(".weight")], tensors[key] = tensor, _placeholder(tensor, dtype)
    for name, layer in stored.items():
        tensors[f"{layer.name}.weight"] = _placeholder(meta.state[f"{name}.weight"], dtype)
    _resolve_ties(meta, tensors, stored)
    model = _from_pretrained(files, meta, tensors, dtype)
    dtypes = {name: model.get_submodule(name).weight.dtype for name in mapped}
    for name, weight in mapped.items():
        model.get_submodule(name).weight = nn.Parameter(weight)
    return CpuModel(model, stored, dtypes, unused)


def _lacks_towers(meta: MetaModel, tensors: dict[str, Tensor]) -> bool:
    """Some checkpoints were stripped to their text layers, and still name the multimodal class."""
    towers = outside_language_model(meta.model)
    wanted = {name for name in meta.state if name.rpartition(".")[0] in towers}
    return bool(wanted) and not any(meta.model_key(key)[0] in wanted for key in tensors)


def _can_be_dropped(meta: MetaModel, key: str, tensor: Tensor) -> bool:
    is_bias = key.endswith(".bias") and meta.linear_name(key.removesuffix(".bias"))
    if is_bias and meta.model_key(key)[0] not in meta.state:
        return not tensor.any()  # AutoGPTQ gives every layer a bias.
    return meta.is_derived(key)


def _take_quantized(source: str, meta: MetaModel, tensors: dict[str, Tensor]) -> dict[str, StoredLayer]:
    stored = {}
    for module, parts in parts_by_module(tensors).items():
        quantized_parts = [part for part in parts if is_quantized_part(part, tensors[f"{module}.{part}".lstrip(".")])]
        if quantized_parts and (name := meta.linear_name(module)):
            taken = {part: tensors.pop(f"{module}.{part}") for part in parts if part != "bias"}
            kind = type(meta.model.get_submodule(name)).__name__
            stored[name] = StoredLayer(module, name, kind, meta.linears[name], taken)
        elif meta.model_key(f"{module}.weight")[0] in meta.state and any(
            part == "weight" or meta.model_key(f"{module}.{part}")[0] not in meta.state for part in quantized_parts
        ):
            raise NotImplementedError(
                f"{source}: {module} is quantized, but is not a linear layer of {type(meta.model).__name__}; "
                "quantized embeddings and stacked experts are not supported"
            )
    return stored


def _resolve_ties(meta: MetaModel, tensors: dict[str, Tensor], stored: dict[str, StoredLayer]) -> None:
    """A quantized head cannot be tied to the embeddings. Untying it also unties all else, such as Zamba's blocks."""
    ties, untie = meta.model.all_tied_weights_keys, head_name(meta.model) in stored
    if untie and not ties:  # Version 0.1.0 wrote an untied config, but each shared tensor only once.
        meta.model.config.tie_word_embeddings = True
        with suppress(ValueError):  # The architecture's patterns may match nothing.
            ties = meta.model.get_expanded_tied_weights_keys(all_submodels=True)
    present = {meta.model_key(key)[0]: tensor for key, tensor in tensors.items()} if ties and stored else {}
    for pair in ties.items():
        for absent, other in (pair, pair[::-1]):
            if absent in present or other not in present:
                continue
            if layer := stored.get(other.removesuffix(".weight")):
                if absent.removesuffix(".weight") not in meta.linears:
                    untie = True  # It is then reported as missing, and not tied to a placeholder.
                    continue
                stored[absent.removesuffix(".weight")] = layer
            tensors[absent] = present[absent] = present[other]
    if untie:
        untie_embeddings(meta.model.config)


def _check_tensor(source: str, key: str, tensor: Tensor, wanted: Tensor) -> None:
    if tensor.shape != wanted.shape:
        raise ValueError(f"{key} in {source} is {list(tensor.shape)}, but its config says {list(wanted.shape)}")
    if wanted.is_floating_point() and tensor.dtype not in FLOATS:
        raise ValueError(f"{key} in {source} is {tensor.dtype}, but must be in floating point of 16 bits or more")


def _stored_dtype(meta: MetaModel, tensors: dict[str, Tensor]) -> torch.dtype:
    floats = [tensor for tensor in tensors.values() if tensor.dtype in ACTIVATIONS]
    by_tensors = max(floats, key=Tensor.numel).dtype if floats else torch.float32
    return meta.stated_dtype if meta.stated_dtype in ACTIVATIONS else by_tensors


def _placeholder(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype, device="cpu").expand(like.shape)


def _from_pretrained(files: ModelFiles, meta: MetaModel, tensors: dict[str, Tensor], dtype: torch.dtype) -> Any:
    source, path = files.source, files.find("generation_config.json")
    generation = read_json_object(path) if path else dict(files.settings.model_config)  # Older models use config.json.
    read = GenerationConfig.from_dict if path else GenerationConfig.from_model_config
    with errors_from_reading(f"the model {source}"):
        model, report = type(meta.model).from_pretrained(
            None,
            config=meta.model.config,
            state_dict=tensors,
            dtype=dtype,
            generation_config=read(generation) if meta.model.can_generate() else None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # The error below names them.
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{source} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    for name, shape, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(f"{name} in {source} is {list(shape)}, but its config says {list(wanted)}")
    for name in sorted(report["unexpected_keys"]):
        if not _is_inside_model(model, name):
            continue
        if re.search(r"\.(act|gelu)\w*\.scales$", name):
            raise NotImplementedError(f"{source}: AWQ's scaled activations ({name}) are not supported")
        raise ValueError(f"{source} holds {name}, for which its config leaves no place in {type(model).__name__}")
    model.name_or_path = model.config.name_or_path = source if files.commit else str(files.folder)
    return model


def _is_inside_model(model: Any, name: str) -> bool:
    """Whether a tensor belongs to a part that the model has, unlike another task's head."""
    first = name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
    return first in dict(model.named_children()) | dict(model.base_model.named_children())
