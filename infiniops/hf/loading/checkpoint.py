"""Matches a checkpoint's tensors with a model's, and refuses a checkpoint that does not fit."""

import re
from contextlib import suppress
from typing import Any

from torch import Tensor

from ...checkpoints import StoredLayer, check_layers
from ...checkpoints.fp4 import restore_mxfp4
from ...checkpoints.stored_experts import StoredExperts
from ...checkpoints.stored_layer import is_quantized_part, parts_by_module
from ...utils.checks import FLOATS
from ..architecture.meta_model import MetaModel
from ..architecture.model_classes import head_name
from ..files import ModelFiles
from .experts import take_experts
from .internals import LoadingReport


class Checkpoint:
    """The memory-mapped tensors, sorted by what becomes of them."""

    stored: dict[str, StoredLayer]
    """The quantized layers, by their names in the model."""
    experts: dict[str, StoredExperts]
    """The experts, quantized or not, by the names of their modules in the model."""
    is_quantized: bool
    mapped: dict[str, Tensor]
    """The float weight of each linear layer that `transformers` need not convert or tie."""
    unused: dict[str, Tensor]
    """The tensors of parts that the model's class lacks, by their stored names."""
    ties: dict[str, str]
    """The float tensors for `transformers` to tie, as in `all_tied_weights_keys`."""

    def __init__(self, files: ModelFiles, tensors: dict[str, Tensor], meta: MetaModel) -> None:
        self._source, self._meta = files.source, meta
        tensors = {key: tensor for key, tensor in tensors.items() if not _can_be_dropped(meta, key, tensor)}
        self.experts = take_experts(files.source, meta, tensors)
        self.unused = {key: tensor for key, tensor in tensors.items() if meta.is_unused(key)}
        for key in filter(meta.is_multi_token_prediction, self.unused):
            del tensors[key]
        for name in files.settings.parser.dequantized if files.settings.parser else ():
            restore_mxfp4(tensors, name)
        self.stored = _take_quantized(files.source, meta, tensors)
        layers = [*self.stored.values(), *(layer for each in self.experts.values() for layer in each.quantized_layers)]
        self.is_quantized = bool(layers)
        if layers and files.settings.parser is None:
            layer = layers[0]
            raise NotImplementedError(
                f"{files.source} is already quantized, by its tensors {layer.name}.{{{', '.join(layer.tensors)}}}, but "
                "has no settings that say how: no quantization_config in config.json, and no quantize_config.json"
            )
        check_layers(files.settings, layers)
        tied = {*meta.model.all_tied_weights_keys, *meta.model.all_tied_weights_keys.values()}
        self.mapped, self._names = {}, set[str]()
        for key, tensor in tensors.items():
            name, unconverted = meta.model_key(key)
            self._names.add(name)
            if unconverted and name in meta.state:
                _check_tensor(files.source, key, tensor, meta.state[name])
                if name.removesuffix(".weight") in meta.linears and name not in tied:
                    self.mapped[name.removesuffix(".weight")] = tensor
        self.ties = self._resolve_ties()
        for name in (*self.ties, *self.ties.values()):  # An untied config of version 0.1.0 did not show these.
            self.mapped.pop(name.removesuffix(".weight"), None)

    def drop_known(self, report: LoadingReport) -> None:
        """Keep `transformers` from reporting the tensors that we read or drop ourselves as unexpected."""
        report.unexpected_keys &= self._names - self._meta.state.keys()

    def check_loaded(self, report: LoadingReport) -> None:
        """`transformers` only logs a missing or stray tensor, and version 5.17 checks no shape under a quantizer."""
        source, model, wanted = self._source, self._meta.model, self._meta.state
        if missing := sorted(report.missing_keys):
            raise ValueError(f"{source} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
        shapes = {name: tensor.shape for name, tensor in model.state_dict().items() if name in wanted}
        for name, shape in sorted((shapes | {name: shape for name, shape, _ in report.mismatched_keys}).items()):
            if shape != wanted[name].shape:
                raise ValueError(f"{name} in {source} is {list(shape)}, but its config says {list(wanted[name].shape)}")
        for name in sorted(report.unexpected_keys):
            if not _is_inside_model(model, name):
                continue
            if re.search(r"\.(act|gelu)\w*\.scales$", name):
                raise NotImplementedError(f"{source}: AWQ's scaled activations ({name}) are not supported")
            raise ValueError(f"{source} holds {name}, for which its config leaves no place in {type(model).__name__}")

    def _resolve_ties(self) -> dict[str, str]:
        """Give a quantized layer that is stored once to each layer tied to it, and return the other ties.

        A quantized head cannot be tied to the embeddings. Untying it also unties all else, such as Zamba's blocks, so
        only a tensor that is stored once is then shared.
        """
        model, stored = self._meta.model, self.stored
        ties, is_untied = model.all_tied_weights_keys, head_name(model) in stored
        if is_untied and not ties:  # Version 0.1.0 wrote an untied config, but each shared tensor only once.
            model.config.tie_word_embeddings = True
            with suppress(ValueError):  # The architecture's patterns may match nothing.
                ties = model.get_expanded_tied_weights_keys(all_submodels=True)
            model.config.tie_word_embeddings = False
        floats = {}
        for pair in ties.items():
            layers = [name.removesuffix(".weight") for name in pair]
            if layer := next(filter(None, map(stored.get, layers)), None):
                for name in layers:  # Absent embeddings stay absent, and are reported as missing.
                    if name in self._meta.linears and f"{name}.weight" not in self._names:
                        stored.setdefault(name, layer)
            elif not (is_untied and self._names.issuperset(pair)):
                floats[pair[0]] = pair[1]
        return floats


def _can_be_dropped(meta: MetaModel, key: str, tensor: Tensor) -> bool:
    is_bias = key.endswith(".bias") and meta.linear_name(key.removesuffix(".bias"))
    if is_bias and meta.model_key(key)[0] not in meta.state:
        return not tensor.any()  # AutoGPTQ gives every layer a bias.
    return meta.is_derived(key)


def _take_quantized(source: str, meta: MetaModel, tensors: dict[str, Tensor]) -> dict[str, StoredLayer]:
    stored = {}
    for module, parts in parts_by_module(tensors).items():
        quantized_parts = [part for part in parts if is_quantized_part(part, tensors[f"{module}.{part}".lstrip(".")])]
        if quantized_parts and (name := meta.linear_name(module)):
            taken = {part: tensors.pop(f"{module}.{part}") for part in parts if part != "bias"}
            kind = type(meta.model.get_submodule(name)).__name__
            stored[name] = StoredLayer(module, name, kind, meta.linears[name], taken)
        elif meta.model_key(f"{module}.weight")[0] in meta.state and any(
            part == "weight" or meta.model_key(f"{module}.{part}")[0] not in meta.state for part in quantized_parts
        ):
            raise NotImplementedError(
                f"{source}: {module} is quantized, but is not a linear layer of {type(meta.model).__name__}; "
                "quantized embeddings, and experts in this arrangement, are not supported"
            )
    return stored


def _check_tensor(source: str, key: str, tensor: Tensor, wanted: Tensor) -> None:
    if tensor.shape != wanted.shape:
        raise ValueError(f"{key} in {source} is {list(tensor.shape)}, but its config says {list(wanted.shape)}")
    if wanted.is_floating_point() and tensor.dtype not in FLOATS:
        raise ValueError(f"{key} in {source} is {tensor.dtype}, but must be in floating point of 16 bits or more")


def _is_inside_model(model: Any, name: str) -> bool:
    """Whether a tensor belongs to a part that the model has, unlike another task's head."""
    first = name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
    return first in dict(model.named_children()) | dict(model.base_model.named_children())
