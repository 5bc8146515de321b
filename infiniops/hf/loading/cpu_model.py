"""Building a model on the CPU from a checkpoint, with its linear layers left as they are stored."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from ...checkpoints import StoredLayer, read_json
from ...checkpoints.stored_layer import is_quantized_part, parts_by_owner
from ...utils.checks import ACTIVATIONS, FLOATS
from ..architecture.meta_model import MetaModel, read_meta_model, reading
from ..architecture.model_classes import head_name, outside_language_model, text_only_class, untie_embeddings
from ..files.model_files import ModelFiles


class CpuModel(NamedTuple):
    model: Any
    """Its linear layers' float weights are memory-mapped, in the checkpoint's dtype; the rest is in `dtype`."""
    stored: dict[str, StoredLayer]
    """The quantized layers, whose weights in the model are stand-ins that take no memory."""
    dtypes: dict[str, torch.dtype]
    """Of each linear layer that is not yet cast."""
    unloaded: dict[str, Tensor]
    """The tensors of parts that the model's class lacks, by their stored names."""


def build_cpu_model(files: ModelFiles, dtype: torch.dtype | None) -> CpuModel:
    """`transformers` renames, ties and checks the tensors. It gets stand-ins for the weights that we keep from it."""
    source, settings, meta, tensors = files.source, files.settings, read_meta_model(files), files.tensors()
    if (kind := text_only_class(meta.model.config)) and _lacks_towers(meta, tensors):
        meta = MetaModel(meta.config, kind)
    tensors = {key: tensor for key, tensor in tensors.items() if not _is_unused(meta, key, tensor)}
    unloaded = {key: tensor for key, tensor in tensors.items() if meta.leaves_unloaded(key)}
    tensors = {
        key: each for key, each in tensors.items() if not (key in unloaded and meta.predicts_further_tokens(key))
    }
    stored = _take_quantized(source, meta, tensors)
    if stored and settings.format is None:
        layer = next(iter(stored.values()))
        raise NotImplementedError(
            f"{source} is already quantized, by its tensors {layer.name}.{{{', '.join(layer.tensors)}}}, but has no "
            "settings that say how: no quantization_config in config.json, and no quantize_config.json"
        )
    settings.check(list(stored.values()))
    dtype = dtype or _stored_dtype(meta, tensors)
    tied = {*meta.model.all_tied_weights_keys, *meta.model.all_tied_weights_keys.values()}
    mapped = {}
    for key, tensor in tensors.items():
        name, as_it_is = meta.place(key)
        if as_it_is and name in meta.state:
            _check_tensor(source, key, tensor, meta.state[name])
            if name.removesuffix(".weight") in meta.linears and name not in tied:
                mapped[name.removesuffix(".weight")], tensors[key] = tensor, _stand_in(tensor, dtype)
    for name, layer in stored.items():
        tensors[f"{layer.name}.weight"] = _stand_in(meta.state[f"{name}.weight"], dtype)
    _resolve_ties(meta, tensors, stored)
    model = _build(files, meta, tensors, dtype)
    dtypes = {name: model.get_submodule(name).weight.dtype for name in mapped}
    for name, weight in mapped.items():
        model.get_submodule(name).weight = nn.Parameter(weight)
    return CpuModel(model, stored, dtypes, unloaded)


def _lacks_towers(meta: MetaModel, tensors: dict[str, Tensor]) -> bool:
    """Some checkpoints were stripped to their text layers, and still name the multimodal class."""
    towers = outside_language_model(meta.model)
    wanted = {name for name in meta.state if name.rpartition(".")[0] in towers}
    return bool(wanted) and not any(meta.place(key)[0] in wanted for key in tensors)


def _is_unused(meta: MetaModel, key: str, tensor: Tensor) -> bool:
    is_bias = key.endswith(".bias") and meta.linear_name(key.removesuffix(".bias"))
    if is_bias and meta.place(key)[0] not in meta.state:
        return not tensor.any()  # AutoGPTQ gives every layer a bias.
    return meta.is_derived(key)


def _take_quantized(source: str, meta: MetaModel, tensors: dict[str, Tensor]) -> dict[str, StoredLayer]:
    stored = {}
    for owner, parts in parts_by_owner(tensors).items():
        signs = [part for part in parts if is_quantized_part(part, tensors[f"{owner}.{part}".lstrip(".")])]
        if signs and (name := meta.linear_name(owner)):
            taken = {part: tensors.pop(f"{owner}.{part}") for part in parts if part != "bias"}
            kind = type(meta.model.get_submodule(name)).__name__
            stored[name] = StoredLayer(owner, name, kind, meta.linears[name], taken)
        elif meta.place(f"{owner}.weight")[0] in meta.state and any(
            part == "weight" or meta.place(f"{owner}.{part}")[0] not in meta.state for part in signs
        ):
            raise NotImplementedError(
                f"{source}: {owner} is quantized, but is not a linear layer of {type(meta.model).__name__}; "
                "quantized embeddings and stacked experts are not supported"
            )
    return stored


def _resolve_ties(meta: MetaModel, tensors: dict[str, Tensor], stored: dict[str, StoredLayer]) -> None:
    """A quantized head cannot be the embeddings. Untying it unties all else too, such as Zamba's shared blocks."""
    ties, untie = meta.model.all_tied_weights_keys, head_name(meta.model) in stored
    if untie and not ties:  # Version 0.1.0 wrote such a config, and each shared tensor only once.
        meta.model.config.tie_word_embeddings = True
        with suppress(ValueError):  # The architecture's patterns may match nothing.
            ties = meta.model.get_expanded_tied_weights_keys(all_submodels=True)
    present = {meta.place(key)[0]: tensor for key, tensor in tensors.items()} if ties and stored else {}
    for pair in ties.items():
        for absent, other in (pair, pair[::-1]):
            if absent in present or other not in present:
                continue
            if layer := stored.get(other.removesuffix(".weight")):
                if absent.removesuffix(".weight") not in meta.linears:
                    untie = True  # So that it is reported as missing, and not tied to a stand-in.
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


def _stand_in(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype, device="cpu").expand(like.shape)


def _build(files: ModelFiles, meta: MetaModel, tensors: dict[str, Tensor], dtype: torch.dtype) -> Any:
    source, path = files.source, files.find("generation_config.json")
    generation = read_json(path) if path else dict(files.settings.model)  # Older models keep these in config.json.
    read = GenerationConfig.from_dict if path else GenerationConfig.from_model_config
    with reading(f"the model {source}"):
        model, report = type(meta.model).from_pretrained(
            None,
            config=meta.model.config,
            state_dict=tensors,
            dtype=dtype,
            generation_config=read(generation) if meta.model.can_generate() else None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # So that they can be named below.
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{source} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    for name, shape, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(f"{name} in {source} is {list(shape)}, but its config says {list(wanted)}")
    for name in sorted(report["unexpected_keys"]):
        if not _lies_inside(model, name):
            continue
        if re.search(r"\.(act|gelu)\w*\.scales$", name):
            raise NotImplementedError(f"{source}: AWQ's scaled activations ({name}) are not supported")
        raise ValueError(f"{source} holds {name}, for which its config leaves no place in {type(model).__name__}")
    model.name_or_path = model.config.name_or_path = source if files.commit else str(files.folder)
    return model


def _lies_inside(model: Any, name: str) -> bool:
    """Whether a tensor belongs to a part that the model has, unlike another task's head."""
    first = name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
    return first in dict(model.named_children()) | dict(model.base_model.named_children())
