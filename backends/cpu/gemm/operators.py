"""The GEMM operators, each as a description of its tokens and its weight for the one kernel."""

from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.ops.grouped_scaled_mm import GroupedScaledMM
from infiniops.ops.linear import Linear
from infiniops.ops.linear_8bit import Linear8Bit
from infiniops.ops.linear_w4 import LinearW4A16
from infiniops.ops.quantize import Quantize
from infiniops.ops.scaled_mm import ScaledMM

from ..jit.kernel import Kernel, Task
from ..jit.vectors import F32, Variable, clamp, loop, vectors_of, zeros
from ..jit.views import View
from ..quantize import quantize
from .frame import multiply
from .tokens import Routes, Tokens
from .weights import describe_weight, eight_bit_weight


def scaled_mm(plan: Plan, call: Call, operands: ScaledMM, out: Tensor) -> None:
    tokens = Tokens(operands.a, operands.scale_a, operands.zero_point_a)
    scales = operands.scale_b.T if operands.blocked else operands.scale_b
    weight = eight_bit_weight(operands.b.T, scales)
    multiply(plan, call, tokens, weight, operands.bias, out)


def grouped_scaled_mm(plan: Plan, call: Call, operands: GroupedScaledMM, out: Tensor) -> None:
    _clear_spare_rows(plan, call, operands.m_sizes, out, units=1, work=0, buffer=out.shape[1])
    if len(operands.m_sizes):
        scales = operands.scale_b.mT if operands.scale_b.ndim == 3 else operands.scale_b
        weight = eight_bit_weight(operands.b.mT, scales)
        multiply(plan, call, Tokens(operands.a, operands.scale_a), weight, None, out, Routes(operands.m_sizes))


def linear_8bit(plan: Plan, call: Call, operands: Linear8Bit, out: Tensor) -> None:
    tokens = Tokens(*operands.quantization().plan(plan, call, quantize))
    weight = eight_bit_weight(operands.weight, operands.weight_scale)
    multiply(plan, call, tokens, weight, operands.bias, out)


def linear_w4(plan: Plan, call: Call, operands: LinearW4A16, out: Tensor) -> None:
    x = operands.input
    tokens = Tokens(*Quantize(x).plan(plan, call, quantize)) if operands.activation else Tokens(x)
    multiply(plan, call, tokens, describe_weight(operands.weight), operands.bias, out)


def linear(plan: Plan, call: Call, operands: Linear, out: Tensor) -> None:
    multiply(plan, call, Tokens(operands.input), describe_weight(operands.weight), operands.bias, out)


@Kernel
def _clear_spare_rows(task: Task, counts: View, out: View) -> None:
    (m, n), row, used = out.shape[-2:], task.buffer(), Variable(0)
    for group in loop(0, counts.shape[-1]):
        used.value += clamp(counts.integer(group), 0, m)
    for column in vectors_of(n):
        row[column] = zeros(F32)
    for spare in loop(used.value, m):
        out.write(row, n, spare, 0)
