"""What the tests of loading and saving mixtures of experts share."""

import json

import pytest
import torch
from support import relative_error
from tiny_mixtures import IDS, experts_of

from infiniops import hf

EXPERTS = "model.layers.0.mlp.experts"
NAMES = ("gate_proj", "up_proj", "down_proj")
SIZES = {"hidden_size": 128, "num_hidden_layers": 1, "moe_intermediate_size": 192, "intermediate_size": 192}
SLOW = pytest.mark.integration


def mostly_slow(values, *fast):
    return [pytest.param(value, marks=() if value in fast else SLOW) for value in values]


def load(folder, config=None):
    return hf.load(folder, config, device="cpu")


def assert_saves(model, folder, **options):
    hf.save(model, folder, **options)
    loaded = load(folder)
    pairs = [[each.dequantize() for each in experts_of(which)] for which in (loaded, model)]
    torch.testing.assert_close(*pairs, rtol=0, atol=0)
    assert relative_error(loaded(IDS).logits, model(IDS).logits) < 1e-5
    return loaded


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]
