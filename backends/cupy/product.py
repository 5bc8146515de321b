"""The tiling and the launch of product.cuh, which both matrix products share."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from infiniops.backend import Call
from infiniops.planning import ceil_div

from .compiler import Setting
from .kernel import Kernel, tile_bytes, view

WARP_K = 128


class Tiling(NamedTuple):
    """The constants of product.cuh, which has a diagram."""

    tokens: int
    row_tiles: int
    row_warps: int
    k_warps: int
    stages: int

    @property
    def outputs(self) -> int:
        return 16 * self.row_tiles * self.row_warps

    @property
    def stage_k(self) -> int:
        return self.k_warps * WARP_K

    def shrunk(self) -> "Tiling":
        """One step down in shared memory: fewer stages, then fewer warps along K, keeping a thread for each output."""
        if self.stages > 2:
            return self._replace(stages=self.stages - 1)
        return self._replace(k_warps=self.k_warps // 2, row_tiles=min(self.row_tiles, self.k_warps))


def tiles_per_sm(call: Call) -> int:
    """How many tiles of 16 outputs fall to each SM.

    Every block reads all of its tokens from L2. With one or two that is cheap, and many small blocks balance best; with
    more, a block should take its SM's whole share of the outputs.
    """
    return ceil_div(call.sizes[0], 16 * call.device.sm_count)


class Product:
    """A product's kernel, with the tiling shrunk until it fits the device."""

    def __init__(
        self, name: str, call: Call, tiling: Tiling, stage_bytes: Callable[[Tiling], int], **settings: Setting
    ) -> None:
        def shared_bytes(t: Tiling) -> int:
            return max(t.stages * stage_bytes(t), tile_bytes(1, 4 * t.k_warps * t.tokens * (t.outputs + 4)))

        while shared_bytes(tiling) > call.device.shared_memory:
            tiling = tiling.shrunk()
        constants = {field.upper(): value for field, value in tiling._asdict().items()}
        threads = 32 * tiling.row_warps * tiling.k_warps
        self._kernel = Kernel(name, call.device, threads, shared_bytes(tiling), WARP_K=WARP_K, **constants, **settings)
        self._tokens, self._outputs = tiling.tokens, tiling.outputs

    def launch(self, operands: tuple[int, ...], out: Tensor, bias: Tensor | None, k: int, groups: int = 0) -> None:
        m, n = out.shape
        blocks = (ceil_div(m, self._tokens) + groups) * ceil_div(n, self._outputs)
        self._kernel.launch(blocks, *operands, out.data_ptr(), *view(bias), m, n, k)
