"""Shows, with no GPU, that a move or a rename left the kernels' machine code alone: python scripts/kernel_hashes.py

It builds the CUDA and Triton kernels as real calls specialize them, and hashes each cubin's `.text` sections, as the
rest of the file changes with names. The hashes are compared as a set with tests/fixtures/kernel_hashes.json, where
names are only labels. After an intended change to a kernel or a tiling, or with another compiler, pass `--record`.
"""

import argparse
import hashlib
import io
import json
import os
import struct
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import torch
import triton
from cuda.bindings import nvrtc

import infiniops

TESTS = Path(__file__).parents[1] / "tests"
RECORD = TESTS / "fixtures/kernel_hashes.json"
BUILDS = ["cupy:sm_90", "cupy:sm_80", "nvidia:sm_90", "nvidia:sm_80"]
FP8, ONE = torch.float8_e4m3fn, torch.ones(1)


def text_hash(cubin: bytes) -> str:
    """Hashes the contents of an ELF64 file's executable sections."""
    table, entry_size, count = struct.unpack_from("<Q10xHH", cubin, 0x28)
    sections = (struct.unpack_from("<8xQ8xQQ", cubin, table + i * entry_size) for i in range(count))
    texts = sorted(cubin[start : start + size] for flags, start, size in sections if flags & 4)  # SHF_EXECINSTR
    assert texts, "a cubin with no code"
    return hashlib.sha256(b"".join(texts)).hexdigest()[:16]


def run_gemm_variants() -> None:
    """Covers groups, zero points, given scales, split-K, act-order and unaligned operands."""
    weight, sizes = torch.zeros(256, 1024, dtype=torch.int8), torch.zeros(4, dtype=torch.int32)
    for m in (4, 512):
        a, experts = torch.zeros(m, 1024, dtype=torch.int8), weight.expand(4, -1, -1).contiguous().mT
        infiniops.grouped_scaled_mm(a, experts, torch.ones(m), torch.ones(4, 256), sizes)
        infiniops.grouped_scaled_mm(a.view(FP8), experts.view(FP8), torch.ones(m, 8), torch.ones(4, 8, 2), sizes)
        infiniops.scaled_mm(a, weight.T, ONE, ONE, zero_point_a=sizes[:1], out_dtype=torch.float32)
        infiniops.scaled_mm(a, weight.T.contiguous()[:, 1:], ONE, ONE)
    infiniops.scaled_mm(a[:4, 4:], weight[:, 4:].T, ONE, ONE)
    x = torch.zeros(2048, 8192, dtype=torch.bfloat16)
    infiniops.linear_w8a8i8(x[:4, :1024], weight, ONE, input_scale=ONE)
    infiniops.linear_fp8(x[:4, :1024], weight.view(FP8), ONE)
    infiniops.quantize_int8(x[:4, 1:], symmetric=False)
    infiniops.quantize_int8(x[:4], ONE)
    plain = infiniops.W4Weight.quantize(torch.zeros(256, 8192), 32)
    packed = plain.prepack()
    for m in (8, 64):
        infiniops.linear_w4(x[:m].half(), packed)
    infiniops.linear_w4(x[:2], plain)
    infiniops.linear_w4(x[:2], plain, activation="int8")
    infiniops.linear_w4(x, replace(packed, order=torch.arange(8192).int()))
    infiniops.linear_w4(x[:, :384], infiniops.W4Weight.quantize(torch.zeros(4095, 384), 96).prepack())


def run_attention_variants() -> None:
    """Covers one, few and many sequences, several query tokens, dense and paged caches, and unaligned heads."""
    for batch, head_dim, stored in [(1, 128, torch.bfloat16), (8, 64, torch.int8), (256, 128, FP8), (40, 35, None)]:
        tokens, dtype = (1, torch.bfloat16) if stored else (4, torch.float16)
        query = torch.zeros(batch, tokens, 32, head_dim, dtype=dtype)
        cache = torch.zeros(batch, 16, 8, head_dim, dtype=stored or dtype)
        lengths, scale = torch.zeros(batch, dtype=torch.int32), ONE.half() if stored == torch.int8 else None
        table = torch.zeros(batch, 256, dtype=torch.int32) if stored else None
        infiniops.attention_decode(query, cache, cache, lengths, table, k_scale=scale, v_scale=scale)
        infiniops.attention_prefill(query[0], cache, cache, lengths, lengths.new_zeros(batch + 1), table)


def build(name: str) -> dict[str, str]:
    """Returns the label of each hash. Every cubin that a compiler's cache reads or stores counts as built."""
    sys.path.insert(0, str(TESTS))
    import build_kernels

    paths: set[str] = set()
    sys.addaudithook(lambda event, args: paths.update(map(str, args[:2])) if event in ("open", "os.rename") else None)
    backend, target = name.split(":")
    with redirect_stdout(io.StringIO()):
        build_kernels.main(backend, target)
    with build_kernels.building(backend, build_kernels.TARGETS[target]):
        run_gemm_variants()
        run_attention_variants()
    cubins = [path for path in map(Path, sorted(paths)) if path.suffix == ".cubin" and path.exists()]
    labels = {text_hash(path.read_bytes()): path.stem.partition("-")[0] for path in cubins}
    return dict(sorted(labels.items(), key=lambda item: item[::-1]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="*", default=BUILDS, help=f"any of {', '.join(BUILDS)}; all by default")
    parser.add_argument("--record", action="store_true", help="store the hashes instead of comparing them")
    options = parser.parse_args()
    os.environ |= {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    compilers = {"cupy": "NVRTC {}.{}".format(*nvrtc.nvrtcVersion()[1:]), "nvidia": f"Triton {triton.__version__}"}
    record, failed = json.loads(RECORD.read_text()) if RECORD.exists() else {}, False
    for name in options.builds:
        with get_context("spawn").Pool(1) as pool:  # Triton keeps one target for the life of a process.
            hashes, compiler = pool.apply(build, [name]), compilers[name.partition(":")[0]]
        if options.record:
            record[name] = {"compiler": compiler, "hashes": hashes}
            RECORD.write_text(json.dumps(record, indent=1) + "\n")
        old = record[name]["hashes"]
        changed = old.keys() ^ hashes.keys()
        print(f"{name}: {len(hashes)} kernels by {compiler}, {len(old)} recorded by {record[name]['compiler']}")
        for label, digest in sorted(((old | hashes)[digest], digest) for digest in changed):
            print(f"  {'gone' if digest in old else 'new '} {digest} {label}")
        failed |= bool(changed)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
