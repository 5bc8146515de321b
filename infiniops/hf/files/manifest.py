"""The manifest in config.json lists the files that a save wrote, so that the next save can tell them from others."""

import hashlib
from pathlib import Path

from ...config.parsers.base import CONFIG_KEY
from ...utils.settings_file import read_json_object
from .tokenizer_files import TEMPLATES_FOLDER, is_preprocessor_file

FILES_KEY = "infiniops_files"

Manifest = dict[str, str]
"""Each file's fingerprint, by its path inside the folder."""

_BLOCK, _BLOCKS = 4096, 1024
_V1_FILES = ["config.json", "generation_config.json", "model.safetensors", "model.safetensors.index.json"]
_V1_FILES += ["model-*-of-*.safetensors", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json"]
_V1_FILES += ["spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"]
_V1_FILES += ["special_tokens_map.json", "chat_template.jinja", "chat_template.json", f"{TEMPLATES_FOLDER}/*.jinja"]
_V1_FILES += ["preprocessor_config.json", "processor_config.json"]
"""The files that version 0.1.0 could write. Its checkpoints have no manifest."""


def manifest_of(new: Path) -> Manifest:
    """List a folder that holds nothing but what a save wrote."""
    return {path.relative_to(new).as_posix(): _fingerprint(path) for path in sorted(new.rglob("*")) if path.is_file()}


def read_manifest(folder: Path) -> Manifest:
    """Return an empty manifest unless InfiniOps wrote the checkpoint.

    `save_pretrained` copies the manifest to another checkpoint along with the config, so the weights must match it too.
    """
    config = read_json_object(folder / "config.json") if (folder / "config.json").exists() else {}
    listed, settings = config.get(FILES_KEY), config.get("quantization_config")
    if not isinstance(listed, dict):
        is_ours = isinstance(settings, dict) and CONFIG_KEY in settings
        paths = [path for pattern in _V1_FILES for path in folder.glob(pattern)] if is_ours else []
        return {path.relative_to(folder).as_posix(): "" for path in paths}
    weights = [path for path in folder.glob("*.safetensors") if path.name in listed and path.is_file()]
    return listed | {"config.json": ""} if all(_fingerprint(path) == listed[path.name] for path in weights) else {}


def has_foreign_preprocessors(folder: Path) -> bool:
    """Whether the folder holds a tokenizer's or a processor's file that a save did not write, or that has changed."""
    listed = read_manifest(folder) if folder.is_dir() else {}
    paths = [path for path in folder.glob("*") if path.is_file() and is_preprocessor_file(path.name)]
    return any(listed.get(path.name) != _fingerprint(path) for path in paths)


def _fingerprint(path: Path) -> str:
    """Hash the size and evenly spaced blocks, because reading all the weights would take minutes."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(size // _BLOCKS, _BLOCK)):
            file.seek(offset)
            digest.update(file.read(_BLOCK))
    return digest.hexdigest()[:16]
