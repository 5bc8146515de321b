"""Saving a model as a compressed-tensors checkpoint."""

import json
import os
import shutil
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from ..checkpoints import CACHE_KEY, SETTINGS_FILES, read_json
from ..checkpoints.compressed_scheme import Scheme
from ..checkpoints.compressed_writer import write_layer, write_settings
from ..config import QuantizationConfig
from ..nn import LinearFP8, LinearW4, LinearW8A8
from ..nn.summed import is_sharded
from ..paths import expand_path
from .agreement import describes
from .files import weight_files
from .sharding import refuse_to_save
from .skeleton import Skeleton, linear_shapes
from .staging import staging
from .tokenizer import TEMPLATES_FOLDER, TOKENIZER_FILES, tokenizer_to_copy


def save(model: Any, folder: str | os.PathLike[str], *, tokenizer: Any = None, portable: bool = True) -> None:
    """Write the model as compressed-tensors, which `hf.load` and `transformers` read. No weight changes.

    A checkpoint that is in the folder is replaced, and other files stay. If saving fails, nothing has changed.

    Args:
        model: from `hf.load`, or a `transformers` causal language model after `quantize_`.
        folder: any but the one that the model was loaded from.
        tokenizer: by default, the files of the one that came with the model are copied.
        portable: if False, also write what `hf.load` reads but current `compressed-tensors` does not.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"hf.save: model must be a transformers model, got {type(model).__name__}")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"hf.save: tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}")
    if is_sharded(model):
        refuse_to_save()
    folder = Path(expand_path("hf.save: folder", folder))
    check_destination(folder, model.name_or_path)
    config = deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    head = next((name for name, module in model.named_modules() if module is model.get_output_embeddings()), None)
    tensors, schemes = _collect(model, portable)
    if head in schemes:
        config.tie_word_embeddings = False
    keys = {CACHE_KEY: kv_cache} if (kv_cache := getattr(model, CACHE_KEY, None)) else {}
    if schemes:
        floats = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        keys["quantization_config"] = write_settings(schemes, floats, head, _made_by(model, schemes))
    # Before the folder is made: it may have the model's name on the Hub, and would then pass for the source.
    copied = tokenizer_to_copy(model.name_or_path) if tokenizer is None else {}
    with staging(folder, lambda new: _outdated(folder, new)) as new:
        if tokenizer is not None:
            tokenizer.save_pretrained(new)
        for place, path in copied.items():
            (new / place).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, new / place)
        # Not `save_pretrained`, which refuses settings that many published models have.
        model.generation_config.to_json_file(new / "generation_config.json")
        (new / "config.json").write_text(json.dumps(json.loads(config.to_json_string()) | keys, indent=2) + "\n")
        try:
            save_torch_state_dict(_as_published(model, tensors), new)
        except SafetensorError as error:
            raise OSError(f"hf.save: cannot write the weights to {folder}: {error}") from None
        for path in new.glob("*.safetensors"):  # They are written for their owner alone, whatever the umask.
            shutil.copymode(new / "config.json", path)


def check_destination(folder: Path, source: str) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"hf.save: {folder} is a file, not a folder")
    if source and folder.exists() and any(map(folder.samefile, _homes(Path(source)))):
        raise ValueError(f"hf.save: {folder} is the model's own source, which saving would destroy; choose another")
    if (folder / "config.json").exists() and "model_type" not in read_json(folder / "config.json"):
        raise FileExistsError(f"hf.save: {folder} has a config.json that is not a model's; choose another folder")
    try:
        TemporaryFile(dir=next(each for each in (folder, *folder.parents) if each.exists())).close()
    except OSError as error:
        raise type(error)(f"hf.save: cannot write to {folder}: {error.strerror}") from None


def _homes(source: Path) -> list[Path]:
    """A model's folder, and those where its weights really are if they are links."""
    return [
        each for each in (source, *(path.resolve().parent for path in source.glob("*.safetensors"))) if each.exists()
    ]


def _collect(model: Any, portable: bool) -> tuple[dict[str, Tensor], dict[str, Scheme]]:
    """Copies on the CPU, made a layer at a time: the model's own tensors may be prepacked, or share their memory."""
    skeleton, state, schemes = Skeleton(model.config), {}, {}
    tensors: dict[str, Tensor] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." * bool(name)
        if isinstance(module, LinearW4 | LinearW8A8 | LinearFP8):
            schemes[name], parts = write_layer(name, module)
            tensors |= {prefix + part: _on_cpu(tensor) for part, tensor in parts.items()}
            state[f"{prefix}weight"] = torch.empty(module.out_features, module.in_features, device="meta")
            state |= {} if module.bias is None else {f"{prefix}bias": module.bias}
        else:
            module._save_to_state_dict(state, prefix, keep_vars=True)
    _check_fits(skeleton, state, schemes)
    if portable and schemes and (obstacle := next(_obstacles(skeleton, schemes), None)):
        raise NotImplementedError(
            f"hf.save: {obstacle}; portable=False (--no-portable) writes it for InfiniOps to read"
        )
    ties = skeleton.model.all_tied_weights_keys
    for name, tensor in state.items():
        if name.removesuffix(".weight") not in schemes and tensor is not state.get(ties.get(name)):
            tensors[name] = _on_cpu(tensor)
    return tensors, schemes


def _made_by(model: Any, schemes: dict[str, Scheme]) -> QuantizationConfig | None:
    """The config that quantized the model, unless its layers have changed since."""
    config, names = getattr(model, "infiniops_config", None), [*schemes, *linear_shapes(model)]
    return config if config and all(describes(config, name, model.get_submodule(name)) for name in names) else None


def _obstacles(skeleton: Skeleton, schemes: dict[str, Scheme]) -> Iterator[str]:
    """Why `transformers` would refuse the checkpoint or, for a Conv1D, load it into random weights."""
    for name, scheme in schemes.items():
        if scheme.act_order:
            yield f"{name} is in act-order (g_idx), which compressed-tensors reads only up to version 0.18"
        if isinstance(skeleton.model.get_submodule(name), Conv1D):
            yield f"{name} is a Conv1D in its architecture, which compressed-tensors cannot quantize"
    for name, tensor in skeleton.state.items():
        if ".experts." in name and tensor.ndim == 3:
            yield f"{name} holds experts in floating point, where transformers expects quantized ones"


def _check_fits(skeleton: Skeleton, state: dict[str, Tensor], schemes: dict[str, Scheme]) -> None:
    """A model that was changed after it was built would be saved without an error, and never load."""
    wanted = {name: list(tensor.shape) for name, tensor in skeleton.state.items()}
    wanted |= {f"{name}.weight": list(skeleton.linears[name]) for name in schemes if name in skeleton.linears}
    for name in sorted(wanted.keys() | state.keys()):
        if (shape := list(state[name].shape) if name in state else None) != wanted.get(name):
            raise ValueError(
                f"hf.save: {name} is {shape or 'absent'}, but by the model's config is {wanted.get(name, 'absent')}"
            )


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _as_published(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the names that `transformers` changed on loading. Experts that it stacked come back as views."""
    return {
        name: tensor if tensor.nbytes == tensor.untyped_storage().nbytes() else _on_cpu(tensor)
        for name, tensor in revert_weight_conversion(model, tensors).items()
    }


def _outdated(folder: Path, new: Path) -> Iterator[str]:
    """The files of an earlier checkpoint that a reader would take for part of the new one."""
    yield from (*weight_files(folder), *SETTINGS_FILES)
    if (folder / "config.json").exists() and any((new / name).exists() for name in TOKENIZER_FILES):
        yield from (*TOKENIZER_FILES, TEMPLATES_FOLDER)
