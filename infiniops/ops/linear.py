"""The linear layer for a weight of any format."""

from torch import Tensor

from ..backend import QuantizedWeight
from ..formats.eight_bit import EightBitWeight
from ..formats.w4 import W4Weight
from ..runtime.operator import operator
from ..utils.checks import Checks
from .linear_8bit import linear_fp8, linear_w8a8i8
from .linear_w4 import linear_w4


@operator
def linear(input: Tensor, weight: QuantizedWeight, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`input @ weight.dequantize().T + bias` in the input's dtype. The input is quantized if the scheme says so.

    Args:
        input: [..., K].
        weight: [N, K], of any scheme; `weight.prepack()` is the fastest.
        bias: [N].
        out: [..., N], to fill and return.
    """
    check = Checks("linear")
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(check.wrong("weight", "a QuantizedWeight, as from quantize_weight", type(weight).__name__))
    if len(weight.shape) != 2:
        raise ValueError(check.wrong("weight", "of shape [N, K], such as one `expert` of a stack", list(weight.shape)))
    n, k = weight.shape
    check.rows("input", input, k)
    check.on_device("weight", weight.device)
    check.bias(bias, n)
    check.out(out, input.dtype, (*input.shape[:-1], n))
    if isinstance(weight, W4Weight):
        return linear_w4(input, weight, bias, out, activation="int8" if weight.scheme == "w4a8" else None)
    assert isinstance(weight, EightBitWeight)
    return (linear_w8a8i8 if weight.scheme == "w8a8" else linear_fp8)(input, weight.packed, weight.scale, bias, out)
