"""What a checkpoint has and its model does not: tokenizer, processor and template files, and unloaded tensors.

`hf.load` keeps them on the model as `infiniops_remainder`, the contents of files by their names. A save then needs
neither the source, which may have gone, nor a token for it.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ...checkpoints import SETTINGS_FILES, StoredLayer
from ...checkpoints.compressed_scheme import Scheme
from ...checkpoints.compressed_writer import write_layer
from ...checkpoints.stored_layer import is_quantized_part, parts_by_owner
from ...quantization.convert import quantize_linear
from ..architecture.meta_model import MetaModel, read_meta_model
from ..files.model_files import ModelFiles
from ..files.tokenizer_files import is_preprocessor_file
from .portability import joined_with
from .source_lookup import find_origins, hub_commit

Remainder = dict[str, bytes]

_TENSORS, _SETTINGS = "model.safetensors", ("config.json", *SETTINGS_FILES)


def keep_remainder(model: Any, files: ModelFiles, unloaded: dict[str, Tensor]) -> None:
    """The model runs without its companion files, so one that cannot be had now is an error only for a save."""
    model.infiniops_commit, model.infiniops_subfolder = files.commit, files.subfolder
    with suppress(OSError):
        model.infiniops_remainder = _read(files, files.preprocessor_files(), unloaded)


def remainder_of(model: Any, meta: MetaModel, needs_preprocessors: bool) -> Remainder:
    """What `hf.load` kept, or else what the model's source has now."""
    source = model.name_or_path
    if (kept := getattr(model, "infiniops_remainder", None)) is not None:
        return kept if hub_commit(model) else _with_edits(kept, Path(source))
    if not source:
        return {}
    if not needs_preprocessors:  # Then the weights that it was loaded from will do.
        origins = find_origins(model, meta, fetch=False)
        present = [each for each in origins if (each.root / each.subfolder / "config.json").exists()]
        return _read_source(model, present[0].at_hand()) if present else {}
    try:
        origins = find_origins(model, meta, fetch=True)
        if not origins and Path(source).is_absolute():
            warnings.warn(f"hf.save: saving no tokenizer, as the model's source {source} is gone", stacklevel=3)
            return {}
        return _read_source(model, _agreed(source, [each.whole() for each in origins]))
    except OSError as error:
        raise OSError(
            f"hf.save: give the model's tokenizer or processor as tokenizer=, as its files cannot be had: {error}"
        ) from error


def write_unloaded(remainder: Remainder, schemes: dict[str, Scheme]) -> tuple[dict[str, Tensor], dict[str, Scheme]]:
    """The unloaded tensors as compressed-tensors, and the schemes of the quantized layers among them."""
    if _TENSORS not in remainder:
        return {}, {}
    tensors, layers = safetensors.torch.load(remainder[_TENSORS]), dict[str, Any]()
    with _opened(remainder) as files:
        for stored in _take_quantized(tensors) if files.settings.quantizes_weights else ():
            layers[stored.name] = files.settings.read(stored, torch.device("cpu"))
    # Gemma 4 has keys and values for layers that share another's, and vLLM joins them.
    for name in linear_names(tensors):
        if scheme := next(filter(None, map(schemes.get, joined_with(name))), None):
            linear = nn.Linear(1, 1, bias=False, device="meta")
            linear.weight = nn.Parameter(tensors.pop(f"{name}.weight"))
            layers[name] = quantize_linear(linear, scheme.config, None)
    written = {name: write_layer(name, layer) for name, layer in layers.items()}
    tensors |= {f"{name}.{part}": each.contiguous() for name in written for part, each in written[name][1].items()}
    return tensors, {name: scheme for name, (scheme, _) in written.items()}


def linear_names(tensors: dict[str, Tensor]) -> list[str]:
    return [key.removesuffix(".weight") for key, each in tensors.items() if key.endswith(".weight") and each.ndim == 2]


def _read(files: ModelFiles, companions: dict[str, Path], unloaded: dict[str, Tensor]) -> Remainder:
    """The settings come along, as unloaded tensors may be quantized."""
    paths = companions | {name: path for name in _SETTINGS if (path := files.find(name))}
    tensors = {_TENSORS: safetensors.torch.save(unloaded)} if unloaded else {}
    return {name: path.read_bytes() for name, path in paths.items()} | tensors


def _with_edits(kept: Remainder, folder: Path) -> Remainder:
    """While a folder still holds the same model, its companion files count as they are now."""
    config = folder / "config.json"
    if not config.is_file() or config.read_bytes() != kept["config.json"]:
        return kept
    others = {name: content for name, content in kept.items() if not is_preprocessor_file(name)}
    return others | {name: path.read_bytes() for name, path in ModelFiles(folder).preprocessor_files().items()}


def _agreed(source: str, candidates: list[ModelFiles]) -> ModelFiles:
    """Any will do if their companion files are the same. A copy that has none, as a trainer leaves, does not count."""
    if not candidates:
        raise FileNotFoundError(f"what {source} names now has other weights than the model")
    kinds = {
        tuple((name, path.read_bytes()) for name, path in companions.items()): files
        for files in candidates
        if (companions := files.preprocessor_files())
    }
    if len(kinds) > 1:
        places = " or ".join(str(files.folder) for files in kinds.values())
        raise OSError(f"the model may be from {places}, whose tokenizers or templates differ")
    return next(iter(kinds.values()), candidates[0])


def _read_source(model: Any, files: ModelFiles) -> Remainder:
    return _read(files, files.preprocessor_files(), _unloaded_tensors(model, files))


def _unloaded_tensors(model: Any, files: ModelFiles) -> dict[str, Tensor]:
    """Empty if the model is of another class than its source names, or came from files that we do not read."""
    with suppress(FileNotFoundError, ValueError, NotImplementedError):
        if isinstance(model, type((meta := read_meta_model(files)).model)):
            return {key: tensor for key, tensor in files.tensors().items() if meta.leaves_unloaded(key)}
    return {}


@contextmanager
def _opened(remainder: Remainder) -> Iterator[ModelFiles]:
    with TemporaryDirectory() as folder:
        for name in remainder.keys() & _SETTINGS:
            Path(folder, name).write_bytes(remainder[name])
        yield ModelFiles(folder)


def _take_quantized(tensors: dict[str, Tensor]) -> Iterator[StoredLayer]:
    for owner, parts in parts_by_owner(tensors).items():
        has_weight = {"weight", "qweight", "weight_packed"} & set(parts)
        if has_weight and any(is_quantized_part(part, tensors[f"{owner}.{part}"]) for part in parts):
            taken = {part: tensors.pop(f"{owner}.{part}") for part in parts if part != "bias"}
            yield StoredLayer(owner, owner, "Linear", _shape(taken), taken)


def _shape(parts: dict[str, Tensor]) -> tuple[int, int]:
    """N and K of a layer that no module describes. A word holds eight 4-bit codes."""
    if "weight" in parts:
        n, k = parts["weight"].shape
    elif "weight_shape" in parts:
        n, k = parts["weight_shape"].tolist()
    else:
        n = parts["scales"].shape[1] if "qweight" in parts else len(parts["weight_packed"])
        k = parts["qweight" if "qweight" in parts else "weight_packed"].numel() * 8 // n
    return n, k
