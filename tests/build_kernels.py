"""Builds a GPU backend's kernels for a GPU that is not there: `python build_kernels.py BACKEND TARGET [CASES]`.

Calls run on CPU tensors that claim to be on that GPU, and each launch stops after compiling. So the kernels are built
just as real calls specialize them: the calls that need the most shared memory, then each operator's first CASES
conformance cases. Prints each kernel's name and its most bytes of shared memory, as JSON. This needs its own process,
as the other tests put Triton in its interpreter.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from support import A100, FP8, H100, RTX_4090, each_candidate, run_with

import infiniops
from infiniops.conformance import make_case
from infiniops.device import Device
from infiniops.formats.schemes import FORMATS
from infiniops.runtime.discovery import load_backend

TARGETS = {
    "sm_80": A100,
    "sm_86": Device("cuda", "RTX 3090", "nvidia", 86, 82, 99 * 1024),
    "sm_89": RTX_4090,
    "sm_90": H100,
    "sm_100": Device("cuda", "B200", "nvidia", 100, 148, 227 * 1024),
    "sm_120": Device("cuda", "RTX 5090", "nvidia", 120, 170, 99 * 1024),
    "gfx942": Device("cuda", "MI300X", "amd", 94, 304, 64 * 1024),
}


def compile_triton_launches(gpu, built):
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("hip", "gfx942", 64) if gpu.vendor == "amd" else GPUTarget("cuda", gpu.architecture, 32)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **settings):
        kernel = run(self, *args, grid=grid, warmup=True, **settings)
        assert (getattr(kernel.metadata, "tmem_size", 0) or 0) <= 512, "more columns than sm_100's tensor memory has"
        on_tensor_cores = "mfma" in kernel.asm["amdgcn"] if gpu.vendor == "amd" else "mma" in kernel.asm["ptx"]
        if kernel.name == "_weight_gemm" and gpu.vendor == "nvidia":
            check_weight_gemm(kernel.asm["ttgir"], gpu, settings["PACKED"] and args[0].itemsize == 2)
        built[kernel.name + " on tensor cores" * on_tensor_cores].append(kernel.metadata.shared)
        return MagicMock()  # A real kernel would load itself onto the GPU.

    return patch.object(triton.JITFunction, "run", compile_only)


def check_weight_gemm(ir, gpu, in_registers):
    if in_registers and gpu.architecture != 100:  # sm_100's tensor cores take no operand from registers.
        assert not re.search(r"ttg\.local_alloc %(?!x_tile)", ir), "a packed weight is decoded into shared memory"
    if re.search(r"warp_group_dot .*#ttg\.dot_op", ir) and re.search("pendings = [1-9]", ir):
        assert "wgmma.wait_group" in ir, "a wgmma may read its registers while the next step overwrites them"


def compile_cuda_launches(gpu, built):
    from triton import knobs  # It ships cuobjdump.

    def compile_only(self, *args, **more):
        assert self.cubin.read_bytes().startswith(b"\x7fELF")
        # A mainloop that is not unrolled spills its fragments, and is ten times slower.
        if "/hopper/" in self.name or "gemv" in self.name:
            usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", self.cubin], text=True)
            assert int(re.search(r"STACK:(\d+)", usage)[1]) < 128, f"{self.name} keeps an array in local memory"
        built[self.name].append(self.shared_bytes)

    return patch("infiniops_backends.cupy.jit.kernel.Kernel.plan", compile_only)


def run_gemms():
    """The largest tiles need a model's sizes, which the conformance cases stay below."""
    scale = torch.ones(1)
    for m, n in [(1, 4096), (16, 6144), (16, 14336), (32, 28672), (64, 4096), (256, 4096), (4096, 4096)]:
        a, weight = torch.empty(m, 128, dtype=torch.int8), torch.zeros(n, 128, dtype=torch.int8)
        packed = infiniops.W4Weight.quantize(weight.float()).prepack()
        infiniops.scaled_mm(a, weight.T, scale, scale)
        for fast_accum in (False, True):
            infiniops.scaled_mm(a.view(FP8), weight.view(FP8).T, scale, scale, fast_accum=fast_accum)
        infiniops.linear_fp8(a.bfloat16(), weight.view(FP8), torch.ones(n // 128, 1))
        infiniops.linear_w8a8i8(a.bfloat16(), weight, scale)
        infiniops.linear_w4(a.bfloat16(), packed)
        infiniops.linear_w4(a.float(), packed)
        infiniops.linear_w4(a.half(), packed, activation="int8")
    infiniops.linear_w4(torch.empty(16, 1024).half(), infiniops.W4Weight.quantize(torch.zeros(64, 1024)).prepack())
    infiniops.scaled_mm(a[:, 1:], weight[:, 1:].T, scale, scale)
    shuffled = replace(packed, order=torch.randperm(128).int())
    for m in (1, 64):
        infiniops.linear_w4(torch.empty(m, 128), shuffled)


def run_weight_only_gemms():
    """Build both frames for each format. The conformance cases add the other dtypes, and the plain layout."""
    x = torch.empty(64, 128, dtype=torch.bfloat16)
    for scheme in ("w8a16", "fp8a16", "mxfp4", "nvfp4"):
        weight = infiniops.quantize_weight(torch.zeros(64, 128), scheme).prepack()
        for m in (1, 64):
            infiniops.linear(x[:m], weight)


def run_gemvs():
    """Build the most tokens and the longest rows that each form takes, and the groups with the most scales."""
    normed = [("w4a16", 2, 8192), ("nvfp4", 2, 8192), ("w8a8", 4, 4096), ("fp8", 1, 16384), (None, 1, 16384)]
    for scheme, m, k in [*normed, ("w8a16", 4, 4096)]:
        x, floats = torch.empty(m, k, dtype=torch.bfloat16), torch.zeros(32, k, dtype=torch.bfloat16)
        weight = infiniops.quantize_weight(floats, scheme).prepack() if scheme else floats
        infiniops.add_rms_norm_linear(x, x, x[0], weight, gated=True)
    weight = infiniops.W4Weight.quantize(torch.zeros(1600, 14336), 16).prepack()
    infiniops.linear_w4(torch.empty(2, 14336).half(), weight)
    for scheme in ("w4a16", "w8a16"):
        weight = FORMATS[scheme].quantize(torch.zeros(1600, 4096), 16).prepack()
        run_with("GemvTiling", partial(infiniops.linear, torch.empty(16, 4096).half(), weight))


def run_skinny_gemms():
    """Build the narrowest and the widest tile, with the groups that make the largest stages, and with the gate."""
    x = torch.empty(16, 128, dtype=torch.bfloat16)
    for scheme, n in [("w4a16", 2048), ("w4a16", 28672), ("w8a16", 8192)]:
        weight = FORMATS[scheme].quantize(torch.zeros(n, 128), 16).prepack()
        with patch("infiniops_backends.cupy.gemm.hopper.skinny.beats_other_kernels", return_value=True):
            infiniops.add_rms_norm_linear(x, x, x[0], weight, gated=n > 2048)


def run_experts(schemes, batches, dtypes):
    """With two experts that every token visits, the batch sets the size of the tiles."""
    infiniops.route(torch.zeros(1, 256), 8, scoring="sigmoid", bias=torch.zeros(256), groups=8, top_groups=4)
    infiniops.linear_route(torch.zeros(256, 64).half(), torch.zeros(128, 64).half(), 8)
    for scheme, tokens, dtype in product(schemes, batches, dtypes):
        gate_up, down = (infiniops.quantize_weight(torch.zeros(2, n, 256), scheme).prepack() for n in (512, 256))
        ids = torch.zeros(tokens, 2, dtype=torch.int32)
        infiniops.moe(torch.zeros(tokens, 256, dtype=dtype), gate_up, down, ids, ids.float())


def run_irregular_experts():
    """Odd sizes and act-order need kernels of their own around the GEMMs."""
    gate_up, down = (infiniops.quantize_weight(torch.zeros(2, *shape), "w4a16") for shape in ((18, 33), (33, 9)))
    gate_up, ids = replace(gate_up, order=torch.arange(33).int().repeat(2, 1)), torch.zeros(1, 1, dtype=torch.int32)
    infiniops.moe(torch.zeros(1, 33).half(), gate_up, down, ids, ids.float())


def run_attention():
    """Run the widest heads, in the widest dtype and with every option."""
    index, heads = torch.zeros(1, 1, dtype=torch.int32), torch.ones(8)
    for dtype, stored in [(torch.float32, torch.float32), (torch.bfloat16, FP8)]:
        query, cache = torch.empty(1, 4, 8, 256, dtype=dtype), torch.empty(1, 16, 1, 256, dtype=stored)
        scales = {"k_scale": torch.ones(1, 16, 1), "v_scale": torch.ones(1, 16, 1)}
        options = {"window": 4, "softcap": 30.0, "sinks": heads, "alibi_slopes": heads, "return_lse": True}
        infiniops.attention_decode(query, cache, cache, index[0], index, **scales, **options)
        infiniops.write_kv_cache(query[0, :1, :1], query[0, :1, :1], cache, cache.clone(), index[0])
    batch = query.expand(5, -1, -1, -1), cache, cache, index[0].expand(5), index.expand(5, -1)
    infiniops.attention_decode(*batch)  # Triton balances this many sequences.
    infiniops.attention_prefill(query[0], cache, cache, index[0], index[0].expand(2), index)


def run_fused():
    x, cache, slots = torch.empty(1, 1, 128).half(), torch.empty(1, 16, 1, 128, dtype=FP8), torch.tensor([0])
    infiniops.add_rms_norm(x, x, x[0, 0])
    infiniops.silu_mul(x, x)
    infiniops.rotate_and_cache(x, x, x, x[0], x[0], cache, cache.clone(), slots)
    infiniops.rotate_and_attend(x, x, x, x[0], x[0], cache, cache.clone(), slots, slots + 1, q_norm=x[0, 0])


@contextmanager
def building(backend, gpu):
    """Compile launches without running them, and yield the shared memory bytes of each, by the name of its kernel."""
    built = defaultdict(list)
    with (
        patch("infiniops.runtime.operator.describe_device", lambda device: gpu),
        patch("infiniops.formats.packable.describe_device", lambda device: gpu),
        {"nvidia": compile_triton_launches, "cupy": compile_cuda_launches}[backend](gpu, built),
        patch("infiniops.backend.Plan.run"),
        infiniops.use_backend(backend),
    ):
        yield built


def main(backend, target, cases=0):
    operators = load_backend(backend, TARGETS[target]).implementations
    with building(backend, TARGETS[target]) as built:
        run_gemms()
        if backend == "cupy":
            run_weight_only_gemms()
            run_irregular_experts()
        if backend == "cupy" and TARGETS[target].has_wgmma:
            run_gemvs()
            run_skinny_gemms()
        # The GEMMs of `moe`, and Triton's `linear`, take seconds for each format. `all_formats` builds the others,
        # and `all_heads` builds the other tiles of Triton's prefill.
        run_experts(["mxfp4"], [1, 64] if backend == "cupy" else [1], [torch.bfloat16])
        slow = [
            "moe",
            "route",
            "linear_route",
            "add_rms_norm_linear",
            "rotate_and_attend",
            *["linear", "attention_prefill"] * (backend != "cupy"),
        ]
        operators = [name for name in operators if name not in slow]
        run_attention()
        run_fused()
        for operator in operators:
            for seed in range(int(cases)):
                make_case(operator, seed, "cpu").run()
    print(json.dumps({name: max(sizes) for name, sizes in built.items()}))


def all_formats(backend, target):
    """Build `moe` with each format, dtype and size of tile. In Triton, its GEMM is also that of `linear`."""
    with building(backend, TARGETS[target]) as built:
        run_experts(FORMATS, [1, 128, 1024], [torch.bfloat16])
        run_experts(FORMATS, [128], [torch.float16, torch.float32])
    assert "_weight_gemm" not in built, "a GEMM is not on tensor cores"
    assert max(map(max, built.values())) <= TARGETS[target].shared_memory, built


def all_packed_tilings(target):
    """Build every tile of Triton's GEMM for the packed weights that take the most shared memory."""
    with building("nvidia", TARGETS[target]) as built:
        weights = {"w8a16": torch.bfloat16, "mxfp4": torch.float32}
        for (scheme, dtype), m in product(weights.items(), [8, 32, 64, 4096]):
            weight = FORMATS[scheme].quantize(torch.zeros(64, 256), 16).prepack()
            list(each_candidate(partial(infiniops.linear, torch.empty(m, 256, dtype=dtype), weight)))
    assert "_weight_gemm" not in built, "a GEMM is not on tensor cores"
    assert max(map(max, built.values())) <= TARGETS[target].shared_memory, built


def all_heads(backend, target):
    """Build both attention operators for the widest keys and values of each tiling, paged and dense.

    Decoding also has taller tiles for many heads, and tiles of its own for a latent cache.
    """
    widths, index = [(128, 128), (256, 256), (512, 512), (576, 512)], torch.zeros(1, 2, dtype=torch.int32)
    with building(backend, TARGETS[target]) as built:
        for dtype, (head_dim, value_dim) in product([torch.bfloat16, torch.float32], widths):
            keys, values = (torch.empty(1, 16, 1, each, dtype=dtype) for each in (head_dim, value_dim))
            for table in (index, None):
                infiniops.attention_prefill(keys[0], keys, values, index[0, :1], index[0], table)
            if head_dim > 256:
                infiniops.attention_decode(keys, keys, values, index[0, :1], index)
        for stored, heads, head_dim in product([torch.bfloat16, FP8], [16, 32, 128], [128, 576]):
            query, keys = torch.empty(1, heads, head_dim).bfloat16(), torch.empty(1, 16, 1, head_dim, dtype=stored)
            scales = dict.fromkeys(["k_scale", "v_scale"], torch.ones(1, 16, 1) if stored == FP8 else None)
            options = {"softcap": 30.0, "sinks": torch.ones(heads), "alibi_slopes": torch.ones(heads), **scales}
            infiniops.attention_decode(query, keys, keys[..., :512], index[0, :1], index, **options)
    assert "_attention" not in built, "attention is not on tensor cores"
    assert max(map(max, built.values())) <= TARGETS[target].shared_memory, built


if __name__ == "__main__":
    main(*sys.argv[1:])
