"""Chooses the kernel for a call of either attention operator."""

from collections.abc import Callable
from typing import Any

import torch

from infiniops.backend import GENERAL, TUNED, WIDE_HEADS, Attention, Call, Plan

from .decode import attention_decode
from .hopper.flash_attention import flash_attention
from .ragged import MOST_POSITIONS
from .simt import simt_attention


def attention(plan: Plan, call: Call[Attention], *operands_and_outputs: Any) -> None:
    _launcher(call)(plan, call, *operands_and_outputs)


def rank_attention(call: Call[Attention]) -> int:
    """Triton's kernel is faster than the one without tensor cores."""
    return GENERAL - 1 if _launcher(call) is simt_attention else TUNED


def declines_attention(call: Call[Attention]) -> str | None:
    too_many = _launcher(call) is not attention_decode and call.rows * call.problem.heads > MOST_POSITIONS
    return "tokens times heads must not exceed 2^30, as rows are counted in 32 bits" if too_many else None


def _launcher(call: Call[Attention]) -> Callable[..., None]:
    if call.operator == "attention_decode" and not call.options & WIDE_HEADS:
        return attention_decode
    return flash_attention if call.device.has_wgmma and call.dtype != torch.float32 else simt_attention
