"""Keeps the `transformers` config of a model with our layers from misdescribing a checkpoint.

Such a config says nothing of how any folder's tensors are stored. If it replaced a quantized checkpoint's config.json,
or stood in for it in `from_pretrained`, `transformers` would load random weights without an error. So it gets a marker
as its `quantization_config`, which sends `from_pretrained` to our quantizer, and importing this module wraps the method
that writes a config.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from ..config.checkpoint_settings import INLINE_KEYS
from ..utils.settings_file import JsonObject, read_json_object

QUANT_METHOD = "infiniops"
_KEY = "quantization_config"
_STORAGE_KEYS = (*INLINE_KEYS, "transformers_weights", "tie_word_embeddings")
"""The keys that say how the tensors beside config.json are stored, as do all that start with `infiniops_`."""

_original = PreTrainedConfig.to_json_file


def is_marker(settings: object) -> bool:
    """Whether a `quantization_config` is an `InfiniOpsConfig`, or its keys."""
    return isinstance(settings, dict) and settings.get("quant_method") == QUANT_METHOD


def mark_config(config: Any) -> None:
    """The marker has the keys of `InfiniOpsConfig()`, which loads any checkpoint as it is stored."""
    if getattr(config, _KEY, None) is None:
        setattr(config, _KEY, {"quant_method": QUANT_METHOD, "config": None})


@contextmanager
def unmarked(config: Any) -> Iterator[None]:
    """Take the markers out for a while, as they describe no checkpoint."""
    markers = [(each, vars(each).pop(_KEY)) for each in _marked_parts(config)]
    try:
        yield
    finally:
        for each, marker in markers:
            setattr(each, _KEY, marker)


def _marked_parts(config: Any) -> list[Any]:
    """Quantizing only a multimodal model's language model marks only its text config."""
    parts = [each for each in vars(config).values() if isinstance(each, PreTrainedConfig)]
    return [config] * is_marker(vars(config).get(_KEY)) + [each for part in parts for each in _marked_parts(part)]


def _with_storage_keys(new: JsonObject, stored: JsonObject) -> JsonObject:
    """Return `new` with the storage keys of `stored` in place of its own, in the sub-configs too."""
    keys = dict(new)
    for key in {*new, *stored}:
        if key in _STORAGE_KEYS or key.startswith("infiniops_"):
            keys.pop(key, None)
            keys |= {key: stored[key]} if key in stored else {}
        elif isinstance(new.get(key), dict) and isinstance(stored.get(key), dict):
            keys[key] = _with_storage_keys(new[key], stored[key])
    return keys


@wraps(_original)
def _to_json_file(config: Any, json_file_path: str | os.PathLike[str], use_diff: bool = True) -> None:
    """`save_pretrained` of a config calls this. No tensor is written, so the folder's own description of them stays."""
    if not _marked_parts(config):
        _original(config, json_file_path, use_diff)
        return
    with unmarked(config):
        keys = json.loads(config.to_json_string(use_diff))
    path = Path(json_file_path)
    if path.name == "config.json" and path.exists() and any(path.parent.glob("*.safetensors")):
        keys = _with_storage_keys(keys, read_json_object(path))
    path.write_text(json.dumps(keys, indent=2, sort_keys=True) + "\n")


PreTrainedConfig.to_json_file = _to_json_file
