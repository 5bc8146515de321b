"""What users stored with version 0.1.0 opens whole and gives the results that it gave then."""

import hashlib
import pickle
import re
import warnings
from pathlib import Path

import pytest
import torch
from support import FP8, H100, relative_error

import infiniops
from infiniops import QuantizationConfig, hf
from infiniops.backend import Call, tuning
from infiniops.nn import QuantizedLinear
from infiniops_backends.cupy.gemm import scaled_mm, w4_tilings

FOLDER = Path(__file__).parent / "fixtures/v1"
CONFIG = QuantizationConfig(
    group_size=32,
    kv_cache="fp8",
    overrides={
        "down_proj": "w8a8",
        "o_proj": "fp8",
        "re:.*gate_proj": "fp8_block",
        "*.up_proj": {"scheme": "w4a8", "symmetric": True},
    },
)


def digest(layer):
    return hashlib.sha256(layer.dequantize().numpy().tobytes()).hexdigest()


@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts(assign):
    cases = torch.load(FOLDER / "states.pt")
    assert len(cases) == 15
    for case in cases:
        layer = getattr(infiniops.nn, case["kind"])(**case["arguments"], device="meta" if assign else "cpu")
        layer.load_state_dict(case["state"], assign=assign)
        assert digest(layer) == case["digest"], case["arguments"]
        assert relative_error(layer(*case["inputs"]), case["output"]) < 1e-5, case["arguments"]


def test_pickled_modules():
    cases = torch.load(FOLDER / "modules.pt", weights_only=False)
    assert len(cases) == 19
    for module, inputs, output in cases:
        assert relative_error(module(*inputs), output) < 1e-5, module


def test_pickled_weights():
    (plain, plain_digest), (ordered, ordered_digest) = pickle.loads((FOLDER / "weights.pickle").read_bytes())
    assert (digest(plain.prepack()), digest(ordered.prepack())) == (plain_digest, ordered_digest)


def from_its_state_dict():
    model = hf.load(FOLDER / "checkpoint", device="cpu").to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)  # Its frequencies are in no state dict.
    model.load_state_dict(torch.load(FOLDER / "model_state.pt")["state"])
    return model


def from_its_pickle():
    """A block of `transformers` runs only in the version that pickled it, so the layers move into new blocks."""
    model = torch.load(FOLDER / "model.pt", weights_only=False)
    (pickled,) = model.model.layers
    model.model.layers[0] = block = type(pickled)(model.config, 0).eval()
    for name, module in pickled.named_modules():
        if name.endswith(("_proj", "norm")):
            block.set_submodule(name, module)
    return model


MODELS = {
    "pickle": from_its_pickle,
    "checkpoint": lambda: hf.load(FOLDER / "checkpoint", device="cpu"),
    "state dict": from_its_state_dict,
}


@pytest.mark.parametrize("form", MODELS)
def test_a_model(form):
    model, stored = MODELS[form](), torch.load(FOLDER / "model_state.pt")
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantizedLinear)}
    assert {name: digest(layer) for name, layer in layers.items()} == stored["digests"]
    assert all(layer.scheme == CONFIG.for_layer(name).scheme for name, layer in layers.items())
    assert (model.infiniops_config, model.infiniops_kv_cache) == (CONFIG, "fp8")
    with torch.no_grad():
        assert relative_error(model(stored["input_ids"], use_cache=False).logits, stored["logits"]) < 1e-4


@pytest.mark.parametrize("name", ["config.yaml", "config.json", "checkpoint"])
def test_a_config(name):
    assert QuantizationConfig.load(FOLDER / name) == CONFIG


def test_a_tuning_table(monkeypatch):
    monkeypatch.setenv("INFINIOPS_TUNING_DIR", str(FOLDER / "tuning"))
    table = tuning.read_table(tuning.table_path(H100))
    assert sum(map(len, table.values())) == 16
    for tunable in (scaled_mm.TILINGS, w4_tilings.TILINGS):
        for key, fields in table[tunable.kernel].items():
            form, m, n, k = re.split("[ x](?=[0-9])", key)
            with warnings.catch_warnings(action="error"):
                assert tunable.choose(Call("", H100, FP8, int(m), (int(n), int(k))), form)._asdict() == fields
