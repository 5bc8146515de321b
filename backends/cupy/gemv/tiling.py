"""Which calls the persistent GEMV serves, and its tiling for each. kernels/gemv/gemv.cuh explains the terms."""

from typing import Literal, NamedTuple

import torch

from infiniops.backend import Call, Gemm

from ..formats.weight_formats import KERNEL_FORMATS
from ..work_per_sm import tiles_per_sm

MOST_TOKENS = 16
MOST_COPIED_ELEMENTS, MOST_PREPARED_ELEMENTS, MOST_NORMED_ELEMENTS = 64 * 1024, 28 * 1024, 16 * 1024
"""The limits of M * K. The tokens share memory with the stages, and any prologue first holds them in registers."""

_BYTES_IN_FLIGHT = 96 * 1024
_LEAST_TILES_PER_SM = {4: {1: 3, 2: 3, 4: 3, 8: 6, 16: 7}, 8: {1: 1, 2: 1, 4: 3, 8: 3, 16: 5}}
"""By a code's bits and the batch, where mixed_input_gemv.cu overtakes the GEMMs. Each SM first waits for the tokens."""


class GemvTiling(NamedTuple):
    warps: int
    warp_k: int
    stages: int
    tokens_first: int = 0
    keeps_tokens: int = 0
    cluster: int = 1

    @property
    def stage_k(self) -> int:
        return self.warps * self.warp_k


def prepacked_kernel(call: Call[Gemm], scheme: str) -> Literal["int4", "fp4", "mixed_input"]:
    """The first two spend an mma's 8 columns on two tokens, and so need fewer instructions for each code."""
    if call.rows <= 2 and scheme == "w4a16":
        return "int4"
    if call.rows <= 2 and scheme in ("mxfp4", "nvfp4") and call.dtype == torch.bfloat16:
        return "fp4"
    return "mixed_input"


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


def serves_linear(call: Call[Gemm], scheme: str) -> bool:
    copied = prepacked_kernel(call, scheme) == "mixed_input"
    return not misfit(call, MOST_TOKENS, MOST_COPIED_ELEMENTS if copied else MOST_PREPARED_ELEMENTS, k_multiple=128)


def beats_gemms(call: Call[Gemm], scheme: str) -> bool:
    """The GEMV does not split K among SMs, and pays for each tile's reduction."""
    (n, k, _), tiles, bits = call.problem, tiles_per_sm(call), KERNEL_FORMATS[scheme].bits
    if n < 7 * call.device.sm_count:
        return False
    if prepacked_kernel(call, scheme) != "mixed_input":
        return k > 2048 or (k == 2048 and tiles <= 4)
    return tiles >= _LEAST_TILES_PER_SM[bits][call.rows] and (k > 2048 if bits == 4 else k >= 1024)


def prepacked_tiling(call: Call[Gemm], scheme: str, normalizes: bool = False) -> GemvTiling:
    """Loading the tokens first lets the decoding start sooner, but leaves memory idle during a long prologue."""
    (n, k, _), kernel, bits = call.problem, prepacked_kernel(call, scheme), KERNEL_FORMATS[scheme].bits
    warps, warp_k, elements, cluster = 8 if k <= 1024 else 16, 128, call.rows * k, 1
    if kernel == "int4":
        warp_k = 256 if k > 2048 and k % 256 == 0 else 128
        tokens_first = elements <= 8192 and (normalizes or n * k < 24 * 10**6)
        keeps_tokens = k <= warps * warp_k
    elif kernel == "fp4":
        if k >= 2048 and k % 256 == 0:
            # A small weight takes shorter stages, which leave less to decode once the last one has arrived.
            small = k == 2048 or (k <= 4096 and tiles_per_sm(call) <= 2)
            warps, warp_k = 8 if small else 16, 256
        tokens_first, keeps_tokens = True, k <= 4096
    else:
        warps = 8 if bits == 8 and elements > 32 * 1024 else warps  # Longer stages would not fit beside the tokens.
        tokens_first, keeps_tokens = bits == 4, max(call.rows, 8) * k <= 64 * 1024
        cluster = 2 if call.rows > 1 and not normalizes and n >= 64 else 1
    stages = _BYTES_IN_FLIGHT // (2 * bits * warps * warp_k)
    return GemvTiling(warps, warp_k, stages, int(tokens_first), int(keeps_tokens), cluster)


def row_major_tiling(call: Call[Gemm], itemsize: int) -> GemvTiling:
    warp_k = 128 // itemsize
    if call.rows > 4:  # Longer stages would not fit beside the tokens.
        return GemvTiling(warps=8, warp_k=warp_k, stages=6)
    return GemvTiling(warps=16, warp_k=warp_k, stages=3, keeps_tokens=int(call.problem.k <= 16 * warp_k))
