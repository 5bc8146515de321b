"""Reads the tensors of AutoAWQ's GEMM format."""

from ..config import LayerScheme
from ..formats.nibbles import word_of
from ..formats.w4 import W4Weight
from ..nn import QuantizedLinear
from .stored_layer import INT32, StoredLayer, count_groups


def read_awq(layer: StoredLayer, scheme: LayerScheme) -> QuantizedLinear:
    (n, k), group_size = layer.shape, scheme.group_size
    if group_size and group_size < k and k % group_size:
        raise ValueError(f"group_size = {group_size} does not divide the {k} inputs, as AWQ's must")
    qweight = layer.take("qweight", INT32, (k, n // 8))
    scales = layer.take_weight_scale("scales", 15, (count_groups(k, group_size), n))
    qzeros = layer.take("qzeros", INT32, (len(scales), n // 8))
    if scheme.symmetric and (qzeros != word_of(8, 4)).any():
        raise ValueError(f"{layer.name}.qzeros is not all 8, but the config says that it is symmetric")
    return QuantizedLinear.from_weight(W4Weight.from_awq(qweight, qzeros, scales))
