"""The folder that a save writes to: what in it may be replaced, and what the new files outdate."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from ..checkpoints import SETTINGS_FILES, read_json
from ..checkpoints.compressed_scheme import CONFIG_KEY
from .companions import FOLDERS, is_companion, is_of_tokenizer
from .files import ModelFiles, read_index
from .staging import undo_killed_saves

_REMEDY = "choose another folder, or give overwrite=True (--overwrite)"
_FOREIGN = re.compile(
    r"(pytorch_model|tf_model|flax_model|adapter_model|consolidated)([.-].*)?\.(bin|h5|msgpack|pth|safetensors)"
    r"|adapter_config\.json"
)
"""A save removes none of these, but they depend on the config and the tokenizer beside them."""
_STANDARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|generation_config\.json")


def check_destination(folder: Path, source: str, overwrite: bool) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise NotADirectoryError(f"hf.save: {folder} is a file, not a folder")
    try:
        TemporaryFile(dir=next(each for each in (folder, *folder.parents) if each.exists())).close()
    except OSError as error:
        raise type(error)(f"hf.save: cannot write to {folder}: {error.strerror}") from None
    if not folder.exists():
        return
    undo_killed_saves(folder)
    if not overwrite and source and any(map(folder.samefile, _homes(Path(source)))):
        raise ValueError(f"hf.save: {folder} is the model's own source; {_REMEDY}")
    check_replaceable(folder, overwrite)


def check_replaceable(folder: Path, overwrite: bool) -> None:
    if (folder / "config.json").exists() and "model_type" not in read_json(folder / "config.json"):
        raise FileExistsError(f"hf.save: {folder} has a config.json that is not a model's; choose another folder")
    if not overwrite and (names := sorted(filter(_FOREIGN.fullmatch if _is_ours(folder) else _is_part, _list(folder)))):
        raise FileExistsError(
            f"hf.save: {folder} holds a model's files ({', '.join(names[:4])}{', ...' * (len(names) > 4)}) that are "
            f"not a quantized checkpoint from InfiniOps; {_REMEDY}"
        )


def outdated(folder: Path, new: Path) -> Iterator[str]:
    """The files of an earlier checkpoint that a reader would take for part of the new one."""
    yield from (*_weight_files(folder), *SETTINGS_FILES, "generation_config.json")
    if any(map(is_of_tokenizer, _list(new))):
        yield from (name for name in _list(folder) if _is_companion_entry(name) and not name.endswith(".py"))


def _homes(source: Path) -> list[Path]:
    """A model's folder, and those where its weights really are if they are links."""
    return [
        each for each in (source, *(path.resolve().parent for path in source.glob("*.safetensors"))) if each.exists()
    ]


def _is_ours(folder: Path) -> bool:
    """Only our writer sets the key, to null if no one config describes the layers."""
    settings = read_json(folder / "config.json").get("quantization_config") if (folder / "config.json").exists() else {}
    return isinstance(settings, dict) and CONFIG_KEY in settings


def _list(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()]


def _is_companion_entry(name: str) -> bool:
    return name in FOLDERS or is_companion(name)


def _is_part(name: str) -> bool:
    is_weights = _FOREIGN.fullmatch(name) or _STANDARD.fullmatch(name)
    return bool(is_weights) or name in ("config.json", *SETTINGS_FILES) or _is_companion_entry(name)


def _weight_files(folder: Path) -> Iterator[str]:
    """Those of the checkpoint in a folder, if it has one, even if we cannot load it."""
    stems = ["model"]
    with suppress(OSError, ValueError, NotImplementedError):
        files = ModelFiles(folder)
        stems.append("gptq_model-.*")
        stems.append(re.escape(files.settings.base_name))
    for path in folder.iterdir():
        if found := re.fullmatch(rf"(?:{'|'.join(stems)})\.safetensors(\.index\.json)?", path.name):
            yield from (path.name, *(read_index(path).values() if found[1] else ()))
