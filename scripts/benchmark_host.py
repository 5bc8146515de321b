"""Times what a call costs the host outside a graph, at M = 1 on a GPU: python scripts/benchmark_host.py

The figure is the median time to issue a call, in bursts short enough that the GPU's queue never fills.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch

import infiniops
from infiniops.bench import make_problem
from infiniops.launches import the_long_way

BURST = 200
PRODUCT = {"m": 1, "n": 4096, "k": 4096}
CASES = {
    "scaled_mm": ("int8", PRODUCT),
    "linear_w8a8i8": ("linear_int8", PRODUCT),
    "linear_w4": ("w4", PRODUCT),
    "attention_decode": ("decode_bf16", {"m": 1, "context": 1024, "head_dim": 128}),
}
WAYS = {"default": nullcontext, "no shortcut": the_long_way, "Triton": partial(infiniops.use_backend, "nvidia")}


def microseconds(call: Callable[[], object]) -> float:
    bursts = []
    for _ in range(15):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(BURST):
            call()
        bursts.append(time.perf_counter() - start)
    return 1e6 * statistics.median(bursts) / BURST


if __name__ == "__main__":
    x, weight = (torch.randn(rows, 4096, device="cuda", dtype=torch.bfloat16) for rows in (1, 4096))
    print(f"F.linear: {microseconds(partial(torch.nn.functional.linear, x, weight)):.1f} µs")
    for operator, (workload, sizes) in CASES.items():
        for way, context in WAYS.items():
            with context():
                entry = make_problem(workload, "cuda", **sizes).entry()
                print(f"{operator}, {way}: {microseconds(partial(entry.function, *entry.operands)):.1f} µs")
