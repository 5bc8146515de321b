"""The input of a pre-norm block, whose residual addition and norm are fused into its first GEMM where possible."""

from functools import cached_property
from typing import Any

from torch import Tensor, nn

from ...backend import QuantizedWeight
from ...nn.functional import add_rms_norm, add_rms_norm_linear, silu_mul
from ...nn.quantized_linear import QuantizedLinear, layer_class


class BlockInput:
    """The RMS norm of `residual + update`, [tokens, hidden], which is not computed before the block asks for it."""

    total: Tensor
    """The new residual stream. It is there once the block has used its input."""

    def __init__(self, norm: Any, residual: Tensor, update: Tensor | None) -> None:
        self._residual, self._update, self._weight, self._eps = residual, update, norm.weight, norm.variance_epsilon

    @cached_property
    def normed(self) -> Tensor:
        normed, self.total = add_rms_norm(self._residual, self._update, self._weight, eps=self._eps)
        return normed

    def through(self, layer: Any, gated: bool = False) -> Tensor:
        """Return a linear layer's result or, if `gated`, the `silu_mul` of its two halves."""
        weight = _weight_to_fuse(layer, self._residual)
        if weight is None or self._update is None or hasattr(self, "total"):
            result: Tensor = layer(self.normed)
            return silu_mul(*result.chunk(2, dim=1)) if gated else result
        operands = self._residual, self._update, self._weight, weight, layer.bias
        result, self.total = add_rms_norm_linear(*operands, eps=self._eps, gated=gated)
        return result


def _weight_to_fuse(layer: Any, x: Tensor) -> QuantizedWeight | Tensor | None:
    """Return the layer's weight, if the layer does nothing but multiply by it and add its bias."""
    if type(layer) is nn.Linear:
        plain = type(layer.weight) in (Tensor, nn.Parameter) and layer.weight.dtype == x.dtype
        return layer.weight if plain else None
    stock = isinstance(layer, QuantizedLinear) and type(layer) is layer_class(layer.scheme)
    return layer.quantized_weight if stock and layer.is_plain_linear else None
