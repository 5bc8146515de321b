"""The list in config.json of the files that a save wrote, which tells them from the user's."""

import hashlib
from pathlib import Path

from ...checkpoints import read_json
from ...checkpoints.compressed_scheme import CONFIG_KEY
from .tokenizer_files import TEMPLATES_FOLDER

FILES_KEY = "infiniops_files"

Manifest = dict[str, str]
"""Each file's fingerprint, by its path inside the folder."""

_BLOCK, _BLOCKS = 4096, 1024
_RELEASED = ["config.json", "generation_config.json", "model.safetensors", "model.safetensors.index.json"]
_RELEASED += ["model-*-of-*.safetensors", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json"]
_RELEASED += ["spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"]
_RELEASED += ["special_tokens_map.json", "chat_template.jinja", "chat_template.json", f"{TEMPLATES_FOLDER}/*.jinja"]
_RELEASED += ["preprocessor_config.json", "processor_config.json"]
"""What version 0.1.0 wrote. It made no list."""


def manifest_of(new: Path) -> Manifest:
    """Of a folder that holds nothing but what a save wrote."""
    return {path.relative_to(new).as_posix(): _fingerprint(path) for path in sorted(new.rglob("*")) if path.is_file()}


def read_manifest(folder: Path) -> Manifest:
    """Empty unless the checkpoint is ours. `transformers` copies the list to what it saves, so the weights must fit."""
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    listed, settings = config.get(FILES_KEY), config.get("quantization_config")
    if not isinstance(listed, dict):
        is_ours = isinstance(settings, dict) and CONFIG_KEY in settings
        paths = [path for pattern in _RELEASED for path in folder.glob(pattern)] if is_ours else []
        return {path.relative_to(folder).as_posix(): "" for path in paths}
    weights = [path for path in folder.glob("*.safetensors") if path.name in listed and path.is_file()]
    return listed | {"config.json": ""} if all(_fingerprint(path) == listed[path.name] for path in weights) else {}


def _fingerprint(path: Path) -> str:
    """Of the size and of evenly spread blocks, as reading all the weights would take minutes."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(size // _BLOCKS, _BLOCK)):
            file.seek(offset)
            digest.update(file.read(_BLOCK))
    return digest.hexdigest()[:16]
