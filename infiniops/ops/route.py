"""The router of a mixture of experts: top-k selection over the scores of each token."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backend import PLAIN, Routing
from ..runtime.operands import Operands
from ..runtime.operator import Operator, operator
from ..utils.checks import ACTIVATIONS, Checks

SCORINGS = ("softmax", "sigmoid")


@operator
def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    normalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Choose each token's experts. Return their int32 ids and float32 weights, both [T, top_k] with the best first.

    A tie goes to the lower index, and a NaN ranks as -inf, so a token's ids are always distinct and in range.

    Args:
        logits: [T, E].
        top_k: how many experts each token gets.
        scoring: "softmax" or "sigmoid", which turns the logits into scores in float32.
        normalize: divide the chosen scores by their sum.
        bias: [E], added to the scores for choosing only.
        groups: the number of equal runs that the experts form. A run scores the sum of its two best.
        top_groups: how many of the best runs compete.
        scale: multiplies the weights.
    """
    check = Checks("route")
    check.tensor("logits", logits, ACTIVATIONS, ("T", "E"))
    settings = _checked(check, logits.shape[1], top_k, scoring, normalize, bias, groups, top_groups, scale)
    ids, weights = _ROUTE(*settings, logits)
    return ids, weights


@operator
def linear_route(
    input: Tensor,
    router: Tensor,
    top_k: int,
    *,
    router_bias: Tensor | None = None,
    scoring: str = "softmax",
    normalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`route` on the logits `input @ router.T + router_bias`, which are rounded to the input's dtype.

    Args:
        input: [T, H].
        router: [E, H], of the input's dtype.
        router_bias: [E], of the input's dtype. The other arguments are those of `route`.
    """
    check = Checks("linear_route")
    check.tensor("input", input, ACTIVATIONS, ("T", "H"))
    check.tensor("router", router, (input.dtype,), ("E", input.shape[1]))
    if router_bias is not None:
        check.tensor("router_bias", router_bias, (input.dtype,), (router.shape[0],))
    settings = _checked(check, router.shape[0], top_k, scoring, normalize, bias, groups, top_groups, scale)
    ids, weights = _LINEAR_ROUTE(*settings, input, router, router_bias)
    return ids, weights


def _checked(
    check: Checks,
    experts: int,
    top_k: int,
    scoring: str,
    normalize: bool,
    bias: Tensor | None,
    groups: int,
    top_groups: int,
    scale: float,
) -> tuple[Any, ...]:
    """Return the fields of a `TopK`."""
    top_k, groups = check.integer("top_k", top_k), check.integer("groups", groups)
    top_groups, scale = check.integer("top_groups", top_groups), check.number("scale", scale)
    if groups < 1 or experts % groups:
        raise ValueError(check.wrong("groups", f"a divisor of the {experts} experts", groups))
    if not 1 <= top_groups <= groups:
        raise ValueError(check.wrong("top_groups", f"from 1 to groups={groups}", top_groups))
    competing = experts // groups * top_groups
    if not 1 <= top_k <= competing:
        raise ValueError(check.wrong("top_k", f"from 1 to the {competing} experts that compete", top_k))
    if scoring not in SCORINGS:
        raise ValueError(check.wrong("scoring", " or ".join(map(repr, SCORINGS)), repr(scoring)))
    if not isinstance(normalize, bool):
        raise TypeError(check.wrong("normalize", "True or False", type(normalize).__name__))
    if not -math.inf < scale < math.inf:
        raise ValueError(check.wrong("scale", "finite", scale))
    return top_k, scoring, normalize, check.bias(bias, experts), groups, top_groups, scale


@dataclass(slots=True)
class TopK(Operands):
    """The settings of both operators, whose outputs are the ids and the weights.

    Experts and runs are ranked with NaN taken as -inf. An expert of a losing run is never chosen, even over one that
    ranks as -inf. The weights keep any NaN, and `normalize` clamps its divisor to the smallest normal float32.
    """

    top_k: int
    scoring: str
    normalize: bool
    bias: Tensor | None
    """[E], of any of the activations' dtypes."""
    groups: int
    """A run of one expert scores what that expert does."""
    top_groups: int
    scale: float

    def allocate(self) -> tuple[Tensor, ...]:
        tokens = self.describe()[0]
        return tuple(
            tokens.new_empty((tokens.shape[0], self.top_k), dtype=each) for each in (torch.int32, torch.float32)
        )


@dataclass(slots=True)
class Route(TopK):
    logits: Tensor
    """[T, E]."""

    def describe(self) -> tuple[Tensor, Routing, str]:
        return self.logits, Routing(self.logits.shape[1], self.top_k), PLAIN


@dataclass(slots=True)
class LinearRoute(TopK):
    input: Tensor
    router: Tensor
    router_bias: Tensor | None

    def describe(self) -> tuple[Tensor, Routing, str]:
        return self.input, Routing(self.router.shape[0], self.top_k), PLAIN

    def with_logits(self) -> Route:
        """Compute the logits with PyTorch's GEMM, for a backend that has no fused kernel for this call."""
        with torch.autocast(self.input.device.type, enabled=False):
            logits = torch.nn.functional.linear(self.input, self.router, self.router_bias)
        settings = self.top_k, self.scoring, self.normalize, self.bias, self.groups, self.top_groups, self.scale
        return Route(*settings, logits)


_TOP_K = "SymInt top_k, str scoring, bool normalize, Tensor? bias, SymInt groups, SymInt top_groups, float scale"
_ROUTE = Operator("route", Route, f"{_TOP_K}, Tensor logits", results=2)
_LINEAR_ROUTE = Operator(
    "linear_route", LinearRoute, f"{_TOP_K}, Tensor input, Tensor router, Tensor? router_bias", results=2
)
