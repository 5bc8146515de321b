"""End-to-end tests on SmolLM2-135M-Instruct from the Hugging Face Hub."""

import re
import subprocess
import sys

import pytest
import torch
import transformers
from support import CPU_TARGETS, GPU_TARGETS, on, relative_error

import infiniops
from infiniops.nn import LinearFP8, LinearW4, LinearW8A8

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The capital of France is Paris, which lies on the Seine. It has been the seat of government for centuries."


def record_layers():
    """Return one block's linear layers, each with the activations that reach it."""
    model, recorded = infiniops.hf.load(MODEL, device="cpu"), {}
    for name, layer in model.model.layers[11].named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda layer, x, _, name=name: recorded.update({name: (layer, x[0][0])}))
    model(transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids)
    return recorded


@pytest.fixture(scope="module")
def real_layers():
    return record_layers()


@on([*CPU_TARGETS[1:], *GPU_TARGETS])
@pytest.mark.parametrize("kind", [LinearW8A8, LinearFP8, LinearW4])
def test_real_layers_agree_with_the_reference(real_layers, device, kind):
    """The hidden size of 576 leaves a short last group, and the activations have outliers."""
    assert len(real_layers) == 7
    for linear, activations in real_layers.values():
        layer = kind.from_float(linear, device=device)
        for x in (activations.to(device, torch.bfloat16), activations[-1:].to(device, torch.bfloat16)):
            with infiniops.use_backend("reference"):
                expected = layer(x.float())
            assert relative_error(layer(x), expected) < 0.004


@on([*CPU_TARGETS[1:], *GPU_TARGETS])
def test_real_attention_agrees_with_the_reference(real_layers, device):
    projections = (real_layers[f"self_attn.{part}_proj"] for part in "qkv")
    query, keys, values = (linear(x).view(1, len(x), -1, 64).to(device, torch.bfloat16) for linear, x in projections)
    length = torch.tensor([keys.shape[1]], device=device)
    with infiniops.use_backend("reference"):
        expected = infiniops.attention_decode(query[:, -1].float(), keys.float(), values.float(), length)
    assert relative_error(infiniops.attention_decode(query[:, -1], keys, values, length), expected) < 0.004


def test_the_command_line_names_the_capital_of_france():
    command = [sys.executable, "-m", "infiniops", "generate", MODEL, "--config", "w8a8", "--device", "cpu"]
    ran = subprocess.run([*command, "--prompt", "What is the capital of France?"], capture_output=True, text=True)
    assert "Paris" in ran.stdout, ran.stderr
    assert re.search(
        r"\d+ tokens at [\d.]+ tokens/s on cpu; weights 538\.1 MB before, 16[34]\.\d MB after\n$", ran.stdout
    )
