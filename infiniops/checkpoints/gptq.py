"""Reads the tensors of AutoGPTQ, GPTQModel and auto-round."""

from ..config import LayerScheme
from ..formats.nibbles import word_of
from ..formats.schemes import INTEGER_FORMATS
from ..nn import QuantizedLinear
from ..utils.arithmetic import ceil_div
from ..utils.checks import INDICES
from .stored_layer import INT32, StoredLayer, count_groups

_ZERO_OFFSETS = {"gptq": -1, "gptq_v2": 0}
"""What each version adds to a zero point when it stores it."""


def read_gptq(layer: StoredLayer, scheme: LayerScheme) -> QuantizedLinear:
    (n, k), group_size, g_idx = layer.shape, scheme.group_size, None
    kind = INTEGER_FORMATS[scheme.name]
    bits, per_word = kind.bits, 32 // kind.bits
    qweight = layer.take("qweight", INT32, (ceil_div(k, per_word), n))
    scales = layer.take_weight_scale("scales", 2**bits - 1, (count_groups(k, group_size), n))
    qzeros = layer.take("qzeros", INT32, (len(scales), ceil_div(n, per_word)))
    if "g_idx" in layer or (scheme.act_order and len(scales) > 1):
        g_idx = layer.take("g_idx", INDICES, (k,))
    for version, offset in _ZERO_OFFSETS.items():
        if version != scheme.layout and scheme.symmetric and (qzeros == word_of(2 ** (bits - 1) + offset, bits)).all():
            raise ValueError(f"{layer.name}.qzeros is in checkpoint_format {version}, not {scheme.layout}")
    v2 = scheme.layout == "gptq_v2"
    weight = kind.from_gptq(qweight, qzeros, scales, g_idx, v2=v2, group_size=group_size)
    return QuantizedLinear.from_weight(weight)
