"""A mixture of experts: its routing alone, with and without the router's GEMM, and a whole block."""

import math
from functools import partial

import torch
from torch import Tensor

from ...backend import Call, QuantizedWeight
from ...config import QuantizationConfig
from ...formats.schemes import QUANTIZED_ACTIVATIONS
from ...ops.moe import moe
from ...ops.route import linear_route, route
from ...quantization.weights import quantize_weight
from ...runtime.dispatch import use_backend
from ...runtime.operator import describe_call
from .problem import Entry, Problem


class Router(Problem):
    def __init__(self, device: torch.device, m: int, experts: int, top_k: int) -> None:
        super().__init__(device)
        self.experts, self.top_k = experts, top_k
        self.operand = self._normal(m, experts)
        self.nbytes = self.operand.nbytes + 8 * m * top_k

    def entry(self) -> Entry:
        return Entry(self._route, (self.operand,), self._dense)

    def reference(self) -> Tensor:
        with use_backend("reference"):
            return self._dense(self._route(self.operand))

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return route(logits, self.top_k)

    def _dense(self, chosen: tuple[Tensor, Tensor]) -> Tensor:
        """The weight of every expert for every token, in which a wrong id is a large error."""
        ids, weights = chosen
        return weights.new_zeros(len(ids), self.experts).scatter_(1, ids.long(), weights)


class LinearRouter(Router):
    """Its large operand is the router's weight."""

    def __init__(self, device: torch.device, m: int, experts: int, top_k: int, hidden: int) -> None:
        super().__init__(device, m, experts, top_k)
        self.x, self.operand = self._normal(m, hidden), self._normal(experts, hidden) / hidden**0.5
        self.nbytes = self.x.nbytes + self.operand.nbytes + 8 * m * top_k
        self.flops = 2 * m * experts * hidden

    def _route(self, router: Tensor) -> tuple[Tensor, Tensor]:
        return linear_route(self.x, router, self.top_k)


class ExpertsBlock(Problem):
    """Random tokens, a random bfloat16 router, and plain symmetric weights. Only the experts in use are counted."""

    def __init__(
        self,
        device: torch.device,
        m: int,
        experts: int,
        top_k: int,
        hidden: int,
        intermediate: int,
        *,
        scheme: str,
        gating: str = "silu",
    ) -> None:
        super().__init__(device)
        self.x, self.router = self._normal(m, hidden), self._normal(experts, hidden) / hidden**0.5
        self.top_k, self.gating = top_k, gating
        shapes = (experts, 2 * intermediate, hidden), (experts, hidden, intermediate)
        config = QuantizationConfig(scheme, symmetric=True) if scheme == "w4a16" else scheme
        self.gate_up, self.down = (quantize_weight(self._normal(*each).div_(each[2] ** 0.5), config) for each in shapes)
        self.router_bias = self.gate_up_bias = self.down_bias = None
        if gating == "gpt_oss":
            sizes = (experts,), shapes[0][:2], shapes[1][:2]
            self.router_bias, self.gate_up_bias, self.down_bias = (self._normal(*each) / 10 for each in sizes)
        with use_backend("reference"):
            self.routed = self._route(self.router)
        weights = sum(map(math.prod, shapes))
        # As in the dense workloads, 4-bit integers count a 16-bit scale for each 128, and no zero points.
        stored = weights * 33 // 64 if scheme == "w4a16" else self.gate_up.nbytes + self.down.nbytes
        self.nbytes = stored * len(self.routed[0].unique()) // experts + self.router.nbytes + 2 * self.x.nbytes
        self.flops = 2 * m * (top_k * weights // experts + self.router.numel())
        if scheme == "fp8_block":  # The last bit of a gated value decides its code.
            self.tolerance = 0.02

    def entry(self) -> Entry:
        def block(router: Tensor, gate_up: QuantizedWeight, down: QuantizedWeight) -> Tensor:
            return self._moe(self.x, gate_up, down, self._route(router))

        return Entry(block, (self.router, self.gate_up.prepack(), self.down.prepack()), bytes_read=self.nbytes)

    def reference(self) -> Tensor:
        """Where the gated values are quantized, their rounding to bfloat16 decides their codes, and so it stays."""
        x = self.x if self.down.scheme in QUANTIZED_ACTIVATIONS else self.x.float()
        with use_backend("reference"):
            return self._moe(x, self.gate_up, self.down, self.routed).float()

    def describe(self, entry: Entry) -> Call:
        return describe_call(partial(self._moe, self.x, entry.operands[1], entry.operands[2], self.routed))

    def _route(self, router: Tensor) -> tuple[Tensor, Tensor]:
        return linear_route(self.x, router, self.top_k, router_bias=self.router_bias)

    def _moe(self, x: Tensor, gate_up: QuantizedWeight, down: QuantizedWeight, routed: tuple[Tensor, Tensor]) -> Tensor:
        operands = x, gate_up, down, *routed
        return moe(*operands, gate_up_bias=self.gate_up_bias, down_bias=self.down_bias, gating=self.gating)
