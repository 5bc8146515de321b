"""Argument checks that concern a weight: what a quantizer is given, and what a linear operator is given."""

import torch
from torch import Tensor

from .checks import FLOATS, Checks, Shape
from .messages import brief

MATRIX: Shape = ("N", "K")
EXPERTS: Shape = ("E", "N", "K")


def is_group_size(size: object) -> bool:
    return type(size) is int and (size == -1 or (0 < size < 2**31 and size % 16 == 0))


def check_group_size(caller: str, group_size: int) -> None:
    if not is_group_size(group_size):
        raise ValueError(
            f"{caller}: group_size must be an int: a multiple of 16 below 2^31, such as 128, or -1 for whole rows, "
            f"got {brief(group_size)}"
        )


def check_float_weight(caller: str, weight: Tensor, *shapes: Shape, name: str = "weight") -> None:
    """Check that a weight of one of `shapes`, by default [N, K], can be quantized."""
    Checks(caller).tensor(name, weight, FLOATS, *shapes or [MATRIX])
    if weight.layout != torch.strided:
        raise TypeError(f"{caller}: {name} must be a dense tensor, got the layout {weight.layout}")
    if weight.is_meta or not weight.numel():
        return
    # A NaN or an infinity reaches one of the extremes, and these reductions need no temporary of the weight's size.
    values = weight.detach()
    if not (values.amin().float().isfinite() and values.amax().float().isfinite()):
        raise ValueError(f"{caller}: {name} must be finite in float32, got one that holds NaN or infinity")


def check_linear(
    check: Checks, input: Tensor, shape: tuple[int, ...], device: torch.device, bias: Tensor | None, out: Tensor | None
) -> tuple[Tensor, Tensor | None, tuple[int, ...]]:
    """Check a GEMM by a weight of this shape and device. Return the input as [M, K], the bias and the out shape."""
    if len(shape) != 2:
        raise ValueError(check.wrong("weight", "of shape [N, K], such as one `expert` of a stack", list(shape)))
    n, k = shape
    rows = check.rows("input", input, k)
    check.on_device("weight", device)
    bias, result_shape = check.bias(bias, n), (*input.shape[:-1], n)
    check.out(out, input.dtype, result_shape)
    return rows, bias, result_shape
