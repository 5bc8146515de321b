"""The names of the schemes, and a description of how a checkpoint quantizes a layer, whichever library wrote it."""

from dataclasses import dataclass
from typing import Any

from ..formats.block_scales import BLOCK
from ..formats.schemes import FORMATS

SCHEMES = FORMATS.keys()
KV_CACHES = ("fp8", "int8")
DEFAULT_GROUP_SIZE = 128
FIXED_GROUP_SIZES = {"fp8a16": -1, "mxfp4": 32, "nvfp4": 16}
"""The weight-only schemes whose format fixes how many inputs share a scale."""


@dataclass
class LayerNames:
    """The names by which a checkpoint's settings may select a layer."""

    name: str
    """The layer's name in the checkpoint."""
    module_name: str
    """Its name in the model, where `transformers` may have renamed it."""
    class_name: str
    """The class of its module in the architecture."""


@dataclass(frozen=True)
class LayerScheme:
    """How one layer's weight is quantized and stored, and how its activations are quantized."""

    name: str
    """One of `SCHEMES`."""
    strategy: str = "channel"
    """What one weight scale covers, in compressed-tensors' words: "tensor", "channel", "group" or "block".

    NVFP4 has "tensor_group": a scale for each group, and another for the matrix.
    """
    group_size: int | None = -1
    """-1 means whole rows. None means that the settings give no size, so the shape of the scales decides."""
    symmetric: bool = True
    act_order: bool = False
    static_input: bool = False
    """Whether the checkpoint stores the activations' scale. Otherwise it is computed for each token."""
    symmetric_input: bool = True
    input_group_size: int = BLOCK
    """The activations' group size under block scales. Where 128 does not divide K, it is a size that does."""
    input_limit: float | None = None
    """The magnitude at which dynamic fp8 activations saturate."""
    inverse_scale: bool = False
    """Whether the codes are divided by the stored weight scale, and not multiplied."""
    e8m0_scale: bool = False
    """Whether a weight scale that is stored as uint8 is an E8M0 exponent."""
    layout: str = "compressed-tensors"
    """How the tensors are named and packed. It selects one of `checkpoints.READERS`."""

    @property
    def config_arguments(self) -> dict[str, Any]:
        """The `scheme`, `group_size` and `symmetric` of the `QuantizationConfig` that gives such a layer."""
        has_groups, size = "group_size" in FORMATS[self.name].setting_fields, self.group_size
        # A size that is no multiple of 16 loads only as a wider group's repeated scales, and the tensors give its size.
        size_is_known = has_groups and size and (size == -1 or size % 16 == 0)
        return {
            "scheme": self.name,
            "group_size": size if size_is_known else DEFAULT_GROUP_SIZE,
            "symmetric": has_groups and self.symmetric,
        }


def fp4_scheme(name: str, layout: str = "compressed-tensors") -> LayerScheme:
    return LayerScheme(name, "tensor_group" if name == "nvfp4" else "group", FIXED_GROUP_SIZES[name], layout=layout)


def require_group_size(size: int | None) -> None:
    if size is not None and size != -1 and (size <= 0 or size % 16):
        raise NotImplementedError(f"group_size = {size} is not supported, only -1 or a multiple of 16")
