"""Times `quantize_` with `calibration="self"` on a GPU, at `w4a16` on Llama-3-8B's shape with random weights.

    python scripts/benchmark_calibration.py [BLOCKS ...]

Each number is a model's depth, by default the whole 32 blocks. The time includes sampling the text, and the first also
includes building any kernels that are not cached. The peak includes the float weights, which `quantize_` leaves where
they are until it ends.
"""

import sys
import time
from copy import deepcopy

import torch
from benchmark_generation import LLAMA_3_8B, random_float

from infiniops import quantize_


def report(blocks: int) -> None:
    config = deepcopy(LLAMA_3_8B)
    config.num_hidden_layers = blocks
    model = random_float(config)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    quantize_(model, "w4a16", calibration="self")
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    print(f"{blocks} blocks: {seconds:.1f} s, peak {torch.cuda.max_memory_allocated() / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    if not all(each.isdecimal() and int(each) for each in sys.argv[1:]):
        sys.exit(__doc__)
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    for blocks in map(int, sys.argv[1:] or [LLAMA_3_8B.num_hidden_layers]):
        report(blocks)
