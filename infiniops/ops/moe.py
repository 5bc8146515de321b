"""The experts of a mixture-of-experts layer: two GEMMs and a gate for each routed pair, then a weighted sum."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor
from torch.nn.functional import gelu, silu

from ..backend import ACT_ORDER, NO_OPTIONS, Mixture, QuantizedWeight, scheme_options
from ..runtime.operands import Operands
from ..runtime.operator import Operator, fill, operator
from ..utils.checks import ACTIVATIONS, FLOATS, INDICES, Checks, Shape
from .linear import gather_weight, weight_arguments, weight_parameters

GATINGS = ("silu", "gelu_tanh", "gpt_oss")
"""State dicts record a gating by its index, so a new one goes last."""
GPT_OSS_LIMIT, GPT_OSS_ALPHA = 7.0, 1.702


@operator
def moe(
    input: Tensor,
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gating: str = "silu",
    out: Tensor | None = None,
) -> Tensor:
    """Give each token the weighted sum of its experts' `down(gating(gate_up(x)))`, in the input's dtype.

    If the scheme quantizes activations, both GEMMs do so as `linear` does.

    Args:
        input: [T, H].
        gate_up: [E, 2I, H], with the gate's rows first; `gate_up.prepack()` is the fastest.
        down: [E, H, I], of the same scheme; `down.prepack()` is the fastest.
        expert_ids: int32 or int64 [T, top_k]. An id outside [0, E) adds nothing, and a repeated one adds twice.
        expert_weights: [T, top_k].
        gate_up_bias: [E, 2I].
        down_bias: [E, H], which `expert_weights` multiplies too.
        gating: "silu" or "gelu_tanh" for `activation(gate) * up`. "gpt_oss" is `a * sigmoid(1.702 a) * (u + 1)`, where
            `a = min(gate, 7)` and `u = clamp(up, -7, 7)`.
        out: [T, H], to fill and return.
    """
    check = Checks("moe")
    experts, hidden, intermediate = check_experts(check, gate_up, down, gating)
    check.tensor("input", input, ACTIVATIONS, ("T", hidden))
    check.tensor("expert_ids", expert_ids, INDICES, (input.shape[0], "top_k"))
    expert_weights = _floats(check, "expert_weights", expert_weights, expert_ids.shape)
    if gate_up_bias is not None:
        gate_up_bias = _floats(check, "gate_up_bias", gate_up_bias, (experts, 2 * intermediate))
    if down_bias is not None:
        down_bias = _floats(check, "down_bias", down_bias, (experts, hidden))
    check.out(out, input.dtype, input.shape)
    if experts == 0 or expert_ids.shape[1] == 0:
        return fill(out, input.new_zeros(input.shape))
    routed = input, expert_ids, expert_weights, gate_up_bias, down_bias, gating
    weights = gate_up.scheme, experts, intermediate, *weight_arguments(gate_up), *weight_arguments(down)
    return _OPERATOR.result(*routed, *weights, shape=input.shape, flat=input.shape, out=out)


def apply_gating(gate: Tensor, up: Tensor, gating: str) -> Tensor:
    """Compute the gated values in the operands' dtype. This is the reference definition of each gating."""
    if gating != "gpt_oss":
        return (silu(gate) if gating == "silu" else gelu(gate, approximate="tanh")) * up
    gate = gate.clamp(max=GPT_OSS_LIMIT)
    return gate * (GPT_OSS_ALPHA * gate).sigmoid() * (up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT) + 1)


def check_experts(check: Checks, gate_up: QuantizedWeight, down: QuantizedWeight, gating: str) -> tuple[int, int, int]:
    """Check that two weights and a gating make a layer of experts, and return E, H and I."""
    for name, weight in (("gate_up", gate_up), ("down", down)):
        if not isinstance(weight, QuantizedWeight):
            raise TypeError(check.wrong(name, "a QuantizedWeight, as from quantize_weight", type(weight).__name__))
        check.on_device(name, weight.device)
    if down.scheme != gate_up.scheme:
        raise ValueError(check.wrong("down", f"of the scheme {gate_up.scheme} like gate_up", down.scheme))
    if gating not in GATINGS:
        raise ValueError(check.wrong("gating", " or ".join(map(repr, GATINGS)), repr(gating)))
    return check_expert_shapes(check, gate_up.shape, down.shape)


def check_expert_shapes(check: Checks, gate_up: tuple[int, ...], down: tuple[int, ...]) -> tuple[int, int, int]:
    if len(gate_up) != 3 or gate_up[1] % 2:
        raise ValueError(check.wrong("gate_up", "of shape [E, 2I, H]", list(gate_up)))
    sizes = gate_up[0], gate_up[2], gate_up[1] // 2
    if tuple(down) != sizes:
        raise ValueError(check.wrong("down", f"of shape {list(sizes)}, as gate_up is {list(gate_up)}", list(down)))
    return sizes


def _floats(check: Checks, name: str, value: Tensor, shape: Shape) -> Tensor:
    check.tensor(name, value, FLOATS, shape)
    return value.float() if value.itemsize == 8 else value


@dataclass(slots=True)
class Moe(Operands):
    """A pair is one of a token's `top_k` places, and is skipped if its id lies outside [0, E).

    Nothing of a skipped pair or of an idle expert may reach the result, not even a NaN. The gated values, and a pair's
    weighted result, may be rounded to the input's dtype. A token's pairs are summed in float32, in order.

    E and `top_k` are at least 1. The routing weights and the biases have any of the activations' dtypes. The two
    weights have one scheme and one layout, but each has its own group size, and either may have an order [E, K'].
    """

    input: Tensor
    """[T, H]."""
    gate_up: QuantizedWeight
    """[E, 2I, H]."""
    down: QuantizedWeight
    """[E, H, I]."""
    expert_ids: Tensor
    """int32 or int64 [T, top_k]."""
    expert_weights: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gating: str

    def describe(self) -> tuple[Tensor, Mixture, str]:
        """No implementation reads the layout that names a mixed pair, so such a pair reaches it as plain copies."""
        first, second = self.gate_up.layout, self.down.layout
        experts, hidden, intermediate = self.down.shape
        problem = Mixture(experts, hidden, intermediate, self.expert_ids.shape[1])
        return self.input, problem, first if first == second else f"{first} and {second}"

    def options(self) -> frozenset[str]:
        ordered = any(weight.stored is not weight for weight in (self.gate_up, self.down))
        return scheme_options(self.gate_up.scheme) | (ACT_ORDER if ordered else NO_OPTIONS)

    def allocate(self) -> tuple[Tensor, ...]:
        return (self.input.new_empty(self.input.shape),)

    def unpacked(self) -> Self:
        return replace(self, gate_up=self.gate_up.unpack(), down=self.down.unpack())


def _gather(
    input: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gating: str,
    scheme: str,
    experts: int,
    intermediate: int,
    *weights: Any,
) -> Moe:
    hidden, half = input.shape[1], len(weights) // 2
    gate_up = gather_weight(scheme, (experts, 2 * intermediate, hidden), *weights[:half])
    down = gather_weight(scheme, (experts, hidden, intermediate), *weights[half:])
    return Moe(input, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias, gating)


_OPERATOR = Operator(
    "moe",
    _gather,
    "Tensor input, Tensor expert_ids, Tensor expert_weights, Tensor? gate_up_bias, Tensor? down_bias, str gating, "
    f"str scheme, SymInt experts, SymInt intermediate, {weight_parameters('gate_up')}, {weight_parameters('down')}",
)
