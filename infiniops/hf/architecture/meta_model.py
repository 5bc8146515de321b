"""Builds a model on the meta device, with no weights, to tell where each of a checkpoint's tensors belongs."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import RLock
from typing import Any, Self

import torch
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ...checkpoints.stored_experts import DOWN, GATE, UP, ExpertKey
from ...quantization.experts import form_of
from ...utils.messages import brief
from ...utils.settings_file import JsonObject
from ..errors import errors_from_reading
from ..files import ModelFiles
from ..files.manifest import FILES_KEY
from .linear_layers import linear_shapes
from .model_classes import config_for, configs_of, model_class

BUILD_LOCK = RLock()
"""Held while `transformers` builds or loads a model. Meanwhile it replaces `tie_weights`, PyTorch's initializers and
the default dtype for the whole process, and two threads would each restore the other's replacements."""

_DERIVED = re.compile(
    r"\.((q|k|v|kv|prob)_(scale|zero_point)|[kv]_proj\.output_(scale|zero_point)"
    r"|input_scale_ub|(attn|attention)\.(bias|masked_bias|causal_mask)|rotary_emb\.inv_freq)$"
)
"""Stored tensors that we do not need: our KV caches compute their own scales, and the config gives the others."""
_PREDICTION_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def read_meta_model(files: ModelFiles) -> "MetaModel":
    """The config goes through a temporary file, because `AutoConfig` repairs some configs only when it reads them."""
    keys = {key: value for key, value in files.settings.model_config.items() if key != FILES_KEY}
    if str(kind := keys.get("model_type")) not in CONFIG_MAPPING:
        raise ValueError(
            f"{files.source}: the installed transformers does not know config.json's model_type, {brief(kind)}, and a "
            "model's custom code is never run"
        )
    with (
        errors_from_reading(f"the config.json of {files.source}"),
        _naming_unknown_key(keys),
        TemporaryDirectory() as folder,
    ):
        Path(folder, "config.json").write_text(json.dumps(keys))
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = files.source
        return MetaModel.build(config, model_class(config))


@contextmanager
def _naming_unknown_key(keys: JsonObject) -> Iterator[None]:
    """Name the config's key when `transformers` does not know its value, such as an activation."""
    try:
        yield
    except KeyError as error:
        if error.args and (places := list(_keys_with_value(error.args[0], keys))):
            raise ValueError(f"{' or '.join(places)} is {error}, which transformers does not know") from error
        raise


def _keys_with_value(wanted: object, keys: JsonObject, prefix: str = "") -> Iterator[str]:
    for key, value in keys.items():
        if isinstance(value, dict):
            yield from _keys_with_value(wanted, value, f"{prefix}{key}.")
        elif wanted in (value if isinstance(value, list) else [value]):
            yield prefix + key


class MetaModel:
    """A model without weights, and the renamings and conversions that `transformers` applies when it loads one."""

    def __init__(self, model: Any, conversions: Sequence[object], config: Any) -> None:
        """`config` is the checkpoint's, of which a text-only model has only a part."""
        self.model, self.config = model, config
        self.state = model.state_dict()
        self.linears = linear_shapes(model)
        self.experts = {name: form for name, module in model.named_modules() if (form := form_of(module))}
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]

    @classmethod
    def build(cls, config: Any, kind: Any) -> Self:
        with BUILD_LOCK, torch.device("meta"):
            model = kind._from_config(config_for(kind, deepcopy(config)), dtype=torch.float32)
        return cls(model, get_model_conversion_mapping(model), config)

    def model_key(self, key: str) -> tuple[str, bool]:
        """Return the model's name for a stored tensor, and whether it loads unconverted: not stacked or split."""
        if key in self.state:
            return key, True
        prefix = self.model.base_model_prefix
        name, converter = rename_source_key(key, self._renamings, self._converters, prefix, self.state)
        return name, converter is None

    def first_converted(self, layers: Iterable[str]) -> str | None:
        """Find a layer whose weight is stored concatenated, split or permuted, which its codes and scales cannot be."""
        reverse = [converter.reverse_transform() for converter in self._converters]
        return next((name for name in layers if rename_source_key(f"{name}.weight", [], reverse)[1]), None)

    def linear_name(self, module: str) -> str | None:
        """Return the model's name for a stored module, or None if it is not a linear layer."""
        name, unconverted = self.model_key(f"{module}.weight")
        return name.removesuffix(".weight") if unconverted and name.removesuffix(".weight") in self.linears else None

    def expert_key(self, key: str) -> ExpertKey | None:
        """Parse the name of one of the experts' tensors. The result has the model's name for their module."""
        if not self.experts or not (found := ExpertKey.parse(self._renamed(key, self._renamings))):
            return None
        module = self._renamed(f"{found.module}.{DOWN}", []).removesuffix(f".{DOWN}")
        return found._replace(module=module) if module in self.experts else None

    def projection_names(self) -> tuple[str, str, str]:
        """Return what the architecture's published checkpoints call an expert's gate, up and down."""
        return ("w1", "w3", "w2") if self.stacks_experts("w3") else (GATE, UP, DOWN)

    def stacks_experts(self, projection: str = "") -> bool:
        """Whether `transformers` stacks experts that are stored one by one, with a layer of this name if given."""
        return any(f"experts.*.{projection}" in each for rule in self._converters for each in rule.source_patterns)

    def _renamed(self, key: str, renamings: list[Any]) -> str:
        return (
            key
            if key in self.state
            else rename_source_key(key, renamings, [], self.model.base_model_prefix, self.state)[0]
        )

    def is_derived(self, key: str) -> bool:
        """Whether a stored tensor is not loaded because the model computes its values."""
        return _DERIVED.search(key) is not None and self.model_key(key)[0] not in self.state

    def is_unused(self, key: str) -> bool:
        """Whether a stored tensor belongs to a part that the class lacks, such as multi-token prediction layers."""
        module = key.rpartition(".")[0]
        is_loaded = self.expert_key(key) or self.model_key(key)[0] in self.state or self.linear_name(module)
        return not (is_loaded or self.is_derived(key))

    def is_multi_token_prediction(self, key: str) -> bool:
        """DeepSeek and GLM number their multi-token prediction layers after the model's own."""
        text, found = self.config.get_text_config(decoder=True), re.search(r"(?:^|\.)layers\.(\d+)\.", key)
        extra = max(getattr(each, name, 0) or 0 for each in configs_of(self.config) for name in _PREDICTION_LAYERS)
        return bool(found and extra and 0 <= int(found[1]) - text.num_hidden_layers < extra)
