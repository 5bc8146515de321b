"""One quantized linear layer, as a checkpoint holds it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..utils.checks import SCALES, Shape, fits, spell_shapes

ONE_ELEMENT: tuple[Shape, ...] = ((), (1,), (1, 1))
WORDS = (torch.int32,)
EIGHTS = 0x88888888 - 2**32
"""A word whose nibbles are all 8."""

_LARGEST_USUAL_WEIGHT = 2**11
"""Of the mean over a layer's scales. Trained weights stay far below it, and inverted scales give far more."""
_LARGEST_WEIGHT = 2**17
"""Of an outlier: the whole span of float16."""
_LARGEST_INPUT_SCALE = 2**16
"""Past it, every activation of float16's range would round to a step or less."""

_PARTS = {"qweight", "qzeros", "scales", "g_idx", "scale", "weight_packed", "weight_scale", "weight_scale_inv"}
_PARTS |= {"weight_shape", "weight_zero_point", "weight_g_idx", "input_scale", "input_zero_point", "activation_scale"}


def is_quantized_part(part: str, tensor: Tensor) -> bool:
    """Whether a linear layer's tensor shows it to be quantized. Every library matches its skip lists differently."""
    return part in _PARTS or (part == "weight" and (tensor.itemsize == 1 or not tensor.is_floating_point()))


def parts_by_owner(keys: Iterable[str]) -> dict[str, list[str]]:
    """The last parts of tensors' names, by the name of the module that has them."""
    owners: dict[str, list[str]] = {}
    for owner, _, part in (key.rpartition(".") for key in keys):
        owners.setdefault(owner, []).append(part)
    return owners


@dataclass
class StoredLayer:
    """A format takes the tensors that it knows, checked, and any that are left are an error."""

    name: str
    """In the checkpoint."""
    module_name: str
    """In the model, where `transformers` may have renamed it."""
    class_name: str
    """Of the module in the architecture."""
    shape: tuple[int, int]
    """N and K, by the model's config."""
    tensors: dict[str, Tensor]
    """By the last part of their names; on the CPU and memory-mapped. The bias is not among them."""
    device: torch.device | str = "cpu"
    """Where a tensor goes when it is taken."""

    def __contains__(self, part: str) -> bool:
        return part in self.tensors

    def spelling(self, *parts: str) -> str:
        """The one that is present, or else the first."""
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
        """The multiplier of the codes. One of an absurd size shows a convention that we do not know, or damage."""
        scale = self._take_scale(part, *shapes)
        scale = scale.reciprocal() if inverse else scale
        weights = largest_code * scale.abs()
        usual, largest = float(weights.mean()), float(weights.max())
        if usual > _LARGEST_USUAL_WEIGHT or not 0 < largest <= _LARGEST_WEIGHT:
            raise ValueError(
                f"{self.name}.{part} gives weights of up to {largest:.3g}, which no trained layer has: it is damaged, "
                f"or the codes are not {'divided' if inverse else 'multiplied'} by it as the settings say"
            )
        return scale

    def take_input_scale(self, part: str) -> Tensor:
        scale = self._take_scale(part, *ONE_ELEMENT)
        if not 0 < scale <= _LARGEST_INPUT_SCALE:
            raise ValueError(f"{self.name}.{part} must be positive and at most 2^16, got {float(scale)}")
        return scale

    def drop_input_scale(self) -> None:
        """Where activations are dynamic, one that calibration left behind is not used."""
        for part in ("input_scale", "activation_scale"):
            self.tensors.pop(part, None)

    def check_all_taken(self) -> None:
        for part in self.tensors:
            raise ValueError(f"{self.name}.{part} has no meaning under the checkpoint's quantization settings")

    def _take_scale(self, part: str, *shapes: Shape) -> Tensor:
        scale = self.take(part, SCALES, *shapes).float()
        if not scale.isfinite().all():
            raise ValueError(f"{self.name}.{part} holds NaN or infinity")
        return scale
