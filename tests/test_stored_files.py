"""What users stored with version 0.1.0 opens whole and gives the results that it gave then."""

import hashlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from support import relative_error

import infiniops
from infiniops import QuantizationConfig, W4Weight, hf
from infiniops.nn import LinearFP8, LinearW4, LinearW8A8, QuantizedLinear
from infiniops.nn.parallel.row_parallel import group_of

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


@pytest.mark.parametrize("by_load", [False, True])
def test_the_state_of_a_mixture_brings_back_its_float_experts(tmp_path, by_load):
    stored = torch.load(FOLDER / "mixture_state.pt")
    model = transformers.Qwen2MoeForCausalLM(transformers.Qwen2MoeConfig(**stored["sizes"])).eval()
    model.save_pretrained(tmp_path)
    model = hf.load(tmp_path, "w4a16", device="cpu") if by_load else infiniops.quantize_(model, "w4a16")
    model = pickle.loads(pickle.dumps(model))
    with pytest.warns(UserWarning, match="experts in floating point"):
        model.load_state_dict(stored["state"])
    state = model.state_dict()
    assert all(torch.equal(state[name], tensor) for name, tensor in stored["state"].items())
    assert relative_error(model(stored["ids"]).logits.detach(), stored["logits"]) < 1e-5
    assert infiniops.quantize_(model, "w4a16").model.layers[0].mlp.experts.scheme == "w4a16"


def test_pickled_modules():
    cases = torch.load(FOLDER / "modules.pt", weights_only=False)
    assert len(cases) == 19
    for module, inputs, output in cases:
        assert relative_error(module(*inputs), output) < 1e-5, module


def test_pickled_weights():
    (plain, plain_digest), (ordered, ordered_digest) = pickle.loads((FOLDER / "weights.pickle").read_bytes())
    assert (digest(plain.prepack()), digest(ordered.prepack())) == (plain_digest, ordered_digest)


def test_a_weight_saved_for_weights_only():
    with torch.serialization.safe_globals([W4Weight, LinearW4, LinearFP8, QuantizationConfig]):
        stored = torch.load(FOLDER / "weights_only.pt", weights_only=True)
    assert stored["config"] == QuantizationConfig("w4a8", 32)
    assert [each.scheme for each in stored["saved"].values()] == ["w4a16", "w4a16", "fp8"]
    for name, each in stored["saved"].items():
        assert torch.equal(each.dequantize(), stored["values"][name])


def test_pickled_shards(monkeypatch):
    stored = torch.load(FOLDER / "sharded.pt", weights_only=False)
    kinds = (torch.nn.Linear, LinearFP8, LinearW8A8, LinearW4)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for (layer, x, output), kind in zip(stored["layers"], kinds, strict=True):
            assert isinstance(layer, kind)
            assert group_of(layer) is dist.group.WORLD
            with torch.no_grad():
                assert relative_error(layer(x), output) < 1e-5, layer
    finally:
        dist.destroy_process_group()
    with pytest.raises(NotImplementedError, match="a sharded model cannot be saved"):
        stored["save_pretrained"]("folder")


def test_pickled_operators():
    operators = pickle.loads((FOLDER / "operators.pickle").read_bytes())
    assert len(operators) == 12
    assert operators == {name: getattr(infiniops, name) for name in operators}


def test_old_paths_open_in_a_process_that_has_imported_nothing():
    """Only the pickle's own import of an old path brings in the migrations."""
    code = "import sys, torch; print(type(torch.load(sys.argv[1], weights_only=False)['layers'][0][0]).__name__)"
    done = subprocess.run([sys.executable, "-c", code, FOLDER / "sharded.pt"], capture_output=True, text=True)
    assert done.stdout.strip() == "RowParallelLinear", done.stderr


def from_its_state_dict():
    model = hf.load(FOLDER / "checkpoint", device="cpu").to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)  # Its frequencies are in no state dict.
    model.load_state_dict(torch.load(FOLDER / "model_state.pt")["state"])
    return model


def test_a_pickled_model_still_refuses_save_pretrained():
    with pytest.raises(NotImplementedError, match=r"use infiniops\.hf\.save"):
        torch.load(FOLDER / "model.pt", weights_only=False).save_pretrained("folder")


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
