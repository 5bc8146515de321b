"""Decode attention over sequences cut into equal parts, so that a small batch still fills a GPU.

The count never depends on the lengths: each program finds its own part on the device, and a captured graph stays right
as they change. A row is one head of one query token. Over some keys, its softmax is `(sums, maximum, total)`: the
highest logit, and the sums of the values and of 1, each weighted by `exp(logit - maximum)`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Attention, Call, Plan
from infiniops.ops.attention_decode import AttentionDecode
from infiniops.utils.arithmetic import ceil_div, next_power_of_two

from .kernel import Kernel

ROWS = tl.constexpr(16)
"""How many of the rows that share a KV head one program takes."""

_MOST_PARTS = tl.constexpr(64)
_PROGRAMS_PER_SM = 4


class Splits(NamedTuple):
    programs: int
    parts: int
    softmaxes: Tensor
    """float32 [rows, parts, D + 2]. With one part it is empty, and the programs write the result themselves."""


def plan_splits(plan: Plan, call: Call[Attention], operands: AttentionDecode) -> Splits:
    """As many parts as the GPU can hold at once."""
    (heads, kv_heads, head_dim), batch = call.problem, len(operands.query)
    blocks = batch * kv_heads * ceil_div(operands.tokens * heads // kv_heads, ROWS.value)
    parts = min(max(_PROGRAMS_PER_SM * call.device.sm_count // blocks, 1), _MOST_PARTS.value)
    rows = batch * operands.tokens * heads if parts > 1 else 0
    softmaxes = plan.workspace(operands.query.new_empty((rows, parts, head_dim + 2), dtype=torch.float32))
    return Splits(blocks * parts, parts, softmaxes)


def merge_parts(plan: Plan, splits: Splits, out: Tensor, lse: Tensor | None, v_factor: float) -> None:
    rows, head_dim = len(splits.softmaxes), out.shape[-1]
    if rows:
        width = next_power_of_two(head_dim)
        _merge_parts.plan(plan, rows, splits.softmaxes, out, lse, splits.parts, head_dim, v_factor, WIDTH=width)


@triton.jit
def store_part(softmaxes: tl.tensor, softmax: tl.tuple, wanted: tl.tensor, head_dim: tl.tensor) -> None:
    """`softmaxes` points to each row's own place."""
    sums, maximum, total = softmax
    d = tl.arange(0, sums.shape[1])[None, :]
    tl.store(softmaxes + d, sums, mask=wanted & (d < head_dim))
    tl.store(softmaxes + head_dim, maximum, mask=wanted)
    tl.store(softmaxes + head_dim + 1, total, mask=wanted)


@triton.jit
def store_result(
    out: tl.tensor,
    lse: tl.tensor,
    rows: tl.tensor,
    softmax: tl.tuple,
    wanted: tl.tensor,
    head_dim: tl.tensor,
    v_factor: tl.tensor,
) -> None:
    sums, maximum, total = softmax
    d = tl.arange(0, sums.shape[1])[None, :]
    result = sums / tl.where(total == 0, 1.0, total) * v_factor
    tl.store(out + rows * head_dim + d, result.to(out.dtype.element_ty), mask=wanted & (d < head_dim))
    if lse is not None:
        tl.store(lse + rows, maximum + tl.log(total), mask=wanted)


@Kernel
@triton.jit(do_not_specialize=["parts"], do_not_specialize_on_alignment=["out", "lse"])
def _merge_parts(
    softmaxes: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    parts: tl.tensor,
    head_dim: tl.tensor,
    v_factor: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row, part, d = tl.program_id(0).to(tl.int64), tl.arange(0, _MOST_PARTS)[:, None], tl.arange(0, WIDTH)[None, :]
    softmaxes += (row * parts + part) * (head_dim + 2)
    sums = tl.load(softmaxes + d, mask=(part < parts) & (d < head_dim), other=0.0)
    maxima = tl.load(softmaxes + head_dim, mask=part < parts, other=float("-inf"))
    totals = tl.load(softmaxes + head_dim + 1, mask=part < parts, other=0.0)
    maximum = tl.max(maxima, 0, keep_dims=True)
    weights = tl.exp(maxima - maximum)
    softmax = (tl.sum(weights * sums, 0, keep_dims=True), maximum, tl.sum(weights * totals, 0, keep_dims=True))
    store_result(out, lse, tl.full((1, 1), row, tl.int64), softmax, tl.full((1, 1), 1, tl.int1), head_dim, v_factor)
