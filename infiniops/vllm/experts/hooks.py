"""Putting our kernel and our router into vLLM's MoE layers, which have no list of kernel classes to join.

vLLM's method still creates and loads the parameters. Its runner still does the gate's GEMM, the shared experts and the
all-reduce, all inside an operator that its compiler does not trace.
"""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor

from ...backend import Routing
from ...ops.route import SCORINGS, route
from .. import record
from ..eligibility import backends_decline
from ..interfaces import FusedTopKRouter, UnquantizedMoEMethod
from .kernel import InfiniOpsMoEKernel


class _OnOurKernel:
    """Overrides all that a MoE method derives from its choice among vLLM's kernels."""

    kernel: InfiniOpsMoEKernel
    route: Callable[..., tuple[Tensor, Tensor]] | None = None
    """The layer's routing, if that is ours too. The warm-up calls it."""
    is_monolithic = skip_forward_padding = has_unpadded_output = supports_eplb = False
    topk_indices_dtype = torch.int32

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *rest: Any, **named: Any
    ) -> tuple[int, int]:
        return hidden_size, self.kernel.padded(intermediate_size_per_partition)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.kernel.process_weights_after_loading(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Without one, DeepGEMM's warm-up skips the layer."""

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        """Without one, vLLM 0.26 does not wrap the method in a modular kernel."""

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Any,
    ) -> Tensor:
        """The shared experts are passed only for kernels that overlap them with an all-to-all."""
        return self.kernel.apply(layer, x, topk_weights, topk_ids)


@cache
def _on_our_kernel(kind: type) -> type:
    """The subclass keeps the name, by which vLLM's weight loader tells the formats apart."""
    return type(kind.__name__, (_OnOurKernel, kind), {})


def offering_experts(get_method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the step in which a layer gets its method. It comes before vLLM pads the sizes for its own kernel."""

    @wraps(get_method)
    def get(layer: Any, *arguments: Any, **named: Any) -> Any:
        method = get_method(layer, *arguments, **named)
        if isinstance(method, UnquantizedMoEMethod) or not InfiniOpsMoEKernel.can_implement((layer, method))[0]:
            return method
        ours: Any = object.__new__(_on_our_kernel(method.__class__))
        vars(ours).update(vars(method), kernel=InfiniOpsMoEKernel(layer, method), experts_cls=None)
        record.decided((layer.layer_name, ours.kernel.reader.scheme))
        return ours

    return get


def use_our_router(runner: Any) -> None:
    """Replace vLLM's plain top-k with `route`, whose launch overlaps with its neighbours'. Other routers stay."""
    router, config = runner.router, runner.moe_config
    if type(router) is not FusedTopKRouter or router.scoring_func not in SCORINGS:
        return
    if not backends_decline("route", config.router_logits_dtype, Routing(config.num_experts, router.top_k)):
        router._compute_routing = runner.routed_experts.quant_method.route = partial(_route, router)


def _route(router: Any, hidden_states: Tensor, logits: Tensor, *rest: Any, **named: Any) -> tuple[Tensor, Tensor]:
    ids, weights = route(logits, router.top_k, scoring=router.scoring_func, normalize=bool(router.renormalize))
    return weights, ids
