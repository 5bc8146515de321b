"""Turns stored experts into `Experts`, or into the stacks of `transformers`' own module, with no weight changed."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backend import QuantizedWeight
from ..config import CheckpointSettings, QuantizationConfig
from ..config.checkpoint_settings import prefix_errors
from ..formats.integer import IntegerWeight
from ..formats.w8 import W8Weight
from ..nn import Experts
from ..quantization.experts import BIASES
from ..runtime.dispatch import use_backend
from ..utils.checks import FLOATS, FP8
from ..utils.weight_checks import check_float_weight
from .reading import read_layer
from .stored_experts import DOWN, GATE, GATE_UP, UP, StoredExperts, is_quantized
from .stored_layer import StoredLayer

_CPU = torch.device("cpu")


class CannotStackError(Exception):
    """The experts are sound, but `Experts` cannot hold them. The message says why."""


def read_experts(settings: CheckpointSettings, stored: StoredExperts, device: torch.device) -> Experts:
    """Read quantized experts. `moe` scales each token's activations itself, so static scales and caps are dropped."""
    form = stored.form
    if not form.gating:
        raise CannotStackError("nn.Experts does not compute their function")
    if not all(map(is_quantized, stored.layers)):
        raise CannotStackError("only some of them are quantized")
    with use_backend("reference"):  # Its layout is the plain one, so no matrix is packed only to be unpacked.
        read = {
            role: [_read_weight(settings, layer, device) for layer in layers]
            for role, layers in stored.projections.items()
        }
    _to_one_scheme(read)
    if GATE_UP in read and form.interleaved:
        read[GATE], read[UP] = ([_every_other_row(each, start) for each in read[GATE_UP]] for start in (0, 1))
        del read[GATE_UP]
    downs = _to_one_grouping(read.pop(DOWN))
    firsts = _to_one_grouping(read.pop(GATE_UP) if GATE_UP in read else read.pop(GATE) + read.pop(UP))
    count = form.num_experts
    padding = -form.intermediate_size % downs[0].block[0] if len(firsts) > count else 0

    def gate_up(index: int) -> QuantizedWeight:
        """Each matrix is freed once it is in the stack."""
        parts = [_padded(firsts.pop(place), (0, 0, 0, padding)) for place in (index, index + count) if place in firsts]
        if not all(torch.equal(parts[0].tensors[name], parts[-1].tensors[name]) for name in _shared(parts[0])):
            raise CannotStackError("gate and up are in different act-orders (g_idx)")
        return QuantizedWeight.concat(parts)

    options: dict[str, Any] = {"gating": form.gating, "padding": padding, **stored.biases}
    return Experts.from_matrices(count, gate_up, lambda index: _padded(downs.pop(index), (0, padding)), **options)


def quantize_stored_experts(
    source: str, stored: StoredExperts, config: QuantizationConfig, device: torch.device
) -> Experts:
    """Quantize float experts straight from the file, an expert at a time."""
    projections = float_projections(source, stored)
    for layer in stored.layers:
        check_float_weight(f"{source}: {layer.name}", layer.tensors["weight"])
    options: dict[str, Any] = {"gating": stored.form.gating, "device": device, **stored.biases}
    return Experts.from_projections(*projections, config, **options)


def float_projections(source: str, stored: StoredExperts) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """Return each float expert's gate, up and down matrices, as views of the file."""
    matrices = {role: [_float_matrix(source, each) for each in layers] for role, layers in stored.projections.items()}
    if GATE_UP in matrices:
        halves = [stored.form.gate_and_up(each[None]) for each in matrices[GATE_UP]]
        matrices[GATE], matrices[UP] = ([pair[half][0] for pair in halves] for half in (0, 1))
    return matrices[GATE], matrices[UP], matrices[DOWN]


def read_float_stacks(settings: CheckpointSettings, stored: StoredExperts, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the parameters of `transformers`' module on the CPU, dequantizing any expert that is quantized."""
    form, stacks = stored.form, {}
    count, hidden, intermediate = form.num_experts, form.hidden_size, form.intermediate_size
    shapes = ((1 + form.gated) * intermediate, hidden), (hidden, intermediate)
    for name, shape in zip(form.weight_names, shapes, strict=True):
        stacks[name] = torch.empty(count, *shape[:: -1 if form.transposed else 1], dtype=dtype, device=_CPU)
    first, down = map(form.matrices, stacks.values())
    gate, up = form.gate_and_up(first) if form.gated else (first, first)
    for role, layers in stored.projections.items():
        for layer, target in zip(layers, {GATE: gate, UP: up, GATE_UP: first, DOWN: down}[role], strict=True):
            if is_quantized(layer):
                target.copy_(_read_weight(settings, layer, _CPU).dequantize())
            else:
                target.copy_(_float_matrix(settings.source, layer))
    if stored.biases:
        first_bias, down_bias = stored.biases.values()
        stacks |= dict(zip(BIASES, (form.in_module_order(first_bias), down_bias), strict=True))
    return stacks


def _read_weight(settings: CheckpointSettings, layer: StoredLayer, device: torch.device) -> QuantizedWeight:
    """A stack of joined matrices may have two scales for each where a matrix has one: the gate's, then up's."""
    tensors = {part: tensor.contiguous() for part, tensor in layer.tensors.items()}
    if not any(tensor.shape == (2,) and "scale" in part for part, tensor in tensors.items()):
        return read_layer(settings, replace(layer, tensors=tensors), device).quantized_weight.unpack()
    n, k = layer.shape
    halves = [{part: each.chunk(2)[half] if each.ndim else each for part, each in tensors.items()} for half in (0, -1)]
    layers = [read_layer(settings, replace(layer, shape=(n // 2, k), tensors=each), device) for each in halves]
    return QuantizedWeight.concat([each.quantized_weight for each in layers])


def _float_matrix(source: str, layer: StoredLayer) -> Tensor:
    layer = replace(layer, tensors=dict(layer.tensors))
    with prefix_errors(source):
        matrix = layer.take("weight", FLOATS, layer.shape)
        layer.check_all_taken()
    return matrix


def _to_one_scheme(read: dict[str, list[QuantizedWeight]]) -> None:
    """Widen 4-bit matrices that stand beside 8-bit ones, in place."""
    schemes = {each.scheme for weights in read.values() for each in weights}
    if schemes == {"w4a16", "w8a16"}:
        for weights in read.values():
            weights[:] = map(_widened, weights)
    elif len(schemes) > 1:
        raise CannotStackError(f"they mix the schemes {' and '.join(sorted(schemes))}")


def _widened(weight: Any) -> W8Weight:
    return W8Weight(**vars(weight) | {"codes": weight.stored_codes().contiguous()})


def _to_one_grouping(weights: list[Any]) -> dict[int, QuantizedWeight]:
    """Give integer matrices the narrowest of their groups, and an act-order if any has one.

    GPTQ leaves an expert in plain order if calibration never reached it.
    """
    if isinstance(weights[0], IntegerWeight):
        if len({each.stored.shape for each in weights}) > 1:
            raise CannotStackError("their act-order groups are of uneven sizes")
        size = math.gcd(*(each.group_size for each in weights if each.group_size != -1)) or -1
        ordered = any(each.order is not None for each in weights)
        weights = [_regrouped(each, size, ordered) for each in weights]
    return dict(enumerate(weights))


def _regrouped(weight: IntegerWeight, size: int, ordered: bool) -> IntegerWeight:
    columns = torch.arange(weight.stored.shape[1], dtype=torch.int32, device=weight.device)
    if weight.group_size != size:
        groups = columns[::size] // weight.group_width
        weight = replace(weight, scales=weight.scales[:, groups], zeros=weight.zeros[:, groups], group_size=size)
    return replace(weight, order=columns) if ordered and weight.order is None else weight


def _shared(weight: QuantizedWeight) -> list[str]:
    return [name for name in weight.tensors if name in weight.shared_fields]


def _every_other_row(weight: QuantizedWeight, start: int) -> QuantizedWeight:
    if weight.block[0] > 1:
        raise CannotStackError("their block scales span interleaved gate and up rows")
    rows = {name: each[start::2] for name, each in weight.tensors.items() if name not in weight.shared_fields}
    return weight._with(shape=(weight.shape[0] // 2, weight.shape[1]), **rows)


def _padded(weight: Any, pads: tuple[int, ...]) -> Any:
    """Fill an `fp8_block` matrix's last blocks with zeros."""
    if not any(pads):
        return weight
    codes = pad(weight.packed.view(torch.uint8), pads).view(FP8)
    return replace(weight, packed=codes, shape=tuple(codes.shape))
