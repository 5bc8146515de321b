"""Top-k routing. A program holds one token's scores in registers, as [runs, experts of a run], and takes k maxima."""

import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Call, Plan, Routing, needs_a_block_a_row
from infiniops.formats.casts import SMALLEST_SCALE
from infiniops.ops.route import LinearRoute, Route
from infiniops.utils.arithmetic import next_power_of_two

from ..kernel import Kernel

_MOST_EXPERTS = 2**14
_UNCHOSEN = tl.constexpr(2**31 - 1)


def route(plan: Plan, call: Call[Routing], operands: Route, ids: Tensor, weights: Tensor) -> None:
    logits, bias = operands.logits, operands.bias
    runs = operands.groups if operands.top_groups < operands.groups else 1  # If all runs compete, they do not matter.
    width = call.problem.experts // runs
    _route.plan(
        plan,
        len(logits),
        *(logits, bias, ids, weights, runs, width, operands.top_groups, operands.top_k, operands.scale),
        *(*logits.stride(), 0 if bias is None else bias.stride(0)),
        SOFTMAX=operands.scoring == "softmax",
        NORMALIZE=operands.normalize,
        SMALLEST_SUM=SMALLEST_SCALE,
        RUNS=next_power_of_two(runs),
        WIDTH=next_power_of_two(width),
        num_warps=1 if call.problem.experts <= 512 else 8,
    )


def linear_route(plan: Plan, call: Call[Routing], operands: LinearRoute, ids: Tensor, weights: Tensor) -> None:
    route(plan, call, operands.with_logits(), ids, weights)


def declines(call: Call[Routing]) -> str | None:
    too_many = call.problem.experts > _MOST_EXPERTS
    return (
        f"the scores of more than {_MOST_EXPERTS} experts overflow a block" if too_many else needs_a_block_a_row(call)
    )


@Kernel
@triton.jit(
    do_not_specialize=["runs", "width", "top_runs", "top_k", "token_stride", "expert_stride", "bias_stride"],
    do_not_specialize_on_alignment=["logits", "bias"],
)
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    runs: tl.tensor,
    width: tl.tensor,
    top_runs: tl.tensor,
    top_k: tl.tensor,
    scale: tl.tensor,
    token_stride: tl.tensor,
    expert_stride: tl.tensor,
    bias_stride: tl.tensor,
    SOFTMAX: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SMALLEST_SUM: tl.constexpr,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, run, member = tl.program_id(0).to(tl.int64), tl.arange(0, RUNS), tl.arange(0, WIDTH)
    experts, competing = run[:, None] * width + member[None, :], (run < runs)[:, None] & (member < width)[None, :]
    offsets = token * token_stride + experts.to(tl.int64) * expert_stride
    values = tl.load(logits + offsets, mask=competing, other=-float("inf")).to(tl.float32)
    if SOFTMAX:
        powers = tl.exp(values - tl.max(_nan_lowest(values)))
        scores = powers / tl.sum(powers)
    else:
        scores = tl.sigmoid(values)
    keys = scores
    if bias is not None:
        keys += tl.load(bias + experts.to(tl.int64) * bias_stride, mask=competing).to(tl.float32)
    keys = tl.where(competing, _nan_lowest(keys), -float("inf"))
    if RUNS > 1:
        best = tl.max(keys, 1)
        place = tl.min(tl.where(keys == best[:, None], member[None, :], WIDTH), 1)
        second = tl.max(tl.where(member[None, :] == place[:, None], -float("inf"), keys), 1)
        run_ranks = _rank_best(_nan_lowest(best + tl.where(width > 1, second, 0.0)), run, run < runs, top_runs)
        competing &= (run_ranks < top_runs)[:, None]
    ranks = _rank_best(keys, experts, competing, top_k)
    chosen = ranks < top_k
    if NORMALIZE:
        total, smallest = tl.sum(tl.where(chosen, scores, 0.0)), tl.full((), SMALLEST_SUM, tl.float32)
        scores = tl.div_rn(scores, tl.where(total < smallest, smallest, total))
    tl.store(ids + token * top_k + ranks, experts, mask=chosen)
    tl.store(weights + token * top_k + ranks, scores * scale, mask=chosen)


@triton.jit
def _rank_best(keys: tl.tensor, indices: tl.tensor, competing: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Return the ranks of the `count` largest competing keys, with a tie going to the lower index.

    A chosen key leaves by the mask and not by becoming -inf, so keys that are -inf are still chosen only once.
    """
    ranks = tl.full(keys.shape, _UNCHOSEN, tl.int32)
    for rank in range(count):
        left = competing & (ranks == _UNCHOSEN)
        best = tl.max(tl.where(left, keys, -float("inf")))
        winner = tl.min(tl.where(left & (keys == best), indices, _UNCHOSEN))
        ranks = tl.where(left & (indices == winner), rank, ranks)
    return ranks


@triton.jit
def _nan_lowest(keys: tl.tensor) -> tl.tensor:
    return tl.where(keys == keys, keys, -float("inf"))
