"""Reads the tensors of AutoGPTQ and GPTQModel."""

from ..config import LayerScheme
from ..formats.w4 import W4Weight
from ..nn import QuantizedLinear
from ..utils.arithmetic import ceil_div
from ..utils.checks import INDICES
from .stored_layer import INT32, PACKED_EIGHTS, StoredLayer, count_groups

_SYMMETRIC_QZEROS = {"gptq": 0x77777777, "gptq_v2": PACKED_EIGHTS}
"""The `qzeros` of a symmetric layer in each version. Version 1 stores each zero point minus one."""


def read_gptq(layer: StoredLayer, scheme: LayerScheme) -> QuantizedLinear:
    (n, k), group_size, g_idx = layer.shape, scheme.group_size, None
    qweight = layer.take("qweight", INT32, (ceil_div(k, 8), n))
    scales = layer.take_weight_scale("scales", 15, (count_groups(k, group_size), n))
    qzeros = layer.take("qzeros", INT32, (len(scales), ceil_div(n, 8)))
    if "g_idx" in layer or (scheme.act_order and len(scales) > 1):
        g_idx = layer.take("g_idx", INDICES, (k,))
    for version, expected in _SYMMETRIC_QZEROS.items():
        if version != scheme.layout and scheme.symmetric and (qzeros == expected).all():
            raise ValueError(f"{layer.name}.qzeros is in checkpoint_format {version}, not {scheme.layout}")
    v2 = scheme.layout == "gptq_v2"
    weight = W4Weight.from_gptq(qweight, qzeros, scales, g_idx, v2=v2, group_size=group_size)
    return QuantizedLinear.from_weight(weight)
