"""The tiling and the launch of multistage.cuh, which the products for small batches share."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from infiniops.backend import Call, Device, Gemm, Plan
from infiniops.utils.arithmetic import ceil_div

from ..jit.arguments import tile_bytes, view
from ..jit.compiler import Setting
from ..jit.kernel import Field, Kernel

WARP_K = 128


class Tiling(NamedTuple):
    """The constants of multistage.cuh and mainloop.cuh, which has a diagram."""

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

    def workspace_bytes(self, stage_bytes: int) -> int:
        """The size of a `GemmStorage`."""
        sums = tile_bytes(1, 4 * self.k_warps * self.tokens * (self.outputs + 4))
        mail = tile_bytes(1, 4 * self.tokens * self.outputs * (self.cluster > 1) + 32)
        return max(self.stages * stage_bytes, sums) + mail

    def constants(self) -> dict[str, int]:
        return {"WARP_K": WARP_K, **{field.upper(): value for field, value in self._asdict().items()}}

    def shrunk(self) -> "Tiling":
        """One step down in shared memory: fewer stages, then fewer warps along K, keeping a thread for each output."""
        if self.stages > 2:
            return self._replace(stages=self.stages - 1)
        return self._replace(k_warps=self.k_warps // 2, row_tiles=min(self.row_tiles, self.k_warps))


def variations(rule: Tiling) -> list[Tiling]:
    """A rule's tiling, and then its neighbours, for the tuner."""
    others = [
        *(rule._replace(row_tiles=tiles) for tiles in (1, 2, 3, 4) if tiles * rule.tokens <= 128),
        *(rule._replace(k_warps=warps) for warps in (rule.k_warps // 2, 2 * rule.k_warps)),
        *(rule._replace(stages=stages) for stages in (rule.stages - 1, rule.stages + 1) if stages >= 2),
        rule._replace(row_warps=2 * rule.row_warps, k_warps=rule.k_warps // 2),
    ]
    return list(dict.fromkeys([rule, *(each for each in others if each.outputs <= each.threads <= 512)]))


def tiles_per_sm(call: Call[Gemm]) -> int:
    """How many tiles of 16 outputs fall to each SM.

    Every block reads all of its tokens from L2. With one or two that is cheap, and many small blocks balance best; with
    more, a block should take its SM's whole share of the outputs.
    """
    return ceil_div(call.problem.n, 16 * call.device.sm_count)


class MultistageGemm:
    """A product's kernel, with the tiling shrunk until it fits the device."""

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
        m, n = out.shape
        blocks = (ceil_div(m, self._tiling.tokens) + groups) * ceil_div(n, self._tiling.outputs) * self._tiling.cluster
        self._kernel.plan(plan, blocks, *operands, out, *view(bias), m, n, k)
