"""`save_pretrained` of a model with our layers, which is `hf.save` under the arguments of `transformers`."""

import os
from pathlib import Path
from typing import Any

from ...utils.paths import expand_path
from ..files.manifest import has_foreign_preprocessors
from .save_model import save

_FIXED = {
    "state_dict": (None, "the model's own layers are written; load the state into it first"),
    "push_to_hub": (False, "call model.push_to_hub, or upload the folder"),
    "token": (None, "nothing is uploaded"),
    "variant": (None, "a folder holds one checkpoint; choose another folder"),
    "save_original_format": (True, "the tensors get the names that the architecture is published with"),
    "distributed_checkpoint": (False, "the model is not distributed"),
    "safe_serialization": (True, "only safetensors are written"),
}
"""The arguments that can have only one value, and the reason for each."""


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *,
    max_shard_size: int | str | None = None,
    save_peft_format: bool = True,
    overwrite: bool = False,
    tokenizer: Any = None,
    portable: bool = True,
    **others: Any,
) -> None:
    """Programs save the tokenizer to the same folder, before the model or after it, so one that is there stays.

    `save_peft_format` concerns only adapters, which `transformers` writes itself.
    """
    for name, value in others.items():
        if name not in _FIXED:
            raise TypeError(f"save_pretrained of a model with InfiniOps' layers has no argument {name!r}")
        if value is not _FIXED[name][0]:
            raise NotImplementedError(
                f"save_pretrained of a model with InfiniOps' layers takes only {name}={_FIXED[name][0]}: "
                f"{_FIXED[name][1]}"
            )
    if not is_main_process:
        return
    folder = Path(expand_path("save_pretrained: save_directory", save_directory))
    if tokenizer is None and not overwrite and has_foreign_preprocessors(folder):
        tokenizer = False
    save(model, folder, overwrite=overwrite, tokenizer=tokenizer, portable=portable, max_shard_size=max_shard_size)
