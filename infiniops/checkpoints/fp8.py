"""`quant_method: "fp8"`, as DeepSeek, Qwen, vLLM, transformers and GPTQModel write it."""

import re

import torch

from ..config import QuantizationConfig
from ..formats.block_scales import count_blocks
from ..nn import LinearFP8
from ..utils.checks import FP8
from .format import Keys, names, require, require_blocks, whole, word
from .layer_rules import FormatWithRules
from .stored_layer import ONE_ELEMENT, StoredLayer

_E4M3 = ["e4m3", "e4m3fn", "float8_e4m3", "float8_e4m3fn"]


class NativeFP8(FormatWithRules):
    def __init__(self, keys: Keys) -> None:
        super().__init__(keys, names(keys, "modules_to_not_convert", "ignored_layers"))

    def _config_of(self, keys: Keys) -> QuantizationConfig:
        require("bits", whole(keys, "bits", default=8), [8])
        for name in ("fmt", "format", "checkpoint_format"):
            if re.search(r"e\dm\d", value := word(keys, name, default="")):  # Other values name no number type.
                require(name, value, _E4M3)
        require("scale_fmt", word(keys, "scale_fmt", default="float"), ["float", "ue8m0"])
        require("weight_scale_method", method := _method(keys), ["tensor", "row", "block"])
        if method == "block":
            require_blocks(keys, "weight_block_size")
        require("weight_scale_semantics", _semantics(keys), ["multiplier", "inverse"])
        activations = word(keys, "activation_scheme", default="dynamic")
        require("activation_scheme", activations, ["dynamic", "static"])
        if _semantics(keys) == "inverse":  # No writer says whether an input's scale would be inverse too.
            require("with inverse scales, activation_scheme", activations, ["dynamic"])
        return QuantizationConfig("fp8_block" if method == "block" else "fp8")

    def _read(self, layer: StoredLayer, keys: Keys, config: QuantizationConfig) -> LinearFP8:
        n, k = layer.shape
        codes, part = layer.take("weight", (FP8,), (n, k)), layer.spelling("weight_scale_inv", "weight_scale", "scale")
        if (
            word(keys, "scale_fmt", default="") == "ue8m0"
            and part in layer
            and layer.tensors[part].dtype == torch.uint8
        ):
            layer.tensors[part] = layer.tensors[part].view(torch.float8_e8m0fnu)
        shapes = {"tensor": ONE_ELEMENT, "row": ((n,), (n, 1)), "block": ((count_blocks(n), count_blocks(k)),)}
        # Whatever the tensor's name, only the settings tell whether it multiplies or divides.
        scale = layer.take_weight_scale(part, 448, *shapes[_method(keys)], inverse=_semantics(keys) == "inverse")
        input_scale = None
        if word(keys, "activation_scheme", default="") == "static":
            input_scale = layer.take_input_scale(layer.spelling("input_scale", "activation_scale"))
        else:
            layer.drop_input_scale()
        return LinearFP8.from_codes(codes, scale, input_scale=input_scale)


def _method(keys: Keys) -> str:
    """What a scale covers. Only GPTQModel writes `weight_scale_semantics`, and its default is the row."""
    unblocked = "row" if keys.get("weight_scale_semantics") else "tensor"
    return word(keys, "weight_scale_method", default="block" if keys.get("weight_block_size") else unblocked)


def _semantics(keys: Keys) -> str:
    """Only GPTQModel writes `weight_scale_method`, and its default is to divide."""
    return word(keys, "weight_scale_semantics", default="inverse" if keys.get("weight_scale_method") else "multiplier")
