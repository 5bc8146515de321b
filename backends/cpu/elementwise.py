"""The RMS norm with its residual addition, and the gate of an MLP."""

import math

from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.ops.add_rms_norm import AddRMSNorm
from infiniops.ops.moe import GPT_OSS_ALPHA, GPT_OSS_LIMIT
from infiniops.ops.silu_mul import SiluMul

from .jit.floats import sigmoid
from .jit.kernel import Kernel, Task
from .jit.vectors import Value, clamp, minimum, vectors_of, when
from .jit.views import View
from .rows import rms_norm


def add_rms_norm(plan: Plan, call: Call, operands: AddRMSNorm, normed: Tensor, total: Tensor | None = None) -> None:
    (m, k), tensors = normed.shape, (operands.residual, operands.addend, operands.weight, normed, total)
    _add_rms_norm(plan, call, *tensors, float(operands.eps), units=m, work=m * k, buffer=k)


def silu_mul(plan: Plan, call: Call, operands: SiluMul, out: Tensor) -> None:
    apply_gating(plan, call, operands.gate, operands.up, "silu", out)


def apply_gating(plan: Plan, call: Call, gate: Tensor, up: Tensor, gating: str, out: Tensor) -> None:
    m, n = out.shape
    _gate(plan, call, gate, up, out, units=m, work=m * n, buffer=n, gating=gating)


@Kernel
def _add_rms_norm(
    task: Task, residual: View, addend: View, weight: View, normed: View, total: View, eps: Value
) -> None:
    (m, k), row, other, weights = residual.shape[-2:], task.buffer(), task.buffer(), task.buffer()
    weight.read(weights, k, 0)
    for token in task.share(m):
        residual.read(row, k, token, 0)
        with when(addend.given):
            addend.read(other, k, token, 0)
            for column in vectors_of(k):
                row[column] = row.load(column) + other.load(column)
            total.write(row, k, token, 0)
            total.read(row, k, token, 0)  # The norm sees the total as it was rounded.
        rms_norm(row, k, weights, eps)
        normed.write(row, k, token, 0)


@Kernel
def _gate(task: Task, gate: View, up: View, out: View, *, gating: str) -> None:
    (m, n), gates, ups = out.shape[-2:], task.buffer(), task.buffer()
    for token in task.share(m):
        gate.read(gates, n, token, 0)
        up.read(ups, n, token, 0)
        for column in vectors_of(n):
            gates[column] = _gated(gates.load(column), ups.load(column), gating)
        out.write(gates, n, token, 0)


def _gated(gate: Value, up: Value, gating: str) -> Value:
    if gating == "silu":
        return gate * sigmoid(gate) * up
    if gating == "gelu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2x).
        return gate * sigmoid(gate * (gate * gate * 0.044715 + 1) * math.sqrt(8 / math.pi)) * up
    gate = minimum(gate, GPT_OSS_LIMIT)
    return gate * sigmoid(gate * GPT_OSS_ALPHA) * (clamp(up, -GPT_OSS_LIMIT, GPT_OSS_LIMIT) + 1)
