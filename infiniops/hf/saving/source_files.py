"""Gets the tokenizer files, processor files and unused weights of a model's source, and copies the files to a save."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from ..architecture.meta_model import MetaModel, read_meta_model
from ..files import ModelFiles
from ..files.passthrough import Passthrough, read_passthrough
from ..files.tokenizer_files import is_preprocessor_file, is_tokenizer_file
from .source_lookup import find_sources, hub_commit


def passthrough_of(model: Any, meta: MetaModel, needs_preprocessors: bool) -> Passthrough:
    """Return what `hf.load` kept, or else what the model's source holds now."""
    name = model.name_or_path
    if (kept := getattr(model, "infiniops_passthrough", None)) is not None:
        return kept if hub_commit(model) else _with_later_edits(kept, Path(name))
    if not name:
        return {}
    if not needs_preprocessors:  # Only the unused weights are needed, and those were fetched to load the model.
        sources = find_sources(model, meta, fetch=False)
        present = [each for each in sources if (each.root / each.subfolder / "config.json").exists()]
        return _read_source(model, present[0].local_files()) if present else {}
    try:
        sources = find_sources(model, meta, fetch=True)
        if not sources and Path(name).is_absolute():
            warnings.warn(f"hf.save: saving no tokenizer, as the model's source {name} is gone", stacklevel=3)
            return {}
        return _read_source(model, _choose_source(name, [each.all_files() for each in sources]))
    except OSError as error:
        raise OSError(
            f"hf.save: give the model's tokenizer or processor as tokenizer=, as its files cannot be had: {error}"
        ) from error


def write_preprocessor_files(folder: Path, passthrough: Passthrough, tokenizer: Any) -> None:
    """If a tokenizer is given, it replaces the source's, and only the processors' files are copied."""
    names = [name for name in passthrough if is_preprocessor_file(name)]
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
        names = [name for name in names if not is_tokenizer_file(name) and not (folder / name).exists()]
        # This is the processor's template. It is kept only if it would not hide the new tokenizer's.
        if "chat_template.json" in passthrough and not (folder / "chat_template.jinja").exists():
            names.append("chat_template.json")
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(passthrough[name])


def _with_later_edits(kept: Passthrough, folder: Path) -> Passthrough:
    """If the folder still holds the same model, use its tokenizer and processor files as they are now."""
    config = folder / "config.json"
    if not config.is_file() or config.read_bytes() != kept["config.json"]:
        return kept
    others = {name: content for name, content in kept.items() if not is_preprocessor_file(name)}
    return others | {name: path.read_bytes() for name, path in ModelFiles(folder).preprocessor_files().items()}


def _choose_source(name: str, candidates: list[ModelFiles]) -> ModelFiles:
    """The candidates must have the same tokenizer files. One with none, such as a trainer's checkpoint, is ignored."""
    if not candidates:
        raise FileNotFoundError(f"what {name} names now has other weights than the model")
    distinct = {
        tuple((file, path.read_bytes()) for file, path in paths.items()): files
        for files in candidates
        if (paths := files.preprocessor_files())
    }
    if len(distinct) > 1:
        places = " or ".join(str(files.folder) for files in distinct.values())
        raise OSError(f"the model may be from {places}, whose tokenizers or templates differ")
    return next(iter(distinct.values()), candidates[0])


def _read_source(model: Any, files: ModelFiles) -> Passthrough:
    return read_passthrough(files, _unused_weights(model, files))


def _unused_weights(model: Any, files: ModelFiles) -> dict[str, Tensor]:
    """There are none if the model has another class than its source names, or came from files that we do not read."""
    with suppress(FileNotFoundError, ValueError, NotImplementedError):
        if isinstance(model, type((meta := read_meta_model(files)).model)):
            return {key: tensor for key, tensor in files.tensors().items() if meta.is_unused(key)}
    return {}
