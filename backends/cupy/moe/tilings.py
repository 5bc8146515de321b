"""The tile heuristics of the expert GEMMs. The routing is unknown on the host, so they assume that it is uniform."""

from math import sqrt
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
    if wgmma and likely_most > 8:
        # A tile multiplies only the rows that it has. But a higher one leaves room for too few pipeline stages.
        return WgmmaTiling(next((each for each in (32, 64) if each >= likely_most), 96), depth=token_size)
    tokens = next((each for each in (8, 16, 32) if each >= likely_most), 64)
    if tokens <= 16:
        return Tiling(tokens, row_tiles=2, row_warps=2, k_warps=2, stages=3 if k > 1024 else 2)
    return Tiling(tokens, row_tiles=2, row_warps=4, k_warps=1, stages=3)
