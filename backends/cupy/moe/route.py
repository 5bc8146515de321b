"""The launcher of route.cu: top-k routing."""

from torch import Tensor

from infiniops.backend import Call, Plan, Routing
from infiniops.formats.casts import SMALLEST_SCALE
from infiniops.ops.route import Route
from infiniops.utils.arithmetic import ceil_div

from ..jit.arguments import dtype_of, view
from ..jit.kernel import cached_kernel

_WARPS = 4


def declines_route(call: Call[Routing]) -> str | None:
    return "a warp's registers hold the scores of at most 1024 experts" if call.problem.experts > 1024 else None


def route(plan: Plan, call: Call[Routing], operands: Route, ids: Tensor, weights: Tensor) -> None:
    cached_kernel(
        *("moe/route", call.device, 32 * _WARPS),
        Logit=call.dtype,
        Bias=dtype_of(operands.bias),
        EXPERTS=call.problem.experts,
        GROUPS=1 if operands.top_groups == operands.groups else operands.groups,
        SOFTMAX=operands.scoring == "softmax",
        WARPS=_WARPS,
    ).plan(
        plan,
        ceil_div(len(ids), _WARPS),
        *(*view(operands.logits), *view(operands.bias), ids, weights),
        *(len(ids), operands.top_k, operands.top_groups, int(operands.normalize)),
        floats=(operands.scale, SMALLEST_SCALE),
    )
