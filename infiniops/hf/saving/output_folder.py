"""Decides which files a save may replace in its output folder, and which old ones it must remove."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from ...config import SETTINGS_FILES
from ...utils.settings_file import read_json_object
from ..files.atomic_write import roll_back_killed_saves
from ..files.manifest import Manifest, read_manifest
from ..files.model_files import ModelFiles, read_index
from ..files.tokenizer_files import PREPROCESSOR_FOLDERS, is_always_read, is_preprocessor_file, is_tokenizer_file

_REMEDY = "choose another folder, or give overwrite=True (--overwrite)"
_OTHER_WEIGHTS = re.compile(
    r"(pytorch_model|tf_model|flax_model|adapter_model|consolidated)([.-].*)?\.(bin|h5|msgpack|pth|safetensors)"
    r"|adapter_config\.json"
)
"""Pickled weights and adapters. A save removes none of them, but they depend on the config and tokenizer there."""
_MODEL_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|generation_config\.json")


def check_destination(
    folder: Path,
    source: str,
    overwrite: bool,
    quantized: bool,
    arriving: Collection[str] = (),
    keeps_preprocessors: bool = False,
) -> None:
    """Run the checks that are possible before the slow work.

    Args:
        arriving: the new files that are known so far.
        keeps_preprocessors: whether the folder's tokenizer and processor files stay, as the save writes none.
    """
    if os.path.lexists(folder) and not folder.is_dir():
        raise NotADirectoryError(f"hf.save: {folder} is a file, not a folder")
    try:
        TemporaryFile(dir=next(each for each in (folder, *folder.parents) if each.exists())).close()
    except OSError as error:
        raise type(error)(f"hf.save: cannot write to {folder}: {error.strerror}") from None
    if not folder.exists():
        return
    roll_back_killed_saves(folder)
    if not overwrite and source and any(map(folder.samefile, _source_folders(Path(source)))):
        raise ValueError(f"hf.save: {folder} is the model's own source; {_REMEDY}")
    _check_replaceable(folder, read_manifest(folder), overwrite, quantized, arriving, keeps_preprocessors)


def outdated_files(
    folder: Path, overwrite: bool, quantized: bool, new: Manifest, keeps_preprocessors: bool
) -> list[str]:
    """Return the files to remove. The checks run again, because another program may have written there meanwhile."""
    old = read_manifest(folder)
    _check_replaceable(folder, old, overwrite, quantized, new, keeps_preprocessors)
    names = _list_files(folder, (*old, *new), keeps_preprocessors)
    ours = [name for name in names if name in old and not (folder / name).is_dir()]
    # Someone added these to the old tokenizer, and a different tokenizer would read them as its own.
    strays = [name for name in names if is_always_read(name) and name not in old]
    strays = strays if _preprocessor_entries(old) != _preprocessor_entries(new) else []
    if not overwrite:
        _refuse(folder, strays)
        return ours
    if not old:
        is_replaced = "config.json" in names or any(map(is_tokenizer_file, new))
        strays = [name for name in names if is_replaced and is_preprocessor_file(name) and not name.endswith(".py")]
    return [*ours, *strays, *_weight_files(folder), *SETTINGS_FILES, "generation_config.json"]


def _check_replaceable(
    folder: Path, old: Manifest, overwrite: bool, quantized: bool, arriving: Collection[str], keeps_preprocessors: bool
) -> None:
    config = read_json_object(folder / "config.json") if (folder / "config.json").exists() else None
    if config is not None and "model_type" not in config:
        raise FileExistsError(f"hf.save: {folder} has a config.json that is not a model's; choose another folder")
    if overwrite:
        return
    others = [name for name in _list_files(folder, (*old, *arriving), keeps_preprocessors) if name not in old]
    _refuse(
        folder,
        [
            name
            for name in others
            if name in arriving or _is_model_file(name) or (is_preprocessor_file(name) and not old)
        ],
    )
    if quantized and config and "quantization_config" not in config:
        raise FileExistsError(f"hf.save: {folder} holds floating-point weights, which would be lost; {_REMEDY}")


def _refuse(folder: Path, names: list[str]) -> None:
    if names:
        raise FileExistsError(
            f"hf.save: {folder} holds a model's files ({', '.join(names[:4])}{', ...' * (len(names) > 4)}) that "
            f"InfiniOps did not write; {_REMEDY}"
        )


def _preprocessor_entries(manifest: Manifest) -> Manifest:
    return {name: fingerprint for name, fingerprint in manifest.items() if is_preprocessor_file(name)}


def _source_folders(source: Path) -> list[Path]:
    """Return a model's folder and, if its weights are symbolic links, the folders that they point into."""
    return [
        each for each in (source, *(path.resolve().parent for path in source.glob("*.safetensors"))) if each.exists()
    ]


def _list_files(folder: Path, written: Collection[str], keeps_preprocessors: bool) -> list[str]:
    """List the folder, and the subfolders that a save writes to. Links to folders are not followed."""
    inner = {*PREPROCESSOR_FOLDERS, *(name.partition("/")[0] for name in written if "/" in name)}
    paths = list(folder.iterdir())
    paths += [each for path in paths if path.name in inner and not path.is_symlink() for each in path.rglob("*")]
    names = sorted(path.relative_to(folder).as_posix() for path in paths)
    return [name for name in names if not (keeps_preprocessors and is_preprocessor_file(name))]


def _is_model_file(name: str) -> bool:
    """Whether the file holds a model's weights or settings."""
    return bool(_OTHER_WEIGHTS.fullmatch(name) or _MODEL_FILES.fullmatch(name)) or name in (
        "config.json",
        *SETTINGS_FILES,
    )


def _weight_files(folder: Path) -> Iterator[str]:
    """Yield the weight files of the folder's checkpoint, if it has one, even if we cannot load it."""
    stems = ["model"]
    with suppress(OSError, ValueError, NotImplementedError):
        files = ModelFiles(folder)
        stems.append("gptq_model-.*")
        stems.append(re.escape(files.settings.weights_name))
    for path in folder.iterdir():
        if found := re.fullmatch(rf"(?:{'|'.join(stems)})\.safetensors(\.index\.json)?", path.name):
            yield from (path.name, *(read_index(path).values() if found[1] else ()))
