"""`quant_method: "fp8"`, as DeepSeek, Qwen, vLLM and transformers write it."""

import torch

from ..config import QuantizationConfig
from ..nn import LinearFP8
from ..ops.block_scales import BLOCK, count_blocks
from ..ops.checks import FP8
from .format import Format, Keys, names, require, setting, skip_list
from .stored_layer import ONE_ELEMENT, StoredLayer


class NativeFP8(Format):
    def __init__(self, keys: Keys) -> None:
        blocks, activations = keys.get("weight_block_size"), setting(keys, "activation_scheme", default="dynamic")
        scale_format = setting(keys, "scale_fmt", default="float")
        require("weight_block_size", blocks, [[BLOCK, BLOCK], None])
        require("activation_scheme", activations.lower(), ["dynamic", "static"])
        require("fmt", setting(keys, "fmt", default="e4m3"), ["e4m3"])
        require("scale_fmt", scale_format, ["float", "ue8m0"])
        self._static, self._exponents = activations.lower() == "static", scale_format == "ue8m0"
        skipped = names(keys, "modules_to_not_convert", "ignored_layers")
        self.config = QuantizationConfig("fp8_block" if blocks else "fp8", ignore=skip_list(skipped))

    def read(self, layer: StoredLayer) -> LinearFP8:
        n, k = layer.shape
        codes, part = layer.take("weight", (FP8,), (n, k)), layer.spelling("weight_scale_inv", "weight_scale", "scale")
        if self._exponents and part in layer and layer.tensors[part].dtype == torch.uint8:
            layer.tensors[part] = layer.tensors[part].view(torch.float8_e8m0fnu)
        shapes = ((count_blocks(n), count_blocks(k)),) if self.config.scheme == "fp8_block" else ONE_ELEMENT
        scale = layer.take_scale(part, *shapes)  # A multiplier, whatever its name.
        static = layer.take_input_scale(layer.spelling("input_scale", "activation_scale")) if self._static else None
        if not self._static:
            layer.drop_input_scale()
        return LinearFP8.from_codes(codes, scale, input_scale=static)
