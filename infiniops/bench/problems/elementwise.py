"""The fused operators between a layer's GEMMs. Operands are slices of one tensor, as a fused GEMM leaves them."""

import torch
from torch import Tensor

from ...ops.add_rms_norm import add_rms_norm
from ...ops.rotate_and_cache import rotate_and_cache
from ...ops.silu_mul import silu_mul
from ...runtime.dispatch import use_backend
from ...utils.arithmetic import ceil_div
from .attention import HEADS, KV_HEADS, PAGE_SIZE
from .problem import Entry, Problem


class _Fused(Problem):
    def reference(self) -> Tensor:
        entry = self.entry()
        with use_backend("reference"):
            return entry.read(entry.function(*(operand.float() for operand in entry.operands)))


class AddRMSNorm(_Fused):
    def __init__(self, device: torch.device, m: int, k: int) -> None:
        super().__init__(device)
        self.terms, self.weight = self._normal(2, m, k), self._normal(k)
        self.nbytes = 2 * self.terms.nbytes + self.weight.nbytes

    def entry(self) -> Entry:
        return Entry(lambda terms: add_rms_norm(terms[0], terms[1], self.weight), (self.terms,), torch.stack)


class SiluMul(_Fused):
    def __init__(self, device: torch.device, m: int, k: int) -> None:
        super().__init__(device)
        self.halves = self._normal(m, 2, k)
        self.nbytes = 3 * self.halves.nbytes // 2

    def entry(self) -> Entry:
        return Entry(lambda halves: silu_mul(halves[:, 0], halves[:, 1]), (self.halves,))


class RotateAndCache(_Fused):
    """M tokens with Llama-3-8B's heads, written to shuffled slots."""

    def __init__(self, device: torch.device, m: int, head_dim: int) -> None:
        super().__init__(device)
        self.heads, angles = self._normal(m, HEADS + 2 * KV_HEADS, head_dim), self._normal(m, head_dim)
        self.cos, self.sin, self.pages = angles.cos(), angles.sin(), ceil_div(m, PAGE_SIZE)
        self.slots = self._shuffled(self.pages * PAGE_SIZE)[:m]
        self.nbytes = 2 * (self.heads.nbytes + angles.nbytes) + self.slots.nbytes

    def entry(self) -> Entry:
        def rotate(heads: Tensor, caches: Tensor) -> tuple[Tensor, Tensor]:
            query, key, value = heads.split_with_sizes([HEADS, KV_HEADS, KV_HEADS], dim=1)
            return rotate_and_cache(query, key, value, self.cos, self.sin, caches[0], caches[1], self.slots), caches

        def read(result: tuple[Tensor, Tensor]) -> Tensor:
            return torch.cat([result[0], *result[1].flatten(1, 2)[:, self.slots]], dim=1)

        empty = self.heads.new_zeros(2, self.pages, PAGE_SIZE, KV_HEADS, self.heads.shape[2])
        return Entry(rotate, (self.heads, empty), read)
