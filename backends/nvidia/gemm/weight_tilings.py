"""The choice of tiles for the GEMM by a `QuantizedWeight`. The rules come from timings on Hopper."""

import math
from typing import NamedTuple

import torch

from infiniops.backend import Call, Device, Gemm, Mixture, Tunable
from infiniops.utils.arithmetic import ceil_div

from .tiles import Tiles
from .weight_parts import Parts

_FULL = 1.6
"""The programs for each SM that fill a GPU."""


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    slices: int = 1
    """The runs of `k` columns that a program's warps multiply side by side."""
    splits: int = 1
    """The programs that share a tile's K. A second kernel adds their sums."""

    @property
    def is_large(self) -> bool:
        return self.m * self.n >= 128 * 128

    def tiles(self, device: Device) -> Tiles:
        return Tiles(*self[:5]).fitted(device)


class Form(NamedTuple):
    """What the tiles for a packed weight depend on, besides the sizes."""

    encoding: str
    dtype: torch.dtype
    group_width: int | None
    """None for whole rows."""
    quantized_tokens: bool

    def __str__(self) -> str:
        tokens = "int8" if self.quantized_tokens else str(self.dtype).removeprefix("torch.")
        return f"{self.encoding}_{tokens}_{self.group_width or 'rows'}"

    @property
    def must_scale_sums(self) -> bool:
        """Quantized tokens allow no rounding of the weights, and float16 would round scaled ones."""
        return self.quantized_tokens and self.dtype == torch.float16 and self.group_width is not None

    def scales_sums(self, tiling: Tiling) -> bool:
        """Whether the scales multiply each step's sums, and not the weights. With a few tokens that is less work."""
        in_one_group = self.encoding.startswith("uint") and bool(self.group_width and self.group_width % tiling.k == 0)
        return self.must_scale_sums or (in_one_group and tiling.slices > 1)


def tile_height(device: Device, rows: int, packed: bool) -> int:
    """The tokens of the tile that suits a batch. AMD's matrix cores take no fewer than 16."""
    if packed and rows <= 8 and device.vendor == "nvidia":
        return 1 if rows == 1 else 8
    return max(rows, 16) if rows <= 32 else 64 if rows <= (128 if packed else 256) else 128


def plain_tiling(device: Device, rows: int, dtype: torch.dtype, parts: Parts) -> Tiling:
    """Choose tiles whose K divides the group size, so that each row of a tile has one scale and one zero point.

    int8 tensor cores take no fewer than 32 columns, so with groups of 16, 48 and so on half of a tile is masked.
    """
    m, k = tile_height(device, rows, False), math.gcd(parts.longest_step, 32 if dtype == torch.float32 else 128)
    k = max(k, 32) if dtype == torch.int8 else k
    if m <= 32:
        return Tiling(m, 32, k, warps=2, stages=4)
    return Tiling(m, 64, k, warps=4, stages=3) if m == 64 else Tiling(m, 128, min(k, 64), warps=8, stages=3)


def _candidates(call: Call[Gemm], form: Form) -> list[Tiling]:
    """The first is the largest tile that fills the GPU, or else the smallest with its K split."""
    device, (n, k, _) = call.device, call.problem
    shapes = _shapes(device, 128 if call.rows >= 128 else tile_height(device, call.rows, True), call.rows, form)

    def programs(tiling: Tiling) -> int:
        return ceil_div(call.rows, tiling.m) * ceil_div(n, tiling.n) * tiling.splits

    def splits(tiling: Tiling) -> list[Tiling]:
        """More programs than run at once, or fewer than 512 columns for each, gain nothing."""
        at_once = (2 if tiling.is_large else 3) * device.sm_count
        most = 1 if tiling.slices > 1 else min(at_once // programs(tiling), k // 512)
        return [tiling._replace(splits=count) for count in (8, 4, 2, 1) if count <= max(most, 1)]

    def fills(tiling: Tiling) -> bool:
        """A large tile is worth keeping even if it needs a split."""
        return programs(splits(tiling)[0] if tiling.is_large else tiling) >= _FULL * device.sm_count

    first = next(filter(fills, shapes), shapes[-1])
    return list(dict.fromkeys([splits(first)[0], *(each for shape in shapes for each in splits(shape))]))


TILINGS = Tunable("nvidia.weight_gemm", _candidates)


def expert_tiling(call: Call[Mixture], gemm: Gemm, form: Form, rows: int) -> Tiling:
    """The tiles have the height that the pairs are sorted into, and are never split."""
    height, pairs = tile_height(call.device, rows, packed=True), call.rows * call.problem.top_k
    shapes = [each for each in _shapes(call.device, height, rows, form) if each.m == height]
    row_tiles = max(min(pairs, call.problem.experts), pairs // height)
    full = (each for each in shapes if row_tiles * ceil_div(gemm.n, each.n) >= _FULL * call.device.sm_count)
    return next(full, shapes[-1])


def _shapes(device: Device, m: int, rows: int, form: Form) -> list[Tiling]:
    """The tiles of up to `m` tokens that suit a batch of `rows`. Those for the largest weights come first."""
    if form.dtype == torch.float32:  # A word of MXFP4's scales covers 64 columns.
        k = 64 if form.encoding == "mxfp4" else 32
        return [Tiling(m, 32, k, warps=4, stages=2, slices=4) if rows <= 8 else Tiling(m, 64, k, warps=4, stages=2)]
    k = math.gcd(128, form.group_width or 0) if form.must_scale_sums else 128
    if rows <= 8:
        return [Tiling(m, 32, k, warps=4, stages=stages, slices=4) for stages in (3, 4)]
    if form.must_scale_sums:  # That needs twice the registers.
        return [Tiling(m, 64, k, warps=4, stages=3)]
    if m <= 32:
        wide = Tiling(m, 128, 128, warps=8, stages=4) if device.has_wgmma else Tiling(m, 128, 128, warps=4, stages=3)
        return [wide, Tiling(m, 64, 128, warps=4, stages=4)]
    if not device.has_wgmma:
        # Warps that share rows each decode them, so these tiles are long along N.
        # The compiler sends the longest through shared memory if it needs a row's zero point or float16's units.
        longest = [Tiling(64, 256, 64, warps=4, stages=4)] if form.dtype == torch.bfloat16 and form.group_width else []
        tall = [] if m == 64 else [Tiling(128, 128, 64, warps=4, stages=3)]
        return [*longest, *tall, Tiling(64, 128, 64, warps=4, stages=4)]
    if m == 64:
        return [Tiling(64, 128, 128, warps=8, stages=3), Tiling(64, 64, 128, warps=4, stages=3)]
    return [Tiling(128, n, 64, warps=4, stages=4) for n in (128, 64)]
