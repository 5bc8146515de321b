"""A call runs where its tensors are, whichever device is the default or the current one."""

import pytest
import torch
from runtime.test_graphs import decoding_step, step_inputs
from support import COMPILED_TARGETS, CPU_TARGETS, GPU_TARGETS, on

import infiniops
from infiniops.nn import LinearFP8, LinearW4, LinearW8A8


def assert_default_device_changes_nothing(device, default):
    inputs, linear = step_inputs(3, device), torch.nn.Linear(128, 256, device=device, dtype=torch.float16)

    def results():
        torch.manual_seed(0)
        layers = [kind.from_float(linear) for kind in (LinearW4, LinearW8A8, LinearFP8)]
        weight = infiniops.W4Weight.quantize(linear.weight.detach()).prepack()
        return [decoding_step(device)(*inputs), weight.dequantize(), *(layer.dequantize() for layer in layers)]

    expected = results()
    with torch.device(default):
        found = results()
    assert all(map(torch.equal, found, expected))


@on(COMPILED_TARGETS)
def test_the_default_device_does_not_matter(device):
    assert_default_device_changes_nothing(device, "meta")


@pytest.mark.gpu
@on(CPU_TARGETS)
def test_cpu_tensors_stay_there_when_the_default_is_the_gpu(device):
    assert_default_device_changes_nothing(device, "cuda")


@on(GPU_TARGETS)
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current(device):
    step, inputs = decoding_step("cuda:1"), step_inputs(3, "cuda:1")
    results = [step(*inputs), infiniops.capture(step, *inputs)(*inputs)]
    assert torch.cuda.current_device() == 0
    with torch.cuda.device(1):
        assert all(torch.equal(result, step(*inputs)) for result in results)
