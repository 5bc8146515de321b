"""Quantizing tokens to int8 or fp8."""

import torch
from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.formats.casts import LARGEST_CODE, SMALLEST_SCALE
from infiniops.ops.quantize import Quantize

from .jit.floats import is_nan, larger_magnitude, narrow, rounded
from .jit.kernel import Kernel, Task
from .jit.vectors import F32, I32, Value, Variable, clamp, loop, maximum, minimum, vectors_of, where, zeros
from .jit.views import View
from .rows import absmax, divide


def quantize(
    plan: Plan, call: Call, operands: Quantize, q: Tensor, scale: Tensor, zero_point: Tensor | None = None
) -> None:
    x, (m, k) = operands.x, q.shape
    if zero_point is not None:
        _asymmetric(plan, call, x, q, scale, zero_point, units=m, work=m * k, buffer=k)
        return
    constants = operands.block or max(k, 1), LARGEST_CODE[q.dtype], q.dtype == torch.int8
    _symmetric(plan, call, x, operands.scale, q, scale.view(-1), *constants, units=m, work=m * k, buffer=k)


@Kernel
def _symmetric(
    task: Task, x: View, given: View, q: View, scales: View, width: Value, largest: Value, lacks_nan: Value
) -> None:
    """Each `width` columns share a scale. `given` and `scales` are flat."""
    (m, k), row = x.shape[-2:], task.buffer()
    blocks = scales.shape[-1] // m
    for token in task.share(m):
        x.read(row, k, token, 0)
        for block in loop(0, blocks):
            part, count = row + block * width, clamp(k - block * width, 0, width)
            found = maximum(absmax(part, count) / largest, SMALLEST_SCALE)
            scale = given.number(token * blocks + block, absent=found)
            divide(part, count, scale)
            scales.pointer(F32, token * blocks + block)[0] = where(is_nan(found) & (lacks_nan > 0), found, scale)
        q.write(row, k, token, 0)


@Kernel
def _asymmetric(task: Task, x: View, q: View, scales: View, zero_points: View) -> None:
    (m, k), row = x.shape[-2:], task.buffer()
    for token in task.share(m):
        x.read(row, k, token, 0)
        highest, lowest = Variable(zeros(F32)), Variable(zeros(F32))
        for column in vectors_of(k):
            highest.value = larger_magnitude(highest.value, maximum(row.load(column), 0))
            lowest.value = larger_magnitude(lowest.value, minimum(row.load(column), 0))
        above, below = (each.value.reduce(larger_magnitude) for each in (highest, lowest))
        scale = maximum(above / 255 + below / 255, SMALLEST_SCALE)
        zero_point = narrow(rounded(below / scale) - 128, torch.int8).to(I32)
        for column in vectors_of(k):
            row[column] = rounded(row.load(column) / scale) + zero_point.to(F32)
        q.write(row, k, token, 0)
        scales.pointer(F32, token)[0], zero_points.pointer(I32, token)[0] = scale, zero_point
