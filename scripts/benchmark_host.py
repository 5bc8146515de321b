"""Times what a call costs the host outside a graph, on a GPU: python scripts/benchmark_host.py

The figure is the median time to issue a call, in bursts short enough that the GPU's queue never fills. The calls take
turns, as the host's speed drifts.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch.nn.functional import linear

import infiniops
from infiniops.backend.plan import without_plan_cache

BURST, ROUNDS, SIZE = 100, 21, 4096
WAYS: dict[str, tuple[int, Callable[[], AbstractContextManager[object]]]] = {
    "M = 1": (1, nullcontext),
    "M = 64": (64, nullcontext),
    "M = 1, no cached plan": (1, without_plan_cache),
    "M = 1, Triton": (1, partial(infiniops.use_backend, "nvidia")),
}


def make_calls(m: int) -> dict[str, Callable[[], object]]:
    x, weight = (torch.randn(rows, SIZE, device="cuda", dtype=torch.bfloat16) for rows in (m, SIZE))
    (a, scale_a, _), (b, scale_b, _) = infiniops.quantize_int8(x), infiniops.quantize_int8(weight)
    w4 = infiniops.quantize_weight(weight, "w4a16").prepack()
    keys, values = x.new_zeros(2, 64 * m, 16, 8, 128)
    lengths, table = torch.full((m,), 1024, device="cuda"), torch.arange(64 * m, device="cuda").view(m, 64)
    return {
        "F.linear": partial(linear, x, weight),
        "scaled_mm": partial(infiniops.scaled_mm, a, b.T, scale_a, scale_b.T),
        "linear_w8a8i8": partial(infiniops.linear_w8a8i8, x, b, scale_b),
        "linear_w4": partial(infiniops.linear_w4, x, w4),
        "linear": partial(infiniops.linear, x, w4),
        "attention_decode": partial(infiniops.attention_decode, x.view(m, 32, 128), keys, values, lengths, table),
    }


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(BURST):
        call()
    return 1e6 * (time.perf_counter() - start) / BURST


if __name__ == "__main__":
    for way, (m, context) in WAYS.items():
        with context():
            calls = make_calls(m)
            rounds = [{name: microseconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
        print(f"{way}:", ", ".join(f"{name} {statistics.median(r[name] for r in rounds):.1f} µs" for name in calls))
