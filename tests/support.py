"""Where the tests run: every backend on its device, and descriptions of GPUs that need not be present."""

import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from infiniops.backend.tuning import trial
from infiniops.device import Device

HAS_GPU = torch.cuda.is_available()
FP8 = torch.float8_e4m3fn

H100 = Device("cuda", "H100", "nvidia", 90, 132, 227 * 1024)
A100 = Device("cuda", "A100", "nvidia", 80, 108, 163 * 1024)
RTX_4090 = Device("cuda", "RTX 4090", "nvidia", 89, 128, 99 * 1024)
T4 = Device("cuda", "T4", "nvidia", 75, 40, 64 * 1024)
CPU = Device("cpu", "x86_64")


def target(backend, device):
    return pytest.param((backend, device), id=f"{backend}-{device}", marks=[pytest.mark.gpu] * (device == "cuda"))


CPU_TARGETS = [target("reference", "cpu"), target("cpu", "cpu")]
GPU_TARGETS = [target("nvidia", "cuda"), target("cupy", "cuda")]
COMPILED_TARGETS = [*CPU_TARGETS, *GPU_TARGETS, target("reference", "cuda")]
# One process cannot both interpret and compile Triton kernels, so the interpreter stands in only for a missing GPU.
ALL_TARGETS = COMPILED_TARGETS if HAS_GPU else [*COMPILED_TARGETS, target("nvidia", "cpu")]


def on(targets):
    """Run a test that takes `device` on these backends, in place of all of them."""
    return pytest.mark.parametrize("device", targets, indirect=True)


DEFAULT_DISPATCH = on([target(None, "cpu"), target(None, "cuda")])


_ON_HOPPER = HAS_GPU and torch.cuda.get_device_capability() == (9, 0)
NEEDS_HOPPER = [pytest.mark.gpu, pytest.mark.skipif(not _ON_HOPPER, reason="needs Hopper")]


def relative_error(got, expected):
    return float((got.double().cpu() - expected.double().cpu()).norm() / expected.double().norm())


def assert_rows_close(result, exact):
    assert (result - exact).norm() <= 0.006 * exact.norm()
    assert ((result - exact).abs() <= 0.02 * exact.abs().amax(dim=1, keepdim=True)).all()


def gloo_threads_have_ended():
    """A gloo worker that frees its last collective's tensors while Python exits aborts the process."""
    for _ in range(100):  # Linux still lists a thread for a moment after it was joined.
        with suppress(OSError):
            if not any("gloo_runloop" in name.read_text() for name in Path("/proc/self/task").glob("*/comm")):
                return True
        time.sleep(0.1)
    return False


def run_with(tiling_type, run, later=0):
    """Run a GEMM on its first candidate of the type with this name, or on a `later` one."""
    with trial(0) as found:
        run()
    with trial([type(each).__name__ for each in found.candidates].index(tiling_type) + later):
        return run()


def each_candidate(run):
    """The result of `run()` with each tiling that the tuner would try."""
    with trial(0) as found:
        yield run()
    for index in range(1, len(found.candidates)):
        with trial(index):
            yield run()
