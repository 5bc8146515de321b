"""Every GPU kernel builds, and fits in shared memory, with no GPU present."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CUDA = Path(__file__).parents[1] / "backends/cupy/kernels"
SOURCES = {path.relative_to(CUDA).with_suffix("").as_posix() for path in CUDA.rglob("*.cu")}
HOPPER = {name for name in SOURCES if name.startswith("hopper/")}
KERNELS = {
    "cupy": SOURCES - HOPPER,
    "nvidia": {
        *("_attend on tensor cores", "_linear_w4 on tensor cores", "_scaled_mm on tensor cores"),
        *("_merge_parts", "_quantize", "_write_kv_cache"),
    },
}


@pytest.mark.parametrize(("gpu", "cases"), [("H100", 10), ("RTX_4090", 2), ("A100", 2)])
@pytest.mark.parametrize("backend", KERNELS)
def test_kernels_build(backend, gpu, cases):
    script = Path(__file__).with_name("build_kernels.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    built = subprocess.run(
        [sys.executable, script, backend, gpu, str(cases)], env=environment, capture_output=True, text=True
    )
    assert built.returncode == 0, built.stderr
    assert set(built.stdout.splitlines()) == KERNELS[backend] | (
        HOPPER if (backend, gpu) == ("cupy", "H100") else set()
    )
