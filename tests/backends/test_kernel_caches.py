"""A kernel cache that is damaged is rebuilt, and one that cannot be written is done without."""

import ctypes
import os
import runpy
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import MagicMock

import numba
import pytest
from runtime.test_cold_start import OPERATOR_CALLS, printed_by
from support import A100, GPU_TARGETS

from infiniops_backends.cpu.jit.compiler import load
from infiniops_backends.cpu.jit.targets import TARGETS
from infiniops_backends.cpu.jit.vectors import I64, Pointer
from infiniops_backends.cupy.jit import kernel
from infiniops_backends.cupy.jit.compiler import build

DAMAGES = {
    "emptied": lambda data: b"",
    "halved": lambda data: data[: len(data) // 2],
    "overwritten": lambda data: data[: len(data) // 2] + bytes(40) + data[len(data) // 2 + 40 :],
}
SILU_MUL = ("elementwise/silu_mul", {"T": "Half", "VEC_SIZE": 1, "THREADS": 32, "SHARED_BYTES": 0, "HAS_FP8": 0}, 80)


def damage(folder, pattern, how):
    files = [path for path in folder.rglob(pattern) if path.is_file()]
    assert files
    for path in files:
        path.write_bytes(DAMAGES[how](path.read_bytes()))


@pytest.fixture
def unwritable(tmp_path):
    """Return a path below a regular file, which even root cannot create."""
    (tmp_path / "file").touch()
    return str(tmp_path / "file/cache")


@pytest.mark.parametrize("how", DAMAGES)
def test_a_damaged_cubin_is_rebuilt(tmp_path, monkeypatch, how):
    monkeypatch.setenv("INFINIOPS_CACHE_DIR", str(tmp_path))
    whole = build(*SILU_MUL).read_bytes()
    damage(tmp_path, "*.cubin", how)
    assert build(*SILU_MUL).read_bytes() == whole
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [whole]


def test_a_cubin_is_built_without_a_cache(monkeypatch, unwritable):
    monkeypatch.setenv("INFINIOPS_CACHE_DIR", unwritable)
    assert build(*SILU_MUL).read_bytes().startswith(b"\x7fELF")


def cpu_kernel_doubles():
    def body(address):
        Pointer.at(address, I64)[0] *= 2

    number = ctypes.c_int64(21)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(load(body, 1, TARGETS[""]))(ctypes.byref(number))
    return number.value == 42


def test_threads_load_a_cubin_one_at_a_time(monkeypatch):
    """CuPy would unload a second copy, and that fails a capture."""
    events, driver = [], MagicMock()
    driver.cuDeviceGet.return_value = driver.cuDevicePrimaryCtxRetain.return_value = 0, None
    driver.cuCtxSetCurrent.return_value = (0,)

    def load_module(path):
        events.append("start")
        time.sleep(0.02)
        events.append("end")
        return MagicMock()

    monkeypatch.setattr(kernel, "driver", driver)
    monkeypatch.setattr(kernel.cupy, "RawModule", load_module)
    silu_mul = kernel.Kernel(SILU_MUL[0], A100, 32, **SILU_MUL[1])
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(silu_mul._load, [0] * 4))
    assert events == ["start", "end"] * 4


@pytest.mark.parametrize("how", DAMAGES)
def test_a_damaged_cpu_kernel_is_rebuilt(tmp_path, monkeypatch, how):
    monkeypatch.setenv("INFINIOPS_CACHE_DIR", str(tmp_path))
    assert cpu_kernel_doubles()
    whole = [path.read_bytes() for path in tmp_path.iterdir()]
    damage(tmp_path, "*.o", how)
    assert cpu_kernel_doubles()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == whole


def test_a_cpu_kernel_is_built_without_a_cache(monkeypatch, unwritable):
    monkeypatch.setenv("INFINIOPS_CACHE_DIR", unwritable)
    assert cpu_kernel_doubles()


@pytest.fixture
def numba_loads(tmp_path, monkeypatch):
    """Defines and calls a kernel as a new process would, and says whether it came from the cache."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    source = tmp_path / "kernel.py"
    imports = "from numba import njit\nfrom infiniops_backends.cpu.jit.numba_cache import keep_on_disk\n"
    source.write_text(imports + "@keep_on_disk\n@njit\ndef twice(x):\n    return 2 * x\n")

    def loads():
        twice = runpy.run_path(str(source), run_name="__main__")["twice"]
        assert twice(21) == 42
        return bool(twice.stats.cache_hits)

    return loads


@pytest.mark.parametrize("how", DAMAGES)
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_numba_file_is_rebuilt(tmp_path, numba_loads, pattern, how):
    assert not numba_loads()
    damage(tmp_path, pattern, how)
    assert [numba_loads(), numba_loads()] == [False, True]


def test_numba_compiles_without_a_cache(tmp_path, monkeypatch, numba_loads, unwritable):
    (tmp_path / "__pycache__").touch()
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, unwritable)
    assert [numba_loads(), numba_loads()] == [False, False]


TRITON = """
import os, pathlib, sys, torch, triton, infiniops, build_kernels
from infiniops_backends.nvidia.quantize import _quantize
sys.path.append("backends")
from test_kernel_caches import damage

def loads():
    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **others: hits.append(cache_hit)
    _quantize._function.device_caches.clear()
    with build_kernels.building("nvidia", build_kernels.H100):
        infiniops.quantize_int8(torch.ones(1, 8))
    return hits == [True]

folder = pathlib.Path(os.environ["TRITON_CACHE_DIR"])
assert not loads()
for pattern, how in [("*.cubin", "halved"), ("*.json", "emptied"), ("*", "overwritten")]:
    damage(folder, pattern, how)
    assert [loads(), loads()] == [False, True], pattern
assert type(triton.runtime.cache.get_cache_manager("00")) is triton.runtime.cache.FileCacheManager
os.environ["TRITON_CACHE_DIR"] = sys.argv[1]
assert [loads(), loads()] == [False, False]
"""


def test_triton_rebuilds_damaged_files_and_compiles_without_a_cache(tmp_path, unwritable):
    environment = {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", TRITON, unwritable]
    subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | environment, check=True)


@pytest.mark.parametrize("where", GPU_TARGETS)
def test_a_gpu_runs_whatever_the_state_of_the_cache(where, tmp_path, unwritable):
    def results(folder):
        code = "print(*run_operators(torch.ones(7, 4096, device=device).half()).unique().tolist())"
        return printed_by(OPERATOR_CALLS + code, where, INFINIOPS_CACHE_DIR=str(folder), TRITON_CACHE_DIR=str(folder))

    assert results(tmp_path) == ["4096.0"]
    damage(tmp_path, "*", "halved")
    assert results(tmp_path) == results(unwritable) == ["4096.0"]
