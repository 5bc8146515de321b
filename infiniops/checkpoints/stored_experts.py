"""Sorts the tensors of a layer of experts into matrices, whether they are stored per expert or stacked."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..quantization.experts import ExpertsForm
from ..utils.checks import FLOATS
from .stored_layer import StoredLayer, is_quantized_part

GATE, UP, GATE_UP, DOWN = "gate_proj", "up_proj", "gate_up_proj", "down_proj"

_PROJECTIONS = {GATE_UP: GATE_UP, GATE: GATE, UP: UP, DOWN: DOWN, "w1": GATE, "w3": UP, "w2": DOWN}
_PROJECTIONS |= {"gate_up_projs": GATE_UP, "down_projs": DOWN, "gate_up": GATE_UP, "down": DOWN}
_KEY = re.compile(rf"(.+?)\.(?:(\d+)\.)?({'|'.join(_PROJECTIONS)})(?:\.(\d+))?(?:([._])(\w+))?")
"""Matches `3.w1.qweight`, `gate_up_projs.3.qweight`, `down_proj.weight_packed`, `down_proj_blocks` and `down_proj`."""
_SUFFIXES = {"scale": "weight_scale", "scale_inv": "weight_scale_inv"}
_CODES = ("weight", "weight_packed", "blocks")


class ExpertKey(NamedTuple):
    """The parts of the name of one of the experts' tensors."""

    module: str
    expert: int | None
    """None for a stack of all experts."""
    projection: str
    part: str

    @classmethod
    def parse(cls, key: str) -> Self | None:
        if not (found := _KEY.fullmatch(key)):
            return None
        module, before, projection, after, separator, part = found.groups()
        index, part = before or after, _SUFFIXES.get(part, part) if separator == "_" else part or "weight"
        return cls(module, None if index is None else int(index), projection, part)


@dataclass
class StoredExperts:
    """A layer's memory-mapped experts. Each matrix is a `StoredLayer`, which may be in floating point."""

    name: str
    """The module's name in the checkpoint."""
    form: ExpertsForm
    projections: dict[str, list[StoredLayer]]
    """Each expert's matrix, for `GATE_UP` or else for `GATE` and `UP`, and then for `DOWN`."""
    biases: dict[str, Tensor]
    """`gate_up_bias` and `down_bias` as `Experts` takes them, if the architecture has them."""

    @classmethod
    def gather(cls, name: str, module_name: str, form: ExpertsForm, tensors: dict[ExpertKey, Tensor]) -> Self:
        """Check that every expert is there. The readers check the shapes of the quantized ones."""
        _check_gpt_oss_stacks(name, form, tensors)
        parts = _parts_by_expert(name, form, tensors)
        biases = _take_biases(name, form, parts)
        spelled = {_PROJECTIONS[key.projection]: key for key in tensors if key.part != "bias"}
        first = [UP] if not form.gated else [GATE_UP] if GATE_UP in spelled else [GATE, UP]
        if stray := spelled.keys() - {*first, DOWN}:
            raise ValueError(f"{name} holds a {spelled[min(stray)].projection}, for which its experts have no place")
        projections: dict[str, list[StoredLayer]] = defaultdict(list)
        for role in (*first, DOWN):
            key = spelled.get(role, ExpertKey(name, 0, role, ""))
            for index in range(form.num_experts):
                where = f"{name}.{index}.{key.projection}"
                if not parts[role, index]:
                    raise ValueError(f"{where} is missing, and the config has {form.num_experts} experts")
                # Settings may select a stack by its own name.
                alias = f"{name}.{key.projection}" if key.expert is None else f"{module_name}.{index}.{role}"
                projections[role].append(
                    StoredLayer(where, alias, "Linear", _shape(form, role), parts[role, index], is_expert=True)
                )
        return cls(name, form, dict(projections), biases)

    @property
    def layers(self) -> list[StoredLayer]:
        return [layer for layers in self.projections.values() for layer in layers]

    @property
    def quantized_layers(self) -> list[StoredLayer]:
        return [layer for layer in self.layers if is_quantized(layer)]


def is_quantized(layer: StoredLayer) -> bool:
    return any(is_quantized_part(part, tensor) for part, tensor in layer.tensors.items())


def _shape(form: ExpertsForm, role: str) -> tuple[int, int]:
    hidden, intermediate = form.hidden_size, form.intermediate_size
    return (hidden, intermediate) if role == DOWN else (intermediate * (1 + (role == GATE_UP)), hidden)


def _check_gpt_oss_stacks(name: str, form: ExpertsForm, tensors: dict[ExpertKey, Tensor]) -> None:
    """Name a missing tensor as gpt-oss's files spell it. The later checks see only each expert's view of a stack."""
    stacks = {(key.projection, key.part) for key in tensors if key.expert is None}
    if any(part == "blocks" for _, part in stacks):
        for projection, part in product((GATE_UP, DOWN), ("blocks", "scales", *["bias"] * form.has_bias)):
            if (projection, part) not in stacks:
                raise ValueError(f"{name}.{projection}_{part} is missing")


def _parts_by_expert(
    name: str, form: ExpertsForm, tensors: dict[ExpertKey, Tensor]
) -> dict[tuple[str, int], dict[str, Tensor]]:
    """Give each expert its view of every stack. A scale with one element serves all the experts."""
    parts: dict[tuple[str, int], dict[str, Tensor]] = defaultdict(dict)
    count, transposed = form.num_experts, _is_transposed(form, tensors)
    for key, tensor in tensors.items():
        role, stack = _PROJECTIONS[key.projection], f"{name}.{key.projection}'s {key.part}"
        if key.expert is not None and key.expert >= count:
            raise ValueError(f"it holds {name}.{key.expert}.{key.projection}, but the config has only {count} experts")
        if key.expert is not None:
            views = {key.expert: tensor}
        elif key.part == "weight_shape":  # Writers disagree on whether it counts the experts.
            continue
        elif tensor.numel() == 1:
            views = dict.fromkeys(range(count), tensor)
        elif len(tensor) != count:
            raise ValueError(f"{stack} is {list(tensor.shape)}, but the config has {count} experts")
        elif "scale" in key.part and sorted(tensor.shape[1:]) == [1, _shape(form, role)[0]]:
            views = dict(enumerate(tensor.reshape(count, -1, 1)))  # A scale for each output, as a row or a column.
        else:
            views = dict(enumerate(tensor.mT if transposed and tensor.ndim == 3 else tensor))
        for index, view in views.items():
            if parts[role, index].setdefault(key.part, view) is not view:
                raise ValueError(f"{name}.{index}.{key.projection}.{key.part} is stored twice")
    return parts


def _is_transposed(form: ExpertsForm, tensors: dict[ExpertKey, Tensor]) -> bool:
    """Whether the stacks are [E, K, N]. Files may differ from the module, and one of the two weights always tells."""
    stacks = [
        (tensor.shape, _shape(form, _PROJECTIONS[key.projection])[0])
        for key, tensor in tensors.items()
        if key.expert is None and key.part in _CODES and tensor.ndim >= 3
    ]
    usual = form.transposed and not any(is_quantized_part(key.part, tensor) for key, tensor in tensors.items())
    return next((each for each in (usual, not usual) if all(shape[1 + each] == n for shape, n in stacks)), usual)


def _take_biases(name: str, form: ExpertsForm, parts: dict[tuple[str, int], dict[str, Tensor]]) -> dict[str, Tensor]:
    found = {place: each.pop("bias") for place, each in parts.items() if "bias" in each}
    if not form.has_bias:
        for (role, index), bias in found.items():
            if bias.any():  # AutoGPTQ gives every layer a bias of zeros.
                raise ValueError(f"it holds {name}.{index}.{role}.bias, for which its config leaves no place")
        return {}

    def stack(role: str) -> Tensor:
        for index in range(form.num_experts):
            where, size = f"{name}.{index}.{role}.bias", _shape(form, role)[0]
            if (bias := found.get((role, index))) is None:
                raise ValueError(f"{where} is missing")
            if bias.shape != (size,) or bias.dtype not in FLOATS:
                raise ValueError(f"{where} is {bias.dtype} {list(bias.shape)}, but the config says [{size}] floats")
        return torch.stack([found[role, index] for index in range(form.num_experts)])

    halves = (stack(GATE), stack(UP)) if (GATE, 0) in found else form.gate_and_up(stack(GATE_UP))
    return {"gate_up_bias": torch.cat(halves, dim=1), "down_bias": stack(DOWN)}
