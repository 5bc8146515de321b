"""The tile heuristics of the expert GEMMs. The routing is unknown on the host, so they assume that it is uniform."""

from math import sqrt
from typing import NamedTuple

from infiniops.backend import Call, Mixture
from infiniops.formats.schemes import QUANTIZED_ACTIVATIONS
from infiniops.utils.arithmetic import ceil_div

from ..formats.weight_formats import KERNEL_FORMATS
from ..gemm.multistage import Tiling

_LARGEST_CLUSTER = 8


class WgmmaTiling(NamedTuple):
    tokens: int
    depth: int
    """A pipeline stage holds this many times 128 bytes of each token."""
    outputs: int = 256
    blocks_per_sm: int = 1


def choose_tiling(call: Call[Mixture], gated: bool, scheme: str, wgmma: bool) -> Tiling | WgmmaTiling:
    """Return the tiling of one of a layer's two GEMMs. Both get the same `tokens`, as they share the sorted tiles."""
    experts, hidden, intermediate, top_k = call.problem
    mean, (n, k) = call.rows * top_k / experts, (2 * intermediate, hidden) if gated else (hidden, intermediate)
    if call.rows == 1 or mean <= 1 / 4:  # So few pairs share an expert that sorting them would cost more than it saves.
        k_warps = 8 if k > 2048 and not gated else 4
        sums = not gated and call.device.has_clusters and 1 < top_k <= _LARGEST_CLUSTER
        return Tiling(1, row_tiles=2, row_warps=1, k_warps=k_warps, stages=3, cluster=top_k if sums else 1)
    likely_most = min(mean + 2 * sqrt(mean), call.rows)
    if wgmma and likely_most > 8:
        tilings = _wgmma_tilings(scheme, likely_most, k)
        return min(tilings, key=lambda each: _outputs_per_sm(call, each, n, likely_most))
    tokens = next((each for each in (8, 16, 32) if each >= likely_most), 64)
    if tokens <= 16:
        return Tiling(tokens, row_tiles=2, row_warps=2, k_warps=2, stages=3 if k > 1024 else 2)
    return Tiling(tokens, row_tiles=2, row_warps=4, k_warps=1, stages=3)


def _wgmma_tilings(scheme: str, rows: float, k: int) -> list[WgmmaTiling]:
    """A tile multiplies only the rows that it has. But a higher one leaves room for too few pipeline stages."""
    tokens = next((each for each in (32, 64) if each >= rows), 96)
    if scheme in QUANTIZED_ACTIVATIONS:
        return [WgmmaTiling(tokens, depth=1)]
    if KERNEL_FORMATS[scheme].bits == 8:
        return [WgmmaTiling(tokens, depth=2)]
    # With 4 bits, an SM has room for three or four consumer warpgroups, which hide each other's dequantization.
    if tokens == 96:
        return [WgmmaTiling(96, 2, 384), WgmmaTiling(96, 2, 256)]
    # Only MXFP4's scales leave room for three deep stages. They fit at 80 tokens and not at 64, whose epilogue
    # needs larger staging buffers.
    tokens = 80 if tokens == 64 and scheme == "mxfp4" else tokens
    deep = [WgmmaTiling(tokens, 3, 384)] if scheme == "mxfp4" and k % 192 == 0 else []
    if tokens > 32:
        return [*deep, WgmmaTiling(tokens, 2, 256)]
    return [*deep, WgmmaTiling(32, 2, 256, blocks_per_sm=2), WgmmaTiling(32, 2, 128, blocks_per_sm=3)]


def _outputs_per_sm(call: Call[Mixture], tiling: WgmmaTiling, n: int, rows: float) -> int:
    """Estimate the busiest SM's work, with the padding of the last tile of outputs and of the last wave."""
    tiles = call.problem.experts * ceil_div(int(rows), tiling.tokens) * ceil_div(n, tiling.outputs)
    return ceil_div(tiles, call.device.sm_count * tiling.blocks_per_sm) * tiling.blocks_per_sm * tiling.outputs
