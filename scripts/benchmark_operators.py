"""Times the operators at Llama-3-8B's decoding sizes beside PyTorch's own kernels, and prints Markdown tables.

    python scripts/benchmark_operators.py [M ...]

Needs an NVIDIA GPU. A figure is microseconds a call: the median replay of a CUDA graph of many calls, which rotate over
copies of the weight or cache that together far exceed L2. The error is relative to float32 on the same operands.
"""

import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import infiniops

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
WEIGHTS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
CACHES = [(1, 1024, 128), (1, 32768, 128), (16, 4096, 128), (64, 4096, 128), (256, 1024, 128), (64, 4096, 64)]
EXPERTS = [(8, 128, 14336, 4096), (8, 8192, 14336, 4096), (128, 128, 1536, 2048), (128, 8192, 1536, 2048)]
COLD_BYTES = 250_000_000


def microseconds(calls: Sequence[Callable[[], object]]) -> float:
    calls = list(calls) * max(1, 16 // len(calls))

    def run_all() -> None:
        for call in calls:
            call()

    run_all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_all()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(marks)) * 1e3 / len(calls)


def cold(operator: Callable[[Any], object], operand: Any) -> float:
    return microseconds([partial(operator, deepcopy(operand)) for _ in range(COLD_BYTES // operand.nbytes + 1)])


def error(result: Tensor, exact: Tensor) -> float:
    return float((result.float() - exact).norm() / exact.norm())


def time_w4(m: int, n: int, k: int) -> tuple[float, float, float]:
    x, weight = torch.randn(m, k, dtype=BF16), infiniops.W4Weight.quantize(torch.randn(n, k)).prepack()
    theirs = torch._convert_weight_to_int4pack(torch.randint(256, (n, k // 2), dtype=torch.uint8), 8)
    scales_and_zeros = torch.randn(k // 128, n, 2, dtype=BF16)
    return (
        cold(partial(infiniops.linear_w4, x), weight),
        cold(lambda w: torch._weight_int4pack_mm(x, w, 128, scales_and_zeros), theirs),
        error(infiniops.linear_w4(x, weight), x.float() @ weight.dequantize().T),
    )


def time_8_bit(dtype: torch.dtype, m: int, n: int, k: int) -> tuple[float, float, float]:
    """PyTorch's int8 product applies no scales, and needs 32 rows. fp8 accumulates the fast way in both."""
    padded, weight = (torch.randint(-127, 128, (rows, k)).float().to(dtype) for rows in (max(m, 32), n))
    a, scale_a, scale_b = padded[:m], torch.rand(m, 1), torch.rand(1, n)

    def ours(w: Tensor) -> Tensor:
        return infiniops.scaled_mm(a, w.T, scale_a, scale_b, fast_accum=True)

    def theirs(w: Tensor) -> Tensor:
        if dtype == torch.int8:
            return torch._int_mm(padded, w.T)
        return torch._scaled_mm(a, w.T, scale_a, scale_b, out_dtype=BF16, use_fast_accum=True)

    exact = a.float() @ weight.float().T * scale_a * scale_b
    return cold(ours, weight), cold(theirs, weight), error(ours(weight), exact)


def time_attention(batch: int, context: int, head_dim: int) -> tuple[float, float, float]:
    """32 heads over 8. Ours reads shuffled pages of 16; cuDNN reads a dense cache."""
    query = torch.randn(batch, 32, head_dim, dtype=BF16)
    paged = torch.randn(2, batch * context // 16, 16, 8, head_dim, dtype=BF16)
    table = torch.randperm(paged.shape[1], dtype=torch.int32).view(batch, -1)
    lengths = torch.full((batch,), context, dtype=torch.int32)
    dense = paged[:, table].flatten(2, 3).transpose(2, 3).contiguous()

    def ours(cache: Tensor) -> Tensor:
        return infiniops.attention_decode(query, cache[0], cache[1], lengths, table)

    def theirs(cache: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(query[:, :, None], cache[0], cache[1], enable_gqa=True)

    weights = (query.float().unflatten(1, (8, 4)) @ dense[0].float().mT / head_dim**0.5).softmax(dim=-1)
    return cold(ours, paged), cold(theirs, dense), error(ours(paged), (weights @ dense[1].float()).flatten(1, 2))


def product_rows(batches: Sequence[int]) -> Iterator[str]:
    yield "| M, N, K | w4 | PyTorch | int8 | PyTorch | fp8 | PyTorch | bf16 | worst error |"
    yield "|---" * 9 + "|"
    for m in batches:
        for n, k in WEIGHTS:
            timed = [time_w4(m, n, k), time_8_bit(torch.int8, m, n, k), time_8_bit(FP8, m, n, k)]
            bf16 = cold(partial(functional.linear, torch.randn(m, k, dtype=BF16)), torch.randn(n, k, dtype=BF16))
            cells = " | ".join(f"{ours:.1f} | {theirs:.1f}" for ours, theirs, _ in timed)
            yield f"| {m}, {n}, {k} | {cells} | {bf16:.1f} | {max(each[2] for each in timed):.4f} |"


def time_other_forms(m: int, n: int, k: int) -> list[float]:
    x, fp8, int8 = torch.randn(m, k, dtype=BF16), torch.randn(n, k).to(FP8), torch.randint(-127, 128, (n, k)).char()
    scale, block_scales = torch.rand(n), torch.rand(k // 128, n // 128)
    (rows, row_scales), (blocks, token_scales) = infiniops.quantize_fp8(x), infiniops.quantize_fp8(x, block=128)
    codes, code_scales, zero_points = infiniops.quantize_int8(x, symmetric=False)
    return [
        cold(lambda w: infiniops.scaled_mm(rows, w.T, row_scales, scale), fp8),
        cold(lambda w: infiniops.scaled_mm(blocks, w.T, token_scales, block_scales), fp8),
        cold(lambda w: infiniops.scaled_mm(codes, w.T, code_scales, scale, zero_point_a=zero_points), int8),
        cold(lambda w: infiniops.linear_w8a8i8(x, w, scale), int8),
        cold(lambda w: infiniops.linear_fp8(x, w, scale, fast_accum=True), fp8),
    ]


def time_grouped(groups: int, m: int, n: int, k: int) -> tuple[float, float]:
    a, weights = torch.randn(m, k).to(FP8), torch.randn(groups, n, k).to(FP8)
    scales, sizes = (torch.rand(m), torch.rand(groups, n)), torch.full((groups,), m // groups)
    ends = sizes.cumsum(dim=0).int()
    return (
        cold(lambda w: infiniops.grouped_scaled_mm(a, w.mT, *scales, sizes, fast_accum=True), weights),
        cold(lambda w: torch._scaled_grouped_mm(a, w.mT, *scales, ends, out_dtype=BF16, use_fast_accum=True), weights),
    )


def other_form_rows(batches: Sequence[int]) -> Iterator[str]:
    yield "| M | fp8, exact sums | fp8, block scales | int8, zero points | `linear_w8a8i8` | `linear_fp8` |"
    yield "|---" * 6 + "|"
    for m in batches:
        yield f"| {m} | {' | '.join(f'{each:.1f}' for each in time_other_forms(m, 4096, 4096))} |"


def grouped_rows() -> Iterator[str]:
    yield "| groups, M, N, K | InfiniOps | PyTorch |"
    yield "|---" * 3 + "|"
    for shape in EXPERTS:
        yield "| {}, {}, {}, {} | {:.1f} | {:.1f} |".format(*shape, *time_grouped(*shape))


def attention_rows() -> Iterator[str]:
    yield "| batch, context, D | InfiniOps | cuDNN, dense | error |"
    yield "|---" * 4 + "|"
    for shape in CACHES:
        yield "| {}, {}, {} | {:.1f} | {:.1f} | {:.4f} |".format(*shape, *time_attention(*shape))


if __name__ == "__main__":
    torch.set_default_device("cuda")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    batches = [int(m) for m in sys.argv[1:]] or [1, 16]
    for table in (product_rows(batches), attention_rows(), other_form_rows(batches), grouped_rows()):
        print("", *table, sep="\n", flush=True)
