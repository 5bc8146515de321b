"""Which calls the persistent GEMV serves, and its tiling for each. kernels/gemv/gemv.cuh explains the terms."""

from typing import NamedTuple

import torch

from infiniops.backend import Call, Gemm

MOST_INT4_TOKENS, MOST_ROW_MAJOR_TOKENS = 2, 4
"""An mma has columns for the digits of two tokens. With a second mma, the multistage GEMM is as fast."""
MOST_NORMED_ELEMENTS, MOST_ELEMENTS = 16 * 1024, 28 * 1024
"""The limits of M * K. The prologue holds the tokens in registers, and they then share memory with two stages."""


class GemvTiling(NamedTuple):
    warps: int
    warp_k: int
    stages: int
    tokens_first: int

    @property
    def stage_k(self) -> int:
        return self.warps * self.warp_k


def misfit(call: Call[Gemm], most_tokens: int, most_elements: int, k_multiple: int, gated: bool = False) -> str | None:
    """Say why the kernel cannot serve a call."""
    (n, k, _), n_multiple = call.problem, 32 if gated else 16
    if not call.device.has_wgmma or call.dtype == torch.float32:
        return "the GEMV needs Hopper and 16-bit tokens"
    if call.rows > most_tokens or call.rows * k > most_elements:
        return f"the GEMV takes at most {most_tokens} tokens, and {most_elements} elements"
    if n % n_multiple or k % k_multiple or not (0 < n < 2**24 and k):
        return f"the GEMV needs multiples of {n_multiple} for N and of {k_multiple} for K"
    return None


def int4_tiling(call: Call[Gemm]) -> GemvTiling:
    """About 100 KB are in flight. With a long prologue, loading the tokens first would leave memory idle."""
    k = call.problem.k
    warps, warp_k = 8 if k <= 1024 else 16, 256 if k > 2048 and k % 256 == 0 else 128
    return GemvTiling(warps, warp_k, 3 * 4096 // (warps * warp_k), tokens_first=int(call.rows * k <= 8192))


def row_major_tiling(itemsize: int) -> GemvTiling:
    return GemvTiling(warps=16, warp_k=128 // itemsize, stages=3, tokens_first=0)
