"""Writes `Experts` as three compressed-tensors layers for each expert, or as gpt-oss's MXFP4 stacks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..backend import QuantizedWeight
from ..config import LayerScheme
from ..formats.block_scales import BLOCK
from ..nn import Experts, QuantizedLinear
from ..quantization.experts import ExpertsForm
from ..runtime.dispatch import use_backend
from .compressed_tensors_writer import Written, write_layer
from .stored_experts import GATE_UP


def write_experts(name: str, experts: Experts, projections: Sequence[str]) -> Iterator[tuple[str, Written]]:
    """Yield each matrix by its name, with its bias among its tensors. `projections` names gate, up and down."""
    for index in range(experts.num_experts):
        written = {}
        for projection, weight, bias in _matrices(experts, index, projections):
            with use_backend("reference"):  # Its layout is the plain one, so nothing is packed only to be unpacked.
                scheme, tensors = write_layer(name, QuantizedLinear.from_weight(weight))
            if scheme.name == "fp8_block":  # The size that divides K would differ between the projections.
                scheme = replace(scheme, input_group_size=BLOCK)
            written[f"{name}.{index}.{projection}"] = scheme, tensors | ({} if bias is None else {"bias": bias})
        size = common_group_size([each for each, _ in written.values()], experts.hidden_size, experts.intermediate_size)
        for matrix, (scheme, tensors) in written.items():
            yield matrix, _narrowed(scheme, tensors, size)


def common_group_size(schemes: Sequence[LayerScheme], hidden: int, intermediate: int) -> int:
    """vLLM takes one group size for all three projections, and it must divide both of their input sizes."""
    sizes = [each.group_size for each in schemes if each.group_size and each.group_size != -1]
    return math.gcd(hidden, intermediate, *sizes) if sizes else -1


def write_gpt_oss(experts: Experts, form: ExpertsForm) -> dict[str, Tensor]:
    """Return the tensors of `mxfp4` experts, by their names inside the module."""
    tensors = {}
    for name, stack in zip(form.weight_names, (experts.gate_up, experts.down), strict=True):
        assert stack.bias is not None
        codes, scales = stack.quantized_weight.unpack().tensors.values()
        for part, tensor in {"blocks": codes.unflatten(2, (-1, 16)), "scales": scales, "bias": stack.bias}.items():
            tensors[f"{name}_{part}"] = form.in_module_order(tensor) if name == GATE_UP else tensor
    return tensors


def _matrices(
    experts: Experts, index: int, projections: Sequence[str]
) -> Iterator[tuple[str, QuantizedWeight, Tensor | None]]:
    """Leave out the padding. Gate and up stay joined only if a block scale spans both."""
    gate_up, down = (each.quantized_weight.expert(index).unpack() for each in (experts.gate_up, experts.down))
    bias, size, width = experts.gate_up.bias, experts.intermediate_size, down.shape[1]
    halves = {projections[0]: slice(0, size), projections[1]: slice(width, width + size)}
    for projection, rows in ({GATE_UP: slice(0, 2 * size)} if width % down.block[0] else halves).items():
        yield projection, gate_up._slice(0, rows), None if bias is None else bias[index, rows]
    bias = experts.down.bias
    yield (
        projections[2],
        down._slice(1, slice(0, size)) if experts.padding else down,
        bias if bias is None else bias[index],
    )


def _narrowed(scheme: LayerScheme, tensors: dict[str, Tensor], size: int) -> Written:
    """Repeat an integer matrix's scales and zero points for groups of `size`."""
    if "weight_shape" not in tensors or scheme.act_order or scheme.group_size == size:
        return scheme, tensors
    k, scales = int(tensors["weight_shape"][1]), tensors["weight_scale"]
    groups = torch.arange(0, k, size, device=scales.device) // (k // scales.shape[1])
    repeated = {part: tensors[part][:, groups] for part in ("weight_scale", "weight_zero_point") if part in tensors}
    return replace(scheme, strategy="group", group_size=size), tensors | repeated
