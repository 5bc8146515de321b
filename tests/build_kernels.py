"""Builds a GPU backend's kernels for a GPU that is not there: `python build_kernels.py BACKEND GPU CASES`.

Conformance cases run on CPU tensors that claim to be on that GPU, and each launch stops after compiling. So the kernels
are built just as real calls specialize them. Prints the name of each kernel built. This needs its own process, as the
other tests put Triton in its interpreter.
"""

import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import support
import torch

import infiniops
from infiniops.conformance import make_case
from infiniops.discovery import load_backend


def compile_triton_launches(gpu, built):
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", gpu.architecture, 32)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **settings):
        kernel = run(self, *args, grid=grid, warmup=True, **settings)
        assert kernel.metadata.shared <= gpu.shared_memory, f"{kernel.name} needs {kernel.metadata.shared} bytes"
        built.add(kernel.name + " on tensor cores" * ("mma" in kernel.asm["ptx"]))

    return patch.object(triton.JITFunction, "run", compile_only)


def compile_cuda_launches(gpu, built):
    def compile_only(self, *args, **more):
        assert self.shared_bytes <= gpu.shared_memory, f"{self.name} needs {self.shared_bytes} bytes"
        assert self.cubin.read_bytes().startswith(b"\x7fELF")
        built.add(self.name)

    return patch("infiniops_backends.cupy.kernel.Kernel.launch", compile_only)


def run_every_tile():
    """The largest tiles need a model's sizes, which the conformance cases stay below."""
    scale = torch.ones(1)
    for m, n in [(1, 4096), (16, 6144), (16, 14336), (32, 28672), (64, 4096), (256, 4096), (4096, 4096)]:
        weight = torch.empty(n, 128, dtype=torch.int8)
        packed = infiniops.W4Weight.quantize(weight.float()).prepack()
        a = torch.empty(m, 128, dtype=torch.int8)
        infiniops.scaled_mm(a, weight.T, scale, scale)
        for fast_accum in (False, True):
            infiniops.scaled_mm(a.view(support.FP8), weight.view(support.FP8).T, scale, scale, fast_accum=fast_accum)
        infiniops.linear_fp8(a.bfloat16(), weight.view(support.FP8), torch.ones(n // 128, 1))
        infiniops.linear_w8a8i8(a.bfloat16(), weight, scale)
        infiniops.linear_w4(a.bfloat16(), packed)
        infiniops.linear_w4(a.float(), packed)
        infiniops.linear_w4(a.half(), packed, activation="int8")
    shuffled = replace(packed, order=torch.randperm(128).int())
    for m in (1, 64):
        infiniops.linear_w4(torch.empty(m, 128), shuffled)
    cache = torch.empty(1, 16, 1, 256)
    infiniops.attention_decode(cache[:, 0], cache, cache, torch.tensor([1]))


def main(backend, gpu, cases):
    built = set()
    with (
        patch("infiniops.ops.operator.describe_device", lambda device: gpu),
        patch("infiniops.w4_weight.describe_device", lambda device: gpu),
        {"nvidia": compile_triton_launches, "cupy": compile_cuda_launches}[backend](gpu, built),
        infiniops.use_backend(backend),
    ):
        run_every_tile()
        for operator in load_backend(backend, gpu).implementations:
            for seed in range(cases):
                make_case(operator, seed, "cpu").run()
    print(*sorted(built), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1], getattr(support, sys.argv[2]), int(sys.argv[3]))
