"""Calibrates a model that has been rounded to nearest, a block at a time and in place."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ...backend import QuantizedWeight
from ...config import QuantizationConfig
from ...nn import Experts
from .blocks import BlockCall, find_blocks, recording
from .gptq import MOST_WEIGHTS, Problem, factorize, solve
from .grids import GRIDS
from .hessians import Hessian, Observer, RoutedInputs
from .originals import FloatExperts, Originals, evaluating, layer_device, replacing_forwards
from .progress import Report, progress_bar
from .sampling import sample_rows
from .tokens import Calibration, in_batches, run_model

_TOKENS_PER_INPUT, _LEAST_TOKENS, _MOST_TOKENS = 8, 2**13, 2**17


def calibrate_(model: nn.Module, originals: Originals, request: Calibration) -> None:
    """Overwrite the codes and scales of the 4-bit layers among `originals`."""
    pending = {layer for layer, original in originals.items() if original.config.scheme in GRIDS}
    if not pending:
        raise ValueError("calibration is for 4-bit layers, and the config gives this model none")
    with evaluating(model), progress_bar() as report:
        rows = request.rows or sample_rows(model, request.tokens or _enough_tokens(pending), request.seed, report)
        calls = _record(model, originals, pending, in_batches(rows), report)
        blocks = list(calls)
        for done, block in enumerate(blocks):
            report("Calibrating", done, len(blocks))
            inside = {layer: originals[layer] for layer in block.modules() if layer in originals}
            _calibrate_block(calls.pop(block), inside, pending)
    if missed := [name for name, layer in model.named_modules() if layer in pending]:
        warnings.warn(
            f"calibration: the text did not reach {len(missed)} layers, such as {missed[0]}, so they are rounded to "
            "nearest",
            stacklevel=3,
        )


def _enough_tokens(layers: set[Any]) -> int:
    """A Hessian needs several tokens for each of its inputs, and an expert sees only a share of the tokens."""
    widths = (
        max(each.hidden_size, each.intermediate_size) * 4 if isinstance(each, Experts) else each.in_features
        for each in layers
    )
    return min(max(_TOKENS_PER_INPUT * max(widths), _LEAST_TOKENS), _MOST_TOKENS)


def _record(
    model: Any, originals: Originals, pending: set[nn.Module], batches: list[Tensor], report: Report
) -> dict[nn.Module, list[BlockCall]]:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    with recording(set(find_blocks(model, originals.keys() - ({head} - pending)))) as calls, ExitStack() as hooks:
        # With `logits_to_keep` in place of this, some families would drop tokens in their last blocks too.
        if head is not None and pending.isdisjoint(head.modules()):
            hooks.enter_context(head.register_forward_pre_hook(_stop))
        for done, ids in enumerate(batches):
            report("Reading the text", done, len(batches))
            with suppress(_HeadReachedError):
                run_model(model, ids)
    return calls


class _HeadReachedError(Exception):
    """Ends a forward pass whose logits are not needed."""


def _stop(*args: object) -> NoReturn:
    raise _HeadReachedError


def _calibrate_block(calls: list[BlockCall], originals: Originals, pending: set[nn.Module]) -> None:
    """The next block gets this one's float results, so each Hessian is that of the float model."""
    floats = {layer: original.to(layer_device(layer)) for layer, original in originals.items()}
    observer = Observer(floats)
    forwards = {
        layer: partial(observer.forward if layer in pending else floats[layer].forward, layer) for layer in floats
    }
    with replacing_forwards(forwards):
        while calls:  # Each call's inputs are freed as its results are stored.
            calls.pop(0).replay()
    sharing = defaultdict(list)
    for layer, hessian in observer.hessians.items():
        sharing[hessian].append(layer)
    for hessian, layers in sharing.items():
        _calibrate_linears(layers, floats, hessian)
    for layer, routed in observer.routed.items():
        experts = floats[layer]
        assert isinstance(experts, FloatExperts)
        _calibrate_experts(layer, experts, RoutedInputs(layer, experts, routed))
    pending.difference_update(observer.hessians, observer.routed)


def _calibrate_linears(layers: list[Any], floats: dict[nn.Module, Any], hessian: Hessian) -> None:
    """Layers with one input and one config are solved as one matrix."""
    if (factor := factorize(hessian)) is None:
        return
    for config in dict.fromkeys(floats[layer].config for layer in layers):
        alike = [layer for layer in layers if floats[layer].config == config]
        held = [layer.quantized_weight for layer in alike]
        problem = Problem([floats[layer].weight for layer in alike], QuantizedWeight.concat(held), factor)
        (solved,), start = solve([problem], config), 0
        for weight in held:
            _overwrite(weight, solved._slice(0, slice(start, start := start + weight.shape[0])))


def _calibrate_experts(layer: Any, floats: FloatExperts, inputs: RoutedInputs) -> None:
    _calibrate_stack(layer.gate_up.quantized_weight, (floats.gates, floats.ups), inputs.of_gate_up, floats.config)
    _calibrate_stack(layer.down.quantized_weight, (floats.downs,), inputs.of_down, floats.config)


def _calibrate_stack(
    stack: QuantizedWeight,
    roles: Sequence[Sequence[Tensor] | Tensor],
    hessian_of: Callable[[int], Hessian],
    config: QuantizationConfig,
) -> None:
    """Solve as many experts together as the limit on memory allows."""
    count, n, k = stack.shape
    step = max(1, MOST_WEIGHTS // (k * max(n, k)))
    for start in range(0, count, step):
        problems = {
            expert: Problem([role[expert] for role in roles], stack.expert(expert).unpack(), factor)
            for expert in range(start, min(start + step, count))
            if (factor := factorize(hessian_of(expert)))
        }
        for expert, solved in zip(problems, solve([*problems.values()], config) if problems else (), strict=True):
            _overwrite(stack.expert(expert), solved)


def _overwrite(held: QuantizedWeight, solved: QuantizedWeight) -> None:
    """Copy into a layer's own tensors, which keeps joined projections joined."""
    with torch.inference_mode():  # The tensors may have been made in that mode.
        for name, tensor in solved.repack(held.layout).tensors.items():
            held.tensors[name].copy_(tensor)
