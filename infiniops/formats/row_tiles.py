"""What the GPUs' layouts share: tiles of 16 rows, as in a tensor core's A operand, and the plain form of codes."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import pad

from ..utils.arithmetic import ceil_div
from ..utils.checks import FP8
from .nibbles import pack_nibbles, pack_pairs

PLAIN_CODES: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "w4a16": (4, pack_nibbles),
    "w4a8": (4, pack_nibbles),
    "w8a16": (8, lambda codes: codes),
    "fp8a16": (8, lambda codes: codes.view(FP8)),
    "mxfp4": (4, pack_pairs),
    "nvfp4": (4, pack_pairs),
}
"""By scheme, the bits of a code, and how codes of a byte each become those of the plain layout."""


def by_tile(values: Tensor, run: int = 1) -> Tensor:
    """Rearrange [row, (group, run)] as [tile, (group, quad, lower, run)], where row = 16 tile + 8 lower + quad."""
    n, length = values.shape
    return pad(values, (0, 0, 0, -n % 16)).reshape(ceil_div(n, 16), 2, 8, length // run, run).transpose(1, 3).flatten(1)


def by_row(values: Tensor, run: int = 1) -> Tensor:
    """The inverse of `by_tile`, with the padding rows left in."""
    tiles, length = len(values), values.shape[1] // 16
    return values.reshape(tiles, length // run, 8, 2, run).transpose(1, 3).reshape(16 * tiles, length)
