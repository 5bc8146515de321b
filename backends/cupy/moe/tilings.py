"""The tile heuristics of the expert GEMMs. The routing is unknown on the host, so they assume that it is uniform."""

from math import ceil, sqrt
from typing import NamedTuple

from infiniops.backend import Call, Mixture

from ..gemm.multistage import Tiling

WGMMA_OUTPUTS = 256


class WgmmaTiling(NamedTuple):
    tokens: int
    depth: int
    """A pipeline stage holds this many times 128 bytes of each token."""


def choose_tiling(call: Call[Mixture], gated: bool, token_size: int, wgmma: bool) -> Tiling | WgmmaTiling:
    """Return the tiling of one of a layer's two GEMMs. Both get the same `tokens`, as they share the sorted tiles."""
    experts, hidden, intermediate, top_k = call.problem
    mean, k = call.rows * top_k / experts, hidden if gated else intermediate
    if call.rows == 1 or mean <= 1 / 4:  # So few pairs share an expert that sorting them would cost more than it saves.
        k_warps = 8 if k > 2048 and not gated else 4
        return Tiling(1, row_tiles=2, row_warps=1, k_warps=k_warps, stages=3)
    likely_most = min(mean + 2 * sqrt(mean), call.rows)
    if wgmma and likely_most > 16:
        return _wgmma(likely_most, token_size)
    tokens = next((each for each in (8, 16, 32) if each >= likely_most), 64)
    if tokens <= 16:
        return Tiling(tokens, row_tiles=2, row_warps=2, k_warps=2, stages=3)
    return Tiling(tokens, row_tiles=2, row_warps=4, k_warps=1, stages=3)


def _wgmma(rows: float, token_size: int) -> WgmmaTiling:
    """Choose the tile height that covers an expert's rows soonest. A tile's weights cost as much as 64 tokens."""
    heights = (32, 48, 64, 96, 128, *(144, 160) * (token_size == 2))  # Registers limit them.
    tokens = min(heights, key=lambda height: ceil(rows / height) * (height + 64))
    return WgmmaTiling(tokens, depth=token_size)
