"""The tensors of one quantized linear layer in a checkpoint, and the checks that every reader applies to them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..config import LayerNames
from ..utils.arithmetic import ceil_div
from ..utils.checks import SCALES, Shape, fits, spell_shapes

ONE_ELEMENT: tuple[Shape, ...] = ((), (1,), (1, 1))
INT32 = (torch.int32,)

_LARGEST_MEAN_WEIGHT = 2**11
"""The limit on the largest code times the mean scale. Trained weights stay far below it unless inverted."""
_LARGEST_WEIGHT = 2**17
"""The limit on the largest code times any one scale, which is the whole span of float16."""
_LARGEST_INPUT_SCALE = 2**16
"""With a larger scale, every activation in float16's range would round to at most one step."""

_PARTS = {"qweight", "qzeros", "scales", "g_idx", "scale", "weight_packed", "weight_scale", "weight_scale_inv"}
_PARTS |= {"weight_shape", "weight_zero_point", "weight_g_idx", "input_scale", "input_zero_point", "activation_scale"}
_PARTS |= {"weight_global_scale", "weight_scale_2", "input_global_scale"}


def is_quantized_part(part: str, tensor: Tensor) -> bool:
    """Whether a tensor shows its layer to be quantized. Skip lists cannot tell, as libraries match them differently."""
    return part in _PARTS or (part == "weight" and (tensor.itemsize == 1 or not tensor.is_floating_point()))


def parts_by_module(keys: Iterable[str]) -> dict[str, list[str]]:
    """Group the last parts of tensor names, such as `qweight`, by the name of their module."""
    modules: dict[str, list[str]] = {}
    for module, _, part in (key.rpartition(".") for key in keys):
        modules.setdefault(module, []).append(part)
    return modules


def count_groups(k: int, group_size: int | None) -> int | str:
    """Return the number of groups as a size in a `Shape`. Any number fits if the settings give no group size."""
    return "groups" if group_size is None else 1 if group_size == -1 else ceil_div(k, group_size)


@dataclass
class StoredLayer(LayerNames):
    """A reader takes each tensor that it knows, which checks it. Any tensor that is left over is an error."""

    shape: tuple[int, int]
    """N and K, according to the model's config."""
    tensors: dict[str, Tensor]
    """The memory-mapped tensors, by the last part of their names. The bias is not among them."""
    device: torch.device | str = "cpu"
    """The device to which a tensor moves when it is taken."""
    is_expert: bool = False

    def __contains__(self, part: str) -> bool:
        return part in self.tensors

    def first_present(self, *parts: str) -> str:
        """Return the name that the layer uses. If it uses none, return the first, for the error message."""
        return next((part for part in parts if part in self), parts[0])

    def take(self, part: str, dtypes: Sequence[torch.dtype], *shapes: Shape) -> Tensor:
        if part not in self:
            raise ValueError(f"{self.name}.{part} is missing")
        tensor = self.tensors.pop(part)
        if tensor.dtype not in dtypes:
            raise ValueError(f"{self.name}.{part} is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
        if not fits(tensor, *shapes):
            raise ValueError(f"{self.name}.{part} is {list(tensor.shape)}, but the config says {spell_shapes(shapes)}")
        return tensor.to(self.device)

    def take_weight_scale(self, part: str, largest_code: int, *shapes: Shape, inverse: bool = False) -> Tensor:
        """Return the codes' multiplier."""
        scale = self._take_scale(part, *shapes)
        scale = scale.reciprocal() if inverse else scale
        self.check_weight_scale(part, scale, largest_code, inverse)
        return scale

    def check_weight_scale(self, part: str, scale: Tensor, largest_code: float, inverse: bool) -> None:
        """An implausible multiplier means an unknown convention or a damaged file."""
        weights = largest_code * scale.abs()
        mean, largest = float(weights.mean()), float(weights.max())
        if mean > _LARGEST_MEAN_WEIGHT or not 0 < largest <= _LARGEST_WEIGHT:
            raise ValueError(
                f"{self.name}.{part} gives weights of up to {largest:.3g}, which no trained layer has: it is damaged, "
                f"or the codes are not {'divided' if inverse else 'multiplied'} by it as the settings say"
            )

    def take_input_scale(self, part: str) -> Tensor:
        scale = self._take_scale(part, *ONE_ELEMENT)
        if not 0 < scale <= _LARGEST_INPUT_SCALE:
            raise ValueError(f"{self.name}.{part} must be positive and at most 2^16, got {float(scale)}")
        return scale

    def drop_input_scale(self) -> None:
        """Activations that are dynamic, or stay in floating point, do not use a scale that calibration left."""
        for part in ("input_scale", "activation_scale", "input_global_scale"):
            self.tensors.pop(part, None)

    def check_all_taken(self) -> None:
        for part in self.tensors:
            raise ValueError(f"{self.name}.{part} has no meaning under the checkpoint's quantization settings")

    def _take_scale(self, part: str, *shapes: Shape) -> Tensor:
        scale = self.take(part, SCALES, *shapes).float()
        if not scale.isfinite().all():
            raise ValueError(f"{self.name}.{part} holds NaN or infinity")
        return scale
