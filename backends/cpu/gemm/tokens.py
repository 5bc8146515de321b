"""Packing a GEMM's tokens: in the weight's operand type and order of inputs, a chunk of inputs at a time.

Floats that meet byte operands become 23-bit integers, scaled by a power of two for each chunk, and are split into three
planes of bytes. That is as fine as float32's own rounding of the chunk's sum. The sums are then exact integers, so a
zero point comes off exactly, even where the tokens have a mean.
"""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.formats.casts import SMALLEST_SCALE
from infiniops.utils.arithmetic import ceil_div

from ..jit.floats import absolute, reciprocal, to_integer
from ..jit.kernel import Kernel, Task
from ..jit.vectors import (
    F32,
    I32,
    Pointer,
    Value,
    Variable,
    as_value,
    clamp,
    constant,
    loop,
    maximum,
    minimum,
    vectors_of,
    when,
    where,
)
from ..jit.views import View
from ..rows import absmax
from .panel_layout import STEP
from .tiling import Tiling
from .weights import Weight


class Tokens(NamedTuple):
    """The rows `(values - zero_points) * scales`."""

    values: Tensor
    """[M, K], in floating point or as 8-bit codes."""
    scales: Tensor | None = None
    """The codes' scales, [M] or [M, blocks]."""
    zero_points: Tensor | None = None

    @property
    def are_int8(self) -> bool:
        """A code less its zero point may outgrow int8, so such tokens count as floats."""
        return self.values.dtype == torch.int8 and self.zero_points is None


class Routes(NamedTuple):
    """How the rows of a GEMM belong to a stack of experts: each expert's rows are together, in the experts' order."""

    counts: Tensor | None = None
    """Each expert's number of rows. Rows past the last expert's are left as they are."""
    experts: Tensor | None = None
    """Each row's expert, or -1."""
    tokens: Tensor | None = None
    """The token that each row takes, if not its own."""


def pack_tokens(plan: Plan, call: Call, x: Tokens, weight: Weight, tiling: Tiling, routes: Routes, rows: int) -> Tensor:
    """Return int32 [chunk, token, word]. A tile may read past the last token, so there are spare ones."""
    (values, scales, zero_points), k = x, weight.k
    shape = ceil_div(k, tiling.chunk), rows + tiling.tokens, tiling.token_words
    packed = plan.workspace(values.new_empty(shape, dtype=torch.int32))
    scales = scales if scales is None or scales.ndim == 2 else scales.unsqueeze(1)
    tensors = values, scales, zero_points, weight.order, routes.experts, routes.tokens, packed
    _pack(
        *(plan, call, *tensors, k),
        units=rows,
        work=rows * k,
        buffer=max(k + tiling.chunk, values.shape[1]),
        tiling=tiling,
    )
    return packed


@Kernel
def _pack(
    task: Task,
    x: View,
    scales: View,
    zero_points: View,
    order: View,
    experts: View,
    tokens: View,
    packed: View,
    k: Value,
    *,
    tiling: Tiling,
) -> None:
    row, unordered, chunk = task.buffer(), task.buffer(), tiling.chunk
    for m in task.share(packed.shape[-2] - tiling.tokens):
        with when((expert := experts.integer(m)) >= 0):
            token = tokens.integer(m, absent=m)
            for column in loop(k & -STEP, packed.shape[-3] * chunk, STEP):
                row[column] = constant(0, F32, STEP)
            x.read(Pointer.at(where(order.given, unordered.address, row.address), F32), x.shape[-1], token, 0)
            for column in loop(0, where(order.given, k, 0)):
                source = order.integer(expert, column)
                row[column] = where(source < 0, 0, unordered[clamp(source, 0, x.shape[-1] - 1)])
            zero_point = zero_points.integer(token).to(F32)
            for column in loop(0, where(zero_points.given, k, 0)):
                row[column] = row[column] - zero_point
            for index in loop(0, packed.shape[-3]):
                inputs, place = row + index * chunk, packed.pointer(I32, index, m, 0)
                scale = Variable(_scale_to_integers(inputs, chunk) if tiling.planes > 1 else 1.0)
                with when(scales.given):
                    scale.value *= scales.pointer(F32, token, minimum(index, scales.shape[-1] - 1))[0]
                _store_rows(inputs, scale.value, place, tiling)


def _scale_to_integers(inputs: Pointer, count: int) -> Value:
    """Divide the inputs by their scale, in place, and return it.

    A NaN among them makes the scale NaN. An infinity makes it infinite, and itself becomes 1 or -1 among zeros.
    """
    largest = absmax(inputs, as_value(count))
    power_of_two = (largest.view(I32) & 0x7F800000).view(F32)
    scale = maximum(power_of_two * 2.0**-21, SMALLEST_SCALE)
    inverse = reciprocal(scale)
    for k in vectors_of(count):
        x = inputs.load(k)
        inputs[k] = where(absolute(x) < inf, x * inverse, clamp(x, -1, 1))
    return where(largest > 0, scale, largest)


def _store_rows(inputs: Pointer, scale: Value, place: Pointer, tiling: Tiling) -> None:
    """Store a row for each plane, the lowest first. Its operands are in the order in which the format decodes them."""
    operand, word = tiling.format.operand, 32 // tiling.format.code_bits
    order = sorted(range(STEP), key=lambda k: (k // word, k % tiling.format.operands_per_word))
    rows = [(place + plane * tiling.row_words, Variable(constant(0, I32, STEP))) for plane in range(tiling.planes)]
    for k in loop(0, tiling.chunk, STEP):
        values = inputs.load(k, STEP).shuffle(order)
        if operand == F32:
            place.view(F32)[k] = values
            continue
        rest = to_integer(values)
        for row, total in rows:
            row.view(operand)[k] = digits = rest.to(operand)
            total.value += digits.to(I32)
            rest = (rest + 128) >> 8  # The bytes are signed, so the rest is rounded.
    for row, total in rows:
        row.view(F32)[tiling.operand_words], row[tiling.operand_words + 1] = scale, total.value.sum()
