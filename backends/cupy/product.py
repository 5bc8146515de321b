"""The tiling and the launch of product.cuh, which both matrix products share."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from infiniops.backend import Call
from infiniops.planning import ceil_div

from .compiler import Setting
from .kernel import Kernel, view


class Tiling(NamedTuple):
    """The constants of product.cuh, which has a diagram."""

    tokens: int
    row_tiles: int
    row_warps: int
    k_warps: int
    warp_k: int
    stages: int
    prefetched_stages: int

    @property
    def outputs(self) -> int:
        return 16 * self.row_tiles * self.row_warps

    @property
    def stage_k(self) -> int:
        return self.k_warps * self.warp_k


class Product:
    """A product's kernel. A tiling too large for the device gives up stages, then the warps that divide K."""

    def __init__(
        self, name: str, call: Call, tiling: Tiling, stage_bytes: Callable[[Tiling], int], **settings: Setting
    ) -> None:
        def shared_bytes(t: Tiling) -> int:
            return max(t.stages * stage_bytes(t), 4 * t.k_warps * t.tokens * (t.outputs + 4))

        while shared_bytes(tiling) > call.device.shared_memory:
            shorter_ring = tiling._replace(stages=tiling.stages - 1)
            tiling = shorter_ring if tiling.stages > 2 else tiling._replace(k_warps=tiling.k_warps // 2)
        constants = {field.upper(): value for field, value in tiling._asdict().items()}
        threads = 32 * tiling.row_warps * tiling.k_warps
        self._kernel = Kernel(name, call.device, threads, shared_bytes(tiling), **constants, **settings)
        self._tokens, self._outputs = tiling.tokens, tiling.outputs

    def launch(self, operands: tuple[int, ...], out: Tensor, bias: Tensor | None, k: int) -> None:
        m, n = out.shape
        blocks = ceil_div(m, self._tokens) * ceil_div(n, self._outputs)
        self._kernel.launch(blocks, *operands, out.data_ptr(), *view(bias), m, n, k)
