"""Cases for a mixture of experts: `route`, `linear_route` and `moe`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

from ...backend import QuantizedWeight
from ...formats.block_scales import count_blocks, spread
from ...formats.schemes import FORMATS, QUANTIZED_ACTIVATIONS
from ...nn import functional
from ...utils.checks import FP8, INDICES
from ..case import OPERAND_ROUNDING, Case, Expected
from ..draw import Draw
from ..generator import case_generator
from .gemm import draw_group_size, exact_activations, prepacked, with_exact_scales
from .quantize import absmax

_Router = Callable[..., tuple[Tensor, Tensor]]

_CLEAR_MARGIN = 2.0**-16
"""Scores that differ by this fraction rank alike in float32 and float64."""


@case_generator(large=("logits",))
def route(draw: Draw) -> Case:
    """Logits lie on a grid, so that many tie exactly."""
    dtype, (tokens, experts, groups) = draw.dtype(), _routing_sizes(draw)
    logits = (draw.normal(tokens, experts) * 24).round().clamp(-96, 96) / 16
    return _routing_case(
        draw,
        dtype,
        logits,
        groups,
        lambda kept: partial(functional.route, draw.place("logits", logits[kept].to(dtype))),
    )


@case_generator(large=("x",))
def linear_route(draw: Draw) -> Case:
    """Every partial sum is a small multiple of 1/16, so the logits are exact in any dtype and any order of summing."""
    dtype, (tokens, experts, groups) = draw.dtype(), _routing_sizes(draw)
    hidden = draw.size("H", (64, 512, 2880), (0, 8, 33, 4104))
    x = draw.integers(-1, 1, tokens, hidden) / 4
    router = draw.integers(-1, 1, experts, hidden) * (draw.integers(0, hidden, experts, hidden) < 1024) / 4
    bias = draw.integers(-16, 16, experts) / 16 if draw.sometimes("router_bias", 0.4) else None

    def bind(kept: Tensor) -> _Router:
        operands = draw.place("x", x[kept].to(dtype)), draw.place("router", router.to(dtype))
        placed = None if bias is None else draw.place("router_bias", bias.to(dtype))
        return partial(functional.linear_route, *operands, router_bias=placed)

    return _routing_case(draw, dtype, linear(x, router, bias), groups, bind)


def _routing_sizes(draw: Draw) -> tuple[int, int, int]:
    experts, groups = draw.size("E_groups", ((8, 1), (32, 1), (128, 1), (256, 8)), ((1, 1), (60, 5), (6, 6), (700, 1)))
    return draw.size("T", (1, 4, 16, 64), (0, 3, 130)), experts, groups


def _routing_case(
    draw: Draw, dtype: torch.dtype, logits: Tensor, groups: int, bind: Callable[[Tensor], _Router]
) -> Case:
    """Draw the settings. A token is dropped if float32's rounding could decide a rank, and `bind` gets the others."""
    experts = logits.shape[1]
    top_groups = draw.pick("top_groups", groups, *[max(groups // 2, 1)] * 3)
    top_k = draw.note("top_k", min(draw.pick("wanted", 1, 2, 4, 8, 8, 11), experts // groups * top_groups))
    scoring = draw.pick("scoring", "softmax", "sigmoid")
    normalize, scale = not draw.sometimes("unnormalized", 0.3), draw.pick("scale", 1.0, 1.0, 2.5)
    bias = None
    if draw.sometimes("bias", 0.5):  # It is mostly negative, so that a losing run masked with zero would win.
        bias = (0.05 * draw.normal(experts) - 1).to(draw.pick("bias_dtype", torch.float32, dtype))
    scores = logits.double().softmax(dim=1) if scoring == "softmax" else logits.double().sigmoid()
    ids, clear = _exact_choice(scores if bias is None else scores + bias, top_k, groups, top_groups, bias is None)
    weights = scores.gather(1, ids)[clear]
    weights = scale * (weights / weights.sum(dim=1, keepdim=True) if normalize else weights)
    bias = None if bias is None else draw.place("bias", bias)
    run = partial(bind(clear), top_k, scoring=scoring, normalize=normalize, bias=bias, scale=scale)
    return draw.case(
        partial(run, groups=groups, top_groups=top_groups),
        Expected("expert_ids", torch.int32, ids[clear].double()),
        Expected("expert_weights", torch.float32, weights, 2.0**-18 * weights),
    )


def _exact_choice(keys: Tensor, top_k: int, groups: int, top_groups: int, ties: bool) -> tuple[Tensor, Tensor]:
    """Return the chosen ids, and which tokens' choices are clear. With `ties`, equal keys are equal in float32 too."""
    clear, size = torch.ones(len(keys), dtype=torch.bool), keys.abs().amax(dim=1, keepdim=True)
    if top_groups < groups:
        runs = keys.unflatten(1, (groups, -1))
        sums = runs.sort(descending=True).values[..., :2].sum(dim=2)
        last_in, first_out = sums.sort(descending=True).values[:, top_groups - 1 : top_groups + 1].unbind(dim=1)
        clear = last_in - first_out > _CLEAR_MARGIN * size[:, 0]
        keys = runs.masked_fill((sums < last_in[:, None])[..., None], -torch.inf).flatten(1)
    best, ids = keys.sort(descending=True, stable=True)
    gaps = -best[:, : top_k + 1].diff()
    return ids[:, :top_k], clear & ((gaps > _CLEAR_MARGIN * size) | (ties & (gaps == 0))).all(dim=1)


@case_generator(large=("x",))
def moe(draw: Draw) -> Case:
    """Draw any scheme. Idle experts and skipped pairs hold NaN, which must not reach the result."""
    scheme, dtype = draw.pick("scheme", *FORMATS), draw.dtype()
    tokens, top_k = draw.size("T", (1, 1, 4, 16, 64), (0, 3, 37, 150)), draw.size("top_k", (2, 4), (1, 3))
    experts, gating = draw.size("E", (4, 8), (1, 3, 19)), draw.pick("gating", "silu", "silu", "gelu_tanh", "gpt_oss")
    hidden, inner = draw.size("H", (64, 256, 320), (1, 33, 250)), draw.size("I", (64, 128, 192), (0, 1, 17, 140))
    ids, weights = draw.integers(0, experts - 1, tokens, top_k), draw.normal(tokens, top_k)
    if draw.sometimes("skewed", 0.4):
        ids = ids.minimum(draw.integers(0, experts // 2, tokens, top_k))
    index = draw.pick("index", *INDICES)
    if draw.sometimes("skipped", 0.4):  # The last two would be valid ids if they were cut to 32 bits.
        outside = torch.tensor([-1, experts, -(2**31), 2**31 - 1, *[2**32, -(2**32)] * (index == torch.int64)])
        skip = draw.integers(0, 2, tokens, top_k) == 0
        ids[skip], weights[skip] = outside[draw.integers(0, len(outside) - 1, int(skip.sum()))], torch.nan
    weights = weights.to(draw.pick("weights_dtype", torch.float32, dtype))
    x = draw.activations(dtype, tokens, hidden)
    stacks = [_stack(draw, scheme, dtype, experts, *shape) for shape in ((2 * inner, hidden), (hidden, inner))]
    biases = [_biases(draw, name, dtype, each) for name, each in zip(("gate_up", "down"), stacks, strict=True)]
    expected = _expected_moe(x, stacks, biases, ids, weights.double(), gating)

    idle = ~torch.isin(torch.arange(experts), ids)
    stacks = [each.to(draw.device) for each in stacks]
    if draw.sometimes("prepacked", 0.6):
        stacks = [prepacked(each) for each in stacks]
    gate_up, down = (each.map_tensors(partial(_poisoned, idle)) for each in stacks)
    first, second = (None if each is None else draw.place("bias", _poisoned(idle, each)) for each in biases)
    operands = draw.place("x", x), gate_up, down, draw.place("ids", ids.to(index)), draw.place("weights", weights)
    run = partial(functional.moe, *operands, gate_up_bias=first, down_bias=second, gating=gating)
    return draw.case(draw.into(lambda out: run(out=out), expected), expected)


def _stack(draw: Draw, scheme: str, dtype: torch.dtype, experts: int, n: int, k: int) -> QuantizedWeight:
    """The sizes keep the gated values within float16's range. With act-order, each expert has an order of its own."""
    ordered = k > 0 and "order" in FORMATS[scheme].tensor_fields and draw.sometimes("act_order", 0.3)
    stored = k + draw.pick("padding", 0, 0, 16) if ordered else k
    sizes = spread(draw.scales(0.3 / (k + 8) ** 0.5, experts, n, count_blocks(stored)), stored)
    floats = draw.normal(experts, n, stored) * sizes
    weight = FORMATS[scheme].quantize(floats, draw_group_size(draw), draw.sometimes("symmetric", 0.3))
    if ordered:
        order = torch.stack([draw.permutation(stored) for _ in range(experts)])
        weight = weight._with(shape=(experts, n, k), order=order.where(order < k, -1).int())
    return with_exact_scales(weight, dtype)


def _biases(draw: Draw, name: str, dtype: torch.dtype, weight: QuantizedWeight) -> Tensor | None:
    if not draw.sometimes(f"{name}_bias", 0.4):
        return None
    return (3 * draw.normal(*weight.shape[:2])).to(torch.float32 if draw.sometimes("float32_bias", 0.2) else dtype)


def _poisoned(idle: Tensor, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        return tensor
    return tensor.index_fill(0, idle.nonzero()[:, 0].to(tensor.device), torch.nan)


def _expected_moe(
    x: Tensor, stacks: list[QuantizedWeight], biases: list[Tensor | None], ids: Tensor, weights: Tensor, gating: str
) -> Expected:
    """Carry each step's allowed error through the next. Independent errors add as an L2 norm."""
    scheme, rounding, number = stacks[0].scheme, OPERAND_ROUNDING[x.dtype], torch.finfo(x.dtype)
    exact_x, sum_error = exact_activations(x, scheme)
    total, variance, slack = torch.zeros(3, *x.shape, dtype=torch.float64)
    for expert in range(stacks[0].shape[0]):
        tokens, places = (ids == expert).nonzero(as_tuple=True)
        gate_up, down = (each.expert(expert).dequantize(torch.float64) for each in stacks)
        first_bias, second_bias = (0 if each is None else each[expert].double() for each in biases)
        both = exact_x[tokens] @ gate_up.T + first_bias
        errors = sum_error * (exact_x[tokens].square() @ gate_up.square().T).sqrt() + 2.0**-20 * both.abs()
        (gate, up), (gate_error, up_error) = both.tensor_split(2, dim=1), errors.tensor_split(2, dim=1)
        if gating == "gpt_oss":
            gate, up = gate.clamp(max=7), up.clamp(-7, 7) + 1
            active = gate * torch.sigmoid(1.702 * gate)
        else:
            active = silu(gate) if gating == "silu" else gelu(gate, approximate="tanh")
        gated = active * up
        # No activation has a slope above 1.2, and a fast one may be off by a fraction of the gate.
        error = (1.2 * gate_error + 2.0**-11 * gate.abs()) * (up.abs() + up_error) + active.abs() * up_error
        error += (sum_error + 3 * rounding) * gated.abs() + 3 * number.tiny * number.eps + 3 * _half_step(gated, scheme)
        weight = weights[tokens, places, None]
        result = weight * (gated @ down.T + second_bias)
        total.index_add_(0, tokens, result)
        slack.index_add_(0, tokens, (number.eps / 2 + 2.0**-21) * result.abs() + number.tiny * number.eps)
        # A repeated id repeats its errors, so within an expert the weights' magnitudes add.
        share = torch.zeros(len(x), 1, dtype=torch.float64).index_add_(0, tokens, weight.abs())[tokens]
        variance.index_add_(0, tokens, share * weight.abs() * (error.square() @ down.square().T))
    return Expected.rounded(x.dtype, total, variance.sqrt() + slack)


def _half_step(gated: Tensor, scheme: str) -> Tensor | float:
    """How far quantizing may move each gated value. The least error before it changes codes, so they cannot be told."""
    if scheme not in QUANTIZED_ACTIVATIONS:
        return 0.0
    code, blocked = QUANTIZED_ACTIVATIONS[scheme]
    largest = spread(absmax(gated, True), gated.shape[1]) if blocked else absmax(gated, False)
    return 2.0**-4 * gated.abs() + 2.0**-10 * largest / 448 if code == FP8 else largest / 254
