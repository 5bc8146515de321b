"""The description of a call that dispatch and tile selection see: its problem shape, dtype, layout and options."""

from typing import Any, Generic, NamedTuple

import torch
from typing_extensions import TypeVar

from ..device import Device
from ..utils.arithmetic import ceil_div, next_power_of_two
from .options import NO_OPTIONS
from .weight import PLAIN


class Gemm(NamedTuple):
    """[M, K] times [K, N], where M is the call's batch."""

    n: int
    k: int
    groups: int | None = None
    """The number of weights in a grouped GEMM, which may be 0."""

    @property
    def grouped(self) -> bool:
        return self.groups is not None

    def rows_per_group(self, rows: int) -> int:
        """The batch that the tiles should suit. Groups are uneven, so for them it is twice the mean."""
        return min(rows, next_power_of_two(ceil_div(2 * rows, self.groups or 1)))


class Attention(NamedTuple):
    """The heads of an attention layer, for attention itself and for the rotary embedding before it."""

    heads: int
    kv_heads: int
    head_dim: int


class CacheWrite(NamedTuple):
    kv_heads: int
    head_dim: int


class Elementwise(NamedTuple):
    """One pass over each row, as in a quantizer, a norm or an activation."""

    width: int


class Routing(NamedTuple):
    """The choice of `top_k` experts for each token."""

    experts: int
    top_k: int


class Mixture(NamedTuple):
    """A layer of experts, each a gated MLP, of which a token visits `top_k`."""

    experts: int
    hidden: int
    intermediate: int
    top_k: int


Problem = Gemm | Attention | CacheWrite | Elementwise | Routing | Mixture
"""The sizes that a model fixes."""

_Problem = TypeVar("_Problem", covariant=True, default=Any)


class Call(NamedTuple, Generic[_Problem]):
    """All that the choice of an implementation, and of its tiles, may depend on."""

    operator: str
    device: Device
    dtype: torch.dtype
    """The first operand's dtype."""
    rows: int
    """The batch of tokens or sequences, rounded up to a power of two."""
    problem: _Problem
    layout: str = PLAIN
    options: frozenset[str] = NO_OPTIONS
