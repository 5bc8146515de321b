"""A model's architecture with no weights, which tells what a checkpoint's tensors are."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from ...checkpoints.format import Keys
from ...quantization.convert import is_swappable
from ...utils.messages import brief
from ..files.manifest import FILES_KEY
from ..files.model_files import ModelFiles
from .model_classes import config_for, configs_of, model_class

_DERIVED = re.compile(
    r"\.((q|k|v|kv|prob)_(scale|zero_point)|[kv]_proj\.output_(scale|zero_point)"  # Our caches find their own scales.
    r"|input_scale_ub|(attn|attention)\.(bias|masked_bias|causal_mask)|rotary_emb\.inv_freq)$"  # The config has these.
)
_PREDICTION_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


@contextmanager
def reading(what: str) -> Iterator[None]:
    """`transformers` and its parsers raise many types, at great length. Keep one type, and the first sentences."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot read {what}: {shorten(f'{type(error).__name__}: {error}', 250)}") from error


def read_meta_model(files: ModelFiles) -> "MetaModel":
    """`AutoConfig` mends the configs of some architectures, but only those that it reads from a file."""
    keys = {key: value for key, value in files.settings.model.items() if key != FILES_KEY}
    if str(kind := keys.get("model_type")) not in CONFIG_MAPPING:
        raise ValueError(
            f"{files.source}: the installed transformers does not know config.json's model_type, {brief(kind)}, and a "
            "model's custom code is never run"
        )
    with reading(f"the config.json of {files.source}"), _blaming_key(keys), TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(keys))
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = files.source
        return MetaModel(config, model_class(config))


@contextmanager
def _blaming_key(keys: Keys) -> Iterator[None]:
    """`transformers` looks names such as an activation's up in tables, and its error gives only the value."""
    try:
        yield
    except KeyError as error:
        if error.args and (places := list(_places_of(error.args[0], keys))):
            raise ValueError(f"{' or '.join(places)} is {error}, which transformers does not know") from error
        raise


def _places_of(wanted: object, keys: Keys, prefix: str = "") -> Iterator[str]:
    for key, value in keys.items():
        if isinstance(value, dict):
            yield from _places_of(wanted, value, f"{prefix}{key}.")
        elif wanted in (value if isinstance(value, list) else [value]):
            yield prefix + key


class MetaModel:
    def __init__(self, config: Any, kind: Any) -> None:
        self.config, self.stated_dtype = config, config.dtype or config.get_text_config(decoder=True).dtype
        with torch.device("meta"):
            self.model = kind._from_config(config_for(kind, deepcopy(config)), dtype=torch.float32)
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

    def first_rearranged(self, layers: Iterable[str]) -> str | None:
        """One whose weight is published joined with others, split or permuted, which its codes and scales cannot be."""
        reverse = [converter.reverse_transform() for converter in self._converters]
        return next((name for name in layers if rename_source_key(f"{name}.weight", [], reverse)[1]), None)

    def linear_name(self, owner: str) -> str | None:
        """The model's name for a stored linear layer."""
        name, as_it_is = self.place(f"{owner}.weight")
        return name.removesuffix(".weight") if as_it_is and name.removesuffix(".weight") in self.linears else None

    def is_derived(self, key: str) -> bool:
        """Whether a stored tensor has no place because the model works its values out."""
        return _DERIVED.search(key) is not None and self.place(key)[0] not in self.state

    def leaves_unloaded(self, key: str) -> bool:
        """Whether a stored tensor is of a part that the class lacks, such as layers that predict further tokens."""
        owner = key.rpartition(".")[0]
        return not (self.place(key)[0] in self.state or self.is_derived(key) or self.linear_name(owner))

    def predicts_further_tokens(self, key: str) -> bool:
        """DeepSeek and GLM number such layers after the model's own."""
        text, found = self.config.get_text_config(decoder=True), re.search(r"(?:^|\.)layers\.(\d+)\.", key)
        extra = max(getattr(each, name, 0) or 0 for each in configs_of(self.config) for name in _PREDICTION_LAYERS)
        return bool(found and extra and 0 <= int(found[1]) - text.num_hidden_layers < extra)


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
