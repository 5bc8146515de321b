"""The launchers of top-k routing: route.cu, and linear_route.cu, which also computes the logits."""

from torch import Tensor

from infiniops.backend import Call, Plan, Routing
from infiniops.formats.casts import SMALLEST_SCALE
from infiniops.ops.route import LinearRoute, Route, TopK
from infiniops.utils.arithmetic import ceil_div, next_power_of_two

from ..jit.arguments import copy_bytes, dtype_of, view
from ..jit.compiler import Setting
from ..jit.kernel import Field, cached_kernel

_ROUTE_WARPS, _GEMM_WARPS, _CLUSTER = 4, 16, 8
_MOST_FUSED_ROWS, _MOST_FUSED_EXPERTS, _MOST_FUSED_BYTES = 256, 512, 5 * 2**19
"""Every cluster of the fused kernel reads the whole router. Beyond these sizes, PyTorch's GEMM is faster."""
_ROWS_PER_WARP = 64


def declines_route(call: Call[Routing]) -> str | None:
    return "a warp's registers hold the scores of at most 1024 experts" if call.problem.experts > 1024 else None


def route(plan: Plan, call: Call[Routing], operands: Route, ids: Tensor, weights: Tensor) -> None:
    settings = {"Logit": call.dtype, "ROUTING_WARPS": _ROUTE_WARPS, **_settings(call, operands)}
    cached_kernel("moe/route", call.device, 32 * _ROUTE_WARPS, **settings).plan(
        plan,
        ceil_div(len(ids), _ROUTE_WARPS),
        *(*view(operands.logits), *_fields(operands, ids, weights)),
        floats=(operands.scale, SMALLEST_SCALE),
    )


def linear_route(plan: Plan, call: Call[Routing], operands: LinearRoute, ids: Tensor, weights: Tensor) -> None:
    if not _can_fuse(call, operands):
        route(plan, call, operands.with_logits(), ids, weights)
        return
    x, rows = operands.input, 16 * ceil_div(call.problem.experts, 16)
    routing_warps = min(ceil_div(call.rows, _ROWS_PER_WARP), _MOST_FUSED_EXPERTS // next_power_of_two(rows))
    row_warps = min(next_power_of_two(rows // 16), _GEMM_WARPS)
    k_warps, tokens = _GEMM_WARPS // row_warps, _CLUSTER * routing_warps
    shared_bytes = 4 * tokens * (k_warps * (rows + 4) + rows) + 16
    cached_kernel(
        *("moe/linear_route", call.device, 32 * _GEMM_WARPS, shared_bytes, _CLUSTER),
        **_settings(call, operands),
        In=call.dtype,
        ROUTING_WARPS=routing_warps,
        ROW_WARPS=row_warps,
        K_WARPS=k_warps,
        CLUSTER=_CLUSTER,
    ).plan(
        plan,
        _CLUSTER * ceil_div(len(x), tokens),
        *(*view(x), *view(operands.router), *view(operands.router_bias), x.shape[1], *_fields(operands, ids, weights)),
        floats=(operands.scale, SMALLEST_SCALE),
    )


def _can_fuse(call: Call[Routing], operands: LinearRoute) -> bool:
    x, router = operands.input, operands.router
    small = call.rows <= _MOST_FUSED_ROWS and call.problem.experts <= _MOST_FUSED_EXPERTS
    small = small and 0 < router.nbytes * ceil_div(call.rows, 128) <= _MOST_FUSED_BYTES
    return call.device.has_clusters and small and x.itemsize == 2 and copy_bytes(x) == copy_bytes(router) == 16


def _settings(call: Call[Routing], top_k: TopK) -> dict[str, Setting]:
    return {
        "Bias": dtype_of(top_k.bias),
        "EXPERTS": call.problem.experts,
        "GROUPS": 1 if top_k.top_groups == top_k.groups else top_k.groups,
        "SOFTMAX": top_k.scoring == "softmax",
    }


def _fields(top_k: TopK, ids: Tensor, weights: Tensor) -> tuple[Field, ...]:
    """Return the integers and pointers of a `Routing` (moe/top_k.cuh)."""
    return *view(top_k.bias), ids, weights, len(ids), top_k.top_k, top_k.top_groups, int(top_k.normalize)
