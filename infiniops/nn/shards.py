"""Building one rank's shard of a linear layer."""

from typing import Any, TypeVar

from torch import nn

from ..utils.slices import FEATURES, own, slice_of_rank, take

Layer = TypeVar("Layer", bound=nn.Module)


def begin_shard(
    layer: Layer, dim: int, rank: int, world_size: int, block: tuple[int, int] = (1, 1)
) -> tuple[Layer, slice]:
    """A shard that lacks only its weight, and which of the layer's outputs or inputs it takes."""
    shape = tuple(getattr(layer, name) for name in FEATURES)
    part = slice_of_rank(f"{type(layer).__name__}.shard", shape, dim, rank, world_size, block)
    shard = hollow_copy(layer)
    setattr(shard, FEATURES[dim], part.stop - part.start)
    if "bias" in layer._parameters:
        bias = layer._parameters["bias"]
        kept = None if bias is None or (dim == 1 and rank > 0) else own(bias if dim == 1 else bias[part])
        shard.register_parameter("bias", None if kept is None else nn.Parameter(kept, requires_grad=False))
    return shard, part


def shard_float(linear: nn.Linear, dim: int, rank: int, world_size: int) -> nn.Linear:
    """As `QuantizedLinear.shard`, for a float layer. Of a memory-mapped weight, only the slice is read."""
    shard, part = begin_shard(linear, dim, rank, world_size)
    shard.weight = nn.Parameter(own(take(linear.weight, dim, part)), requires_grad=False)
    return shard


def hollow_copy(layer: Layer) -> Layer:
    """A layer of the same class and settings, with no tensors and no hooks."""
    copy = type(layer).__new__(type(layer))
    nn.Module.__init__(copy)
    vars(copy).update(settings_of(layer))
    return copy


def settings_of(layer: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if name[0] != "_" and name != "forward"}
