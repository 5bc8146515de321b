"""Where a weight may be cut for tensor parallelism, and which slice each rank gets."""

from collections.abc import Callable

import torch
from torch import Tensor

from .checks import Checks

FEATURES = ("out_features", "in_features")
"""The names of a linear layer's two sizes, by `dim`."""

_LARGEST_LISTED = 64


def can_cut(size: int, world_size: int, block: int = 1) -> bool:
    """Whether `size` splits into equal slices, where each `block` of it shares a scale.

    Blocks count from the start of a slice, so a slice must start with a block or lie inside one.
    """
    if size % world_size:
        return False
    width = size // world_size
    starts = (rank * width % block for rank in range(world_size))
    return all(start == 0 or start + width <= block for start in starts)


def sizes_that_work(works: Callable[[int], bool]) -> str:
    sizes = ", ".join(str(size) for size in range(1, _LARGEST_LISTED + 1) if works(size))
    return f"world sizes that work, up to {_LARGEST_LISTED}: {sizes}"


def check_rank(check: Checks, rank: int, world_size: int) -> None:
    for name, value in {"rank": rank, "world_size": world_size}.items():
        if type(value) is not int:
            raise TypeError(check.wrong(name, "an int", repr(value)))
    if world_size < 1:
        raise ValueError(check.wrong("world_size", "1 or more", world_size))
    if not 0 <= rank < world_size:
        raise ValueError(check.wrong("rank", f"from 0 to {world_size - 1}", rank))


def slice_of_rank(
    caller: str, shape: tuple[int, ...], dim: int, rank: int, world_size: int, block: tuple[int, int] = (1, 1)
) -> slice:
    """Check the arguments of a `shard`, and return the rank's outputs or inputs of a weight [..., N, K]."""
    check = Checks(caller)
    if type(dim) is not int:
        raise TypeError(check.wrong("dim", "an int", repr(dim)))
    if dim not in (0, 1):
        raise ValueError(check.wrong("dim", "0 for outputs or 1 for inputs", dim))
    check_rank(check, rank, world_size)
    size = shape[dim - 2]
    if not can_cut(size, world_size, block[dim]):
        blocks = f" along its blocks of {block[dim]}" * (block[dim] > 1)
        raise ValueError(
            f"{caller}: {FEATURES[dim]}={size} cannot be cut into {world_size} equal slices{blocks}; "
            + sizes_that_work(lambda each: can_cut(size, each, block[dim]))
        )
    width = size // world_size
    return slice(rank * width, (rank + 1) * width)


def take(matrix: Tensor, dim: int, part: slice) -> Tensor:
    """A view of some rows (`dim` 0) or columns (`dim` 1)."""
    return matrix[part] if dim == 0 else matrix[:, part]


def own(tensor: Tensor) -> Tensor:
    """A contiguous copy, which keeps neither the source's storage nor its autograd graph alive."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)
