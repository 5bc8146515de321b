"""A kernel is compiled once a machine: a second process finds it on disk."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CALL = """
import contextlib, sys, torch, infiniops, build_kernels
with contextlib.nullcontext() if sys.argv[1] == "cpu" else build_kernels.building(sys.argv[1], build_kernels.H100):
    infiniops.linear_w4(torch.ones(1, 128), infiniops.W4Weight.quantize(torch.ones(64, 128)).prepack())
"""


@pytest.mark.parametrize(
    ("backend", "variable", "suffix"),
    [
        ("cupy", "INFINIOPS_CACHE_DIR", "cubin"),
        ("nvidia", "TRITON_CACHE_DIR", "cubin"),
        ("cpu", "INFINIOPS_CACHE_DIR", "o"),
    ],
)
def test_a_second_process_compiles_nothing(tmp_path, backend, variable, suffix):
    def kernels_after_a_process():
        """Each compiler writes what it compiles, so a file that is new or newer gives it away."""
        environment = os.environ | {variable: str(tmp_path), "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run(
            [sys.executable, "-c", CALL, backend], cwd=Path(__file__).parents[1], env=environment, check=True
        )
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob(f"*.{suffix}")}

    first = kernels_after_a_process()
    assert first
    assert kernels_after_a_process() == first
