"""Where a layer may be cut among ranks, and what each rank gets."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...formats.block_scales import BLOCK
from ...utils.checks import Checks

Layer = TypeVar("Layer", bound=nn.Module)

_FEATURES = ("out_features", "in_features")
_LARGEST_LISTED = 64


def can_cut(size: int, world_size: int, block_scales: bool) -> bool:
    """Into equal slices. Blocks count from a slice's start, so it must start with a block, or lie inside one."""
    if size % world_size:
        return False
    width = size // world_size
    starts = (rank * width % BLOCK for rank in range(world_size))
    return not block_scales or all(start == 0 or start + width <= BLOCK for start in starts)


def sizes_that_work(works: Callable[[int], bool]) -> str:
    sizes = ", ".join(str(size) for size in range(1, _LARGEST_LISTED + 1) if works(size))
    return f"world sizes that work, up to {_LARGEST_LISTED}: {sizes}"


def begin_shard(layer: Layer, dim: int, rank: int, world_size: int, block_scales: bool = False) -> tuple[Layer, slice]:
    """A shard that lacks only its weight, and which of the layer's outputs or inputs it takes."""
    check = Checks(f"{type(layer).__name__}.shard")
    for name, value in {"dim": dim, "rank": rank, "world_size": world_size}.items():
        if type(value) is not int:
            raise TypeError(check.wrong(name, "an int", repr(value)))
    if dim not in (0, 1):
        raise ValueError(check.wrong("dim", "0 for outputs or 1 for inputs", dim))
    if world_size < 1:
        raise ValueError(check.wrong("world_size", "1 or more", world_size))
    if not 0 <= rank < world_size:
        raise ValueError(check.wrong("rank", f"from 0 to {world_size - 1}", rank))
    size = getattr(layer, _FEATURES[dim])
    if not can_cut(size, world_size, block_scales):
        blocks = f" along its blocks of {BLOCK}" * block_scales
        raise ValueError(
            f"{check.operator}: {_FEATURES[dim]}={size} cannot be cut into {world_size} equal slices{blocks}; "
            + sizes_that_work(lambda each: can_cut(size, each, block_scales))
        )
    width, shard = size // world_size, hollow_copy(layer)
    part = slice(rank * width, (rank + 1) * width)
    setattr(shard, _FEATURES[dim], width)
    if "bias" in layer._parameters:
        bias = layer._parameters["bias"]
        kept = None if bias is None or (dim == 1 and rank > 0) else own(bias if dim == 1 else bias[part])
        shard.register_parameter("bias", None if kept is None else nn.Parameter(kept, requires_grad=False))
    return shard, part


def shard_float(linear: nn.Linear, dim: int, rank: int, world_size: int) -> nn.Linear:
    """As `QuantizedModule.shard`. Of a memory-mapped weight, only the slice is read."""
    shard, part = begin_shard(linear, dim, rank, world_size)
    shard.weight = nn.Parameter(own(take(linear.weight, dim, part)), requires_grad=False)
    return shard


def take(weight: Tensor, dim: int, part: slice) -> Tensor:
    """Some outputs (0) or inputs (1) of [..., N, K]."""
    return weight[..., part, :] if dim == 0 else weight[..., part]


def own(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def hollow_copy(layer: Layer) -> Layer:
    """Its class and settings, with no tensors and no hooks."""
    copy = type(layer).__new__(type(layer))
    nn.Module.__init__(copy)
    vars(copy).update(settings_of(layer))
    return copy


def settings_of(layer: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if name[0] != "_" and name != "forward"}
