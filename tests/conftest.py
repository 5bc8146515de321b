import logging
import os
from contextlib import nullcontext

import pytest
import torch
from support import ALL_TARGETS, HAS_GPU

import infiniops

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    torch.set_num_threads(1)


def pytest_generate_tests(metafunc):
    chosen = any(mark.args[0] == "device" for mark in metafunc.definition.iter_markers("parametrize"))
    if "device" in metafunc.fixturenames and not chosen:
        metafunc.parametrize("device", ALL_TARGETS, indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


def pytest_runtest_logfinish():
    torch.cuda.empty_cache()  # The workers share one GPU, and each would keep the memory of its largest test.


@pytest.fixture
def device(request):
    """A device, with one of its backends forced for the whole test. By default, a test runs on them all."""
    backend, device = request.param
    with infiniops.use_backend(backend) if backend else nullcontext():
        yield device


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def which_loop(caplog):
    """A function that returns the log line saying which loop the last `hf.generate` ran."""
    caplog.set_level(logging.INFO, "infiniops.hf")
    return lambda: [each.message for each in caplog.records if each.name.startswith("infiniops")][-1]
