"""GemLite's Triton kernels."""

from typing import Any

import torch
from gemlite import DType, GemLiteLinear, core, helper
from torch import Tensor

from ..problems.gemm_8bit import Gemm8Bit, Linear8Bit
from ..problems.gemm_w4 import ZERO_POINT, GemmW4
from ..problems.problem import Entry


def enter(problem: GemmW4 | Gemm8Bit) -> Entry | list[Entry]:
    if isinstance(problem, GemmW4):
        # One zero point for the whole weight saves reads, and one for each group allows a fused multiply-add.
        forms: dict[str, Tensor | int] = {"one zero point": ZERO_POINT, "zero points": problem.weight.zeros.bfloat16()}
        return [_w4(problem, zeros)._replace(note=name) for name, zeros in forms.items()]
    packer = helper.A8W8_dynamic(problem.device, torch.bfloat16, fp8=problem.scheme == "fp8" and problem.weight.dtype)
    layer = packer.from_weights(problem.weight, scales=problem.weight_scale)
    return _whole_layer(layer, problem.x) if isinstance(problem, Linear8Bit) else _gemm_alone(layer, problem)


def _w4(problem: GemmW4, zeros: Tensor | int) -> Entry:
    layer = GemLiteLinear(4, problem.weight.group_size, problem.k, problem.n, DType.BF16, DType.BF16)
    return _whole_layer(layer.pack(problem.codes(), problem.weight.scales.bfloat16(), zeros), problem.x)


def _whole_layer(layer: Any, x: Tensor) -> Entry:
    settings = layer.get_meta_args()
    operands = tuple(tensor.data for tensor in layer.get_tensor_args())
    return Entry(lambda *tensors: core.forward_functional(x, None, list(tensors), settings), operands)


def _gemm_alone(layer: Any, problem: Gemm8Bit) -> Entry:
    """A layer always quantizes its input, so its kernel is called here with the arguments that it would get."""
    a, scale_a, _ = problem.tokens
    kernel = core.GEMLITE_TRITON_MAPPING[core.get_matmul_type(problem.m, layer.W_nbits)]
    settings, no_zeros = layer.get_meta_args()[1:-1], layer.zeros.data
    tuning_key = 100 * layer.input_dtype.value + layer.W_nbits

    def multiply(weight: Tensor, scale: Tensor) -> Any:
        scale_b = scale[:, None].T
        return kernel.forward(a, weight.T, scale_b, no_zeros, scale_a, *settings, True, tuning_key, meta_scale=0.0)

    return Entry(multiply, (problem.weight, problem.weight_scale))
