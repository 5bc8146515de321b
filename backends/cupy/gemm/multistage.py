"""The tiling and the launch of the multistage GEMM (multistage.cuh), which all the small-batch GEMMs share."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from infiniops.backend import Device, Plan
from infiniops.utils.arithmetic import ceil_div

from ..jit.arguments import tile_bytes, view
from ..jit.compiler import Setting
from ..jit.kernel import Field, Kernel

WARP_K = 128


class Tiling(NamedTuple):
    """The constants of multistage.cuh. warp_tiling.cuh has a diagram."""

    tokens: int
    row_tiles: int
    row_warps: int
    k_warps: int
    stages: int
    cluster: int = 1

    @property
    def outputs(self) -> int:
        return 16 * self.row_tiles * self.row_warps

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.k_warps

    @property
    def stage_k(self) -> int:
        return self.k_warps * WARP_K

    def storage_bytes(self, stage_bytes: int) -> int:
        """Return the size of a `GemmStorage`, whose sliced-K partial sums reuse the memory of the stages."""
        partials = tile_bytes(1, 4 * self.k_warps * self.tokens * (self.outputs + 4))
        dsmem = tile_bytes(1, 4 * self.tokens * self.outputs * (self.cluster > 1) + 32)
        return max(self.stages * stage_bytes, partials) + dsmem

    def constants(self) -> dict[str, int]:
        return {"WARP_K": WARP_K, **{field.upper(): value for field, value in self._asdict().items()}}

    def shrunk(self) -> "Tiling":
        """Return the next smaller tiling: fewer stages, or else fewer warps, with a thread for each output."""
        if self.stages > 2:
            return self._replace(stages=self.stages - 1)
        if self.k_warps == 1:
            return self._replace(row_warps=self.row_warps // 2)
        return self._replace(k_warps=self.k_warps // 2, row_tiles=min(self.row_tiles, self.k_warps))


def variations(default: Tiling) -> list[Tiling]:
    """Return the heuristic's tiling, followed by its neighbours for the tuner to try."""
    others = [
        *(default._replace(row_tiles=tiles) for tiles in (1, 2, 3, 4) if tiles * default.tokens <= 128),
        *(default._replace(k_warps=warps) for warps in (default.k_warps // 2, 2 * default.k_warps)),
        *(default._replace(stages=stages) for stages in (default.stages - 1, default.stages + 1) if stages >= 2),
        default._replace(row_warps=2 * default.row_warps, k_warps=default.k_warps // 2),
    ]
    return list(dict.fromkeys([default, *(each for each in others if each.outputs <= each.threads <= 512)]))


class MultistageGemm:
    """A multistage GEMM kernel, with its tiling shrunk until it fits in shared memory."""

    def __init__(
        self, name: str, device: Device, tiling: Tiling, shared_bytes: Callable[[Tiling], int], **settings: Setting
    ) -> None:
        while shared_bytes(tiling) > device.shared_memory:
            tiling = tiling.shrunk()
        self._kernel = Kernel(
            name, device, tiling.threads, shared_bytes(tiling), tiling.cluster, **tiling.constants(), **settings
        )
        self._tiling = tiling

    def plan(
        self, plan: Plan, operands: tuple[Field, ...], out: Tensor, bias: Tensor | None, k: int, groups: int = 0
    ) -> None:
        """Add the launch to a plan. Each of the `groups` starts on a new tile, so each may need one more tile row."""
        m, n = out.shape
        blocks = (ceil_div(m, self._tiling.tokens) + groups) * ceil_div(n, self._tiling.outputs) * self._tiling.cluster
        self._kernel.plan(plan, blocks, *operands, out, *view(bias), m, n, k)
