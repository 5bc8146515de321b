"""Which CUDA a machine gets, and what serves where the one that is installed cannot run."""

import os
import subprocess
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from infiniops.backend import Call, Elementwise
from infiniops.device import Device
from infiniops.runtime.dispatch import survey

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("driver", "nvrtc", "cupy", "architecture", "reason"),
    [
        (12080, (13, 0), 13000, 90, "has NVRTC for CUDA 13, but the driver is for CUDA 12"),
        (12080, (12, 8), 13000, 90, "has CuPy for CUDA 13, but the driver is for CUDA 12"),
        (12020, (12, 4), 12090, 90, "needs NVRTC 12.6 or later, not 12.4"),
        (12080, (12, 6), 12090, 100, "has NVRTC 12.6, which cannot build for sm_100"),
        (12020, (12, 6), 12090, 90, ""),
        (13000, (12, 8), 12090, 80, ""),
    ],
)
def test_triton_serves_where_cupy_cannot_run(monkeypatch, request, driver, nvrtc, cupy, architecture, reason):
    monkeypatch.setattr("cupy.cuda.runtime.driverGetVersion", lambda: driver)
    monkeypatch.setattr("cupy.cuda.driver.get_build_version", lambda: cupy)
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", lambda: (0, *nvrtc))
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcGetSupportedArchs", lambda: (0, [80, 90]))
    gpu = Device("cuda", request.node.name, "nvidia", architecture)  # Discovery caches its result for each device.
    accepted, declined = survey(Call("quantize_int8", gpu, torch.bfloat16, 1, Elementwise(64)))
    assert accepted[0].backend == ("nvidia" if reason else "cupy")
    assert declined.get("cupy", "").startswith(reason)


@pytest.mark.parametrize(
    ("nvidia_smi", "extra"),
    [("echo 580.65.06", "cuda"), ("echo 570.86.15; echo 570.86.15", "cuda12"), ("echo 470.256.02", ""), ("exit 9", "")],
)
def test_the_scripts_choose_the_extra_by_the_driver(tmp_path, nvidia_smi, extra):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = os.environ | {"PATH": os.pathsep.join([str(tmp_path), *os.get_exec_path()])}
    assert subprocess.check_output(ROOT / "scripts/cuda_extra", env=environment, text=True).strip() == extra


@pytest.mark.parametrize("extra", ["cuda", "cuda12"])
@pytest.mark.parametrize("nvrtc", ["12.6.85", "12.8.93"])
def test_no_extra_conflicts_with_what_a_pytorch_for_cuda_12_pins(extra, nvrtc):
    pinned = {"cuda-bindings": "12.9.4", "nvidia-cuda-nvrtc-cu12": nvrtc, "triton": "3.6.0"}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for requirement in map(Requirement, extras[extra]):
        assert requirement.name not in pinned or pinned[requirement.name] in requirement.specifier
