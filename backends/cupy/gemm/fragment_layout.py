"""4-bit weights prepacked as MMA fragments: the order in which a warp holds a 16 x 16 A operand (ptx/mma.cuh).

Rows are padded to tiles of 16 and columns to blocks of 64. A lane's 16 contiguous bytes feed four mmas, a word each:

    codes   int32   [tile, (block, quad, lane_in_quad, mma)]
            row = 16 tile + 8 lower + quad;  column = 64 block + 16 mma + 8 right + 2 lane_in_quad + odd
            in nibble 4 odd + 2 right + lower, so that one shift and one mask yield two neighbouring columns
    scales  float32 [tile, (group, quad, lower)]
    zeros   uint8   likewise

Columns keep their order, so tokens need no shuffle.
"""

from torch import Tensor
from torch.nn.functional import pad

from infiniops.backend import Layout
from infiniops.formats.nibbles import pack_nibbles, unpack_nibbles
from infiniops.formats.w4 import W4Weight
from infiniops.utils.arithmetic import ceil_div


def stage_groups(columns: int, group_width: int, start: int) -> int:
    """Return the most groups that a pipeline stage can touch: `StageGroups::COUNT` in w4_dequantize.cuh."""
    nested = start % group_width == 0 or (start == columns and group_width % columns == 0)
    return ceil_div(columns, group_width) if nested else columns // group_width + 2


def _pack(weight: W4Weight) -> tuple[Tensor, Tensor, Tensor]:
    n, k = weight.shape
    tiles, blocks = ceil_div(n, 16), ceil_div(k, 64)
    words = pad(weight.codes, (0, 8 * blocks - weight.codes.shape[1], 0, -n % 16))
    # [tile, lower, quad, block, mma, right, lane_in_quad, odd]
    codes = unpack_nibbles(words).view(tiles, 2, 8, blocks, 4, 2, 4, 2).permute(0, 3, 2, 6, 4, 7, 5, 1)

    def by_tile(values: Tensor) -> Tensor:
        return pad(values, (0, 0, 0, -n % 16)).view(tiles, 2, 8, values.shape[1]).permute(0, 3, 2, 1).flatten(1)

    return pack_nibbles(codes.flatten(1)), by_tile(weight.scales), by_tile(weight.zeros)


def _unpack(weight: W4Weight) -> tuple[Tensor, Tensor, Tensor]:
    n, k = weight.shape
    tiles, blocks = ceil_div(n, 16), ceil_div(k, 64)
    # [tile, block, quad, lane_in_quad, mma, odd, right, lower]
    codes = unpack_nibbles(weight.codes).view(tiles, blocks, 8, 4, 4, 2, 2, 2).permute(0, 7, 2, 1, 4, 6, 3, 5)

    def by_row(values: Tensor) -> Tensor:
        return values.view(tiles, values.shape[1] // 16, 8, 2).permute(0, 3, 2, 1).flatten(0, 2)[:n]

    return pack_nibbles(codes.reshape(16 * tiles, 64 * blocks)[:n, :k]), by_row(weight.scales), by_row(weight.zeros)


FRAGMENTS = Layout("mma_fragments", _pack, _unpack)
