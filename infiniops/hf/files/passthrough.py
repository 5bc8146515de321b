"""What passes unchanged from a checkpoint to its saved copy: tokenizer and processor files, and unused weights.

`hf.load` keeps these on the model as `infiniops_passthrough`. `hf.save` then needs neither the source, which may be
gone, nor a token for it.
"""

from contextlib import suppress
from typing import Any

import safetensors.torch
from torch import Tensor

from ...config import SETTINGS_FILES
from .model_files import ModelFiles

Passthrough = dict[str, bytes]
"""The contents of each file, by its name."""

UNUSED_WEIGHTS = "model.safetensors"
"""The entry that holds the tensors that the model's class does not load."""
CONFIG_FILES = ("config.json", *SETTINGS_FILES)


def keep_passthrough(model: Any, files: ModelFiles, unused: dict[str, Tensor]) -> None:
    """The model runs without these files, so one that cannot be fetched now is an error only when saving."""
    model.infiniops_commit, model.infiniops_subfolder = files.commit, files.subfolder
    with suppress(OSError):
        model.infiniops_passthrough = read_passthrough(files, unused)


def read_passthrough(files: ModelFiles, unused: dict[str, Tensor]) -> Passthrough:
    """The config files are included, because the unused weights may be quantized."""
    paths = files.preprocessor_files() | {name: path for name in CONFIG_FILES if (path := files.find(name))}
    tensors = {UNUSED_WEIGHTS: safetensors.torch.save(unused)} if unused else {}
    return {name: path.read_bytes() for name, path in paths.items()} | tensors
