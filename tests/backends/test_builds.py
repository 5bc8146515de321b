"""Every GPU kernel builds for each target that its backend accepts, and fits in shared memory, with no GPU present."""

import json
import os
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from build_kernels import TARGETS
from support_table import BACKENDS, tables

ROOT = Path(__file__).parents[2]
CUDA = ROOT / "backends/cupy/kernels"
SOURCES = {path.relative_to(CUDA).with_suffix("").as_posix() for path in CUDA.rglob("*.cu")}
KERNELS = {
    "cupy": SOURCES,
    "nvidia": {
        *("_attention on tensor cores", "_weight_gemm on tensor cores", "_scaled_mm on tensor cores"),
        *("_gather_columns", "_combine_splits", "_quantize", "_write_kv_cache", "_route", "_sort_pairs", "_sum_pairs"),
        *("_add_rms_norm", "_silu_mul", "_finish", "_schedule"),
    },
}
OFFLINE = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
ACCEPTED = [
    pytest.param(name, target, "2", marks=[pytest.mark.other_gpus] * (target != "sm_90"))
    for target, gpu in TARGETS.items()
    for name in KERNELS
    if not BACKENDS[name].declines(gpu)
]
MORE_CASES = [pytest.param(name, "sm_90", "10", marks=pytest.mark.integration) for name in KERNELS]


def assert_builds(function, *arguments):
    """Call a function of build_kernels.py in a process of its own."""
    command = [sys.executable, "-c", f"import build_kernels; build_kernels.{function}(*{arguments!r})"]
    built = subprocess.run(command, cwd=ROOT / "tests", env=OFFLINE, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr


@pytest.mark.parametrize(("backend", "target", "cases"), ACCEPTED + MORE_CASES)
def test_kernels_build(backend, target, cases):
    gpu = TARGETS[target]
    command = [sys.executable, ROOT / "tests/build_kernels.py", backend, target, cases]
    built = subprocess.run(command, env=OFFLINE, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    shared_bytes = json.loads(built.stdout)
    expected = {name for name in KERNELS[backend] if gpu.has_wgmma or not re.search("/hopper/|gemv/", name)}
    assert set(shared_bytes) == expected - (set() if gpu.has_clusters else {"moe/linear_route"})
    assert max(shared_bytes.values()) <= gpu.shared_memory, shared_bytes


@pytest.mark.other_gpus
@pytest.mark.parametrize(("backend", "target"), [*product(KERNELS, ["sm_86", "sm_90"]), ("nvidia", "gfx942")])
def test_experts_build_in_every_weight_format(backend, target):
    """sm_86 stands for the GPUs with no fp8, as it has the least shared memory of them."""
    assert_builds("all_formats", backend, target)


@pytest.mark.other_gpus
@pytest.mark.parametrize("target", ["sm_86", "sm_90", "gfx942"])
def test_tritons_attention_builds_for_every_width(target):
    assert_builds("all_heads", "nvidia", target)


@pytest.mark.other_gpus
@pytest.mark.parametrize("target", ["sm_86", "sm_120", "gfx942"])
def test_tritons_packed_tilings_fit_in_shared_memory(target):
    assert_builds("all_packed_tilings", target)


def test_the_support_tables_are_current():
    page = (ROOT / "docs/backends.md").read_text(encoding="utf-8")
    assert f"\n\n{tables()}\n" in page, "paste in what `python tests/support_table.py` prints"


def test_a_cached_cubin_is_as_readable_as_any_new_file(tmp_path, monkeypatch):
    """An image's cache is often built by one user and read by another."""
    monkeypatch.setenv("INFINIOPS_CACHE_DIR", str(tmp_path / "cache"))
    settings = {"T": "Half", "VEC_SIZE": 1, "THREADS": 32, "SHARED_BYTES": 0, "HAS_FP8": 0}
    cubin = pytest.importorskip("infiniops_backends.cupy.jit.compiler").build("elementwise/silu_mul", settings, 80)
    (tmp_path / "new").touch()
    assert list(cubin.parent.iterdir()) == [cubin]
    assert cubin.stat().st_mode == (tmp_path / "new").stat().st_mode
