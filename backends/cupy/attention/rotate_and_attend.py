"""The launcher of rotate_and_attend.cu. A call that it declines runs as separate operators."""

import torch
from torch import Tensor

from infiniops.backend import Attention, Call, Plan
from infiniops.ops.rotate_and_attend import RotateAndAttend

from ..elementwise.rotate_and_cache import rotation_fields, rotation_settings
from .decode import DecodeKernel, plan_decode


def rotate_and_attend(plan: Plan, call: Call[Attention], operands: RotateAndAttend, out: Tensor) -> None:
    rotation, rotated = operands.rotation, plan.workspace(torch.empty_like(out))
    fields = rotation_fields(rotation, rotated)
    kernel = DecodeKernel("attention/rotate_and_attend", fields, rotation_settings(rotation, rotated))
    plan_decode(plan, call, operands.attention(rotated), out, None, kernel)


def declines(call: Call[Attention]) -> str | None:
    """With more sequences a query tile has few warps, and each would hold many heads."""
    return None if call.rows * call.problem.kv_heads <= 2 * call.device.sm_count else "only a few sequences are fused"
