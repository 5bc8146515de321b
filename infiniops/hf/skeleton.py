"""A model's architecture with no weights, which tells what a checkpoint's tensors are."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from ..nn.convert import is_swappable
from ..spelling import brief
from .files import ModelFiles


@contextmanager
def reading(what: str) -> Iterator[None]:
    """`transformers` and its parsers raise many types, at great length. Keep one type, and the first sentences."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot read {what}: {shorten(f'{type(error).__name__}: {error}', 250)}") from error


def read_skeleton(files: ModelFiles) -> "Skeleton":
    """`AutoConfig` mends the configs of some architectures, but only those that it reads from a file."""
    keys = files.settings.model
    if str(kind := keys.get("model_type")) not in CONFIG_MAPPING:
        raise ValueError(
            f"{files.source}: the installed transformers does not know config.json's model_type, {brief(kind)}, and a "
            "model's custom code is never run"
        )
    with reading(f"the config of {files.source}"), TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(keys))
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = files.source
        return Skeleton(config)


class Skeleton:
    def __init__(self, config: Any) -> None:
        self.stated_dtype = config.dtype
        with torch.device("meta"):
            self.model = AutoModelForCausalLM.from_config(
                deepcopy(config), dtype=torch.float32, trust_remote_code=False
            )
        self.state = self.model.state_dict()
        self.linears = linear_shapes(self.model)
        changes = get_model_conversion_mapping(self.model)
        self._renamings = [change for change in changes if isinstance(change, WeightRenaming)]
        self._converters = [change for change in changes if isinstance(change, WeightConverter)]

    def place(self, key: str) -> tuple[str, bool]:
        """The model's name for a stored tensor, and whether it is loaded as it is, not stacked or split."""
        if key in self.state:
            return key, True
        prefix = self.model.base_model_prefix
        name, converter = rename_source_key(key, self._renamings, self._converters, prefix, self.state)
        return name, converter is None


def linear_shapes(model: nn.Module) -> dict[str, tuple[int, int]]:
    """N and K of each layer that one of ours can stand in for."""
    shapes = {}
    for name, module in model.named_modules():
        parent = model.get_submodule(name.rpartition(".")[0])
        if isinstance(module, Conv1D):
            shapes[name] = (module.nf, module.nx)
        elif isinstance(module, nn.Linear) and (is_swappable(module, parent) or _is_falcon(module)):
            shapes[name] = (module.out_features, module.in_features)
    return shapes


def turn_into_linear(model: nn.Module, name: str) -> None:
    """GPT-2's `Conv1D` is a linear layer that stores its weight transposed."""
    module: Any = model.get_submodule(name)
    if isinstance(module, Conv1D) or _is_falcon(module):
        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta").eval()
        linear.weight, linear.bias = nn.Parameter(weight), module.bias
        model.set_submodule(name, linear)


def _is_falcon(module: nn.Module) -> bool:
    """Its layer has a forward of its own, only to add the bias in a separate step."""
    return type(module).__name__ == "FalconLinear"
