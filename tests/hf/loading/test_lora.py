"""LoRA over quantized layers, against PEFT on a float model that holds the dequantized weights."""

import json
import pickle
import shutil
import sys
from copy import deepcopy

import mock_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import on, target
from tiny_mixtures import mixture
from tiny_models import FUSED, OURS, PROMPTS, build, save
from transformers.pytorch_utils import Conv1D

from infiniops import QuantizationConfig, hf, quantize_
from infiniops.nn import Experts, QuantizedLinear

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

W4 = QuantizationConfig("w4a16", group_size=32)
W4_HEAD = QuantizationConfig("w4a16", group_size=32, ignore=[])
ADAPTERS = {
    "every layer": {"target_modules": "all-linear"},
    "patterns": {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.down_proj": 3}, "use_rslora": True},
    "biases": {"bias": "all", "lora_bias": True},
    "its own biases": {"bias": "lora_only"},
    "saved modules": {"modules_to_save": ["lm_head", "norm", "up_proj"]},
    "embeddings and head": {"target_modules": ["embed_tokens", "lm_head"]},
    "dora": {"use_dora": True},
    "alora": {"alora_invocation_tokens": [3, 44]},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    torch.manual_seed(0)
    return save(tmp_path_factory.mktemp("base"), attention_bias=True)


def float_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def train(base, folder, **settings):
    """Save an adapter, every trainable tensor of which differs from its initial value."""
    config = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"} | settings)
    model = peft.get_peft_model(float_model(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def dequantized(base, config):
    model = float_model(base)
    for name, layer in hf.load(base, config, device="cpu").named_modules():
        if isinstance(layer, QuantizedLinear):
            linear = model.get_submodule(name)
            linear.weight = torch.nn.Parameter(layer.dequantize().T if type(linear) is Conv1D else layer.dequantize())
        elif isinstance(layer, Experts):
            experts = model.get_submodule(name)
            experts.gate_up_proj.data, experts.down_proj.data = layer.dequantize()
    return model


def expected(base, config, adapter):
    return peft.PeftModel.from_pretrained(dequantized(base, config), adapter, torch_device="cpu")


@torch.no_grad()
def logits(model, **options):
    return model(input_ids=PROMPTS.to(model.device), **options).logits.cpu()


def assert_same_logits(model, reference):
    torch.testing.assert_close(logits(model), logits(reference), atol=2e-4, rtol=0)


def schemes(model):
    return [layer.scheme for layer in model.modules() if isinstance(layer, QuantizedLinear)]


def by_load(base, config, adapter):
    return hf.load(base, config, adapter=adapter, device="cpu")


def by_peft(base, config, adapter):
    return quantize_(peft.PeftModel.from_pretrained(float_model(base), adapter), config)


def by_transformers(base, config, adapter):
    model = float_model(base)
    model.load_adapter(str(adapter))
    return quantize_(model, config)


@pytest.mark.integration
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_gives_pefts_results(base, tmp_path, kind):
    reference = expected(base, W4_HEAD, adapter := train(base, tmp_path, **ADAPTERS[kind]))
    assert (logits(reference) - logits(dequantized(base, W4_HEAD))).abs().max() > 0.1
    tokens = reference.generate(input_ids=PROMPTS, max_new_tokens=3)
    for model in (by_load(base, W4_HEAD, adapter), by_peft(base, W4_HEAD, adapter)):
        assert schemes(model) == ["w4a16"] * 15
        assert_same_logits(model, reference)
        assert torch.equal(model.generate(input_ids=PROMPTS, max_new_tokens=3), tokens)
        assert torch.equal(hf.generate(model, PROMPTS, 3), tokens)


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    return train(base, tmp_path_factory.mktemp("adapter"), target_modules=["embed_tokens", "q_proj", "down_proj"])


@pytest.mark.parametrize("route", [by_load, by_peft, by_transformers])
def test_patterns_name_the_base_models_layers(base, adapter, route):
    config = QuantizationConfig(
        "w4a16",
        group_size=32,
        ignore=["lm_head", r"re:model\.layers\.0\..*q_proj$"],
        overrides={r"re:model\.layers\.1\.mlp\.down_proj$": QuantizationConfig("w4a16", group_size=16)},
    )
    model = route(base, config, adapter)
    assert len(schemes(model)) == 13
    assert_same_logits(model, expected(base, config, adapter))


@on([target(None, "cpu"), target(None, "cuda")])
def test_a_quantized_checkpoint_takes_an_adapter_on_its_device(base, adapter, tmp_path, device):
    hf.save(hf.load(base, W4, device="cpu"), tmp_path, portable=False)
    state = torch.get_rng_state()
    model = hf.load(tmp_path, adapter=adapter, device=device, dtype=torch.bfloat16)
    assert torch.equal(torch.get_rng_state(), state)
    assert {(each.device.type, each.requires_grad) for each in model.parameters()} == {(device, False)}
    wanted = logits(expected(base, W4, adapter))
    assert (logits(model) - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a8"])
def test_quantized_activations_stay_within_their_error(base, adapter, scheme):
    wanted = logits(expected(base, scheme, adapter))
    error, effect = (logits(by_load(base, scheme, each)) - wanted for each in (adapter, None))
    assert error.norm() < 0.25 * effect.norm()


def test_a_float_model_takes_an_adapter_and_merges_it(base, adapter):
    assert_same_logits(by_load(base, None, adapter).merge_and_unload(), expected(base, None, adapter))


def test_transposed_layers_take_an_adapter(tmp_path):
    base = save(tmp_path / "base", "gpt2")
    adapter = train(base, tmp_path / "adapter", target_modules=["c_attn", "c_proj"], fan_in_fan_out=True)
    assert_same_logits(by_load(base, W4, adapter), expected(base, W4, adapter))


@pytest.mark.integration
@pytest.mark.parametrize(
    ("model_type", "shape", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}, {"trainable_token_indices": [5, 17]}),
        ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (
            "qwen3_moe",
            {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
            {"target_modules": ["q_proj"]},
        ),
    ],
)
def test_tied_embeddings_and_experts_take_an_adapter(tmp_path, model_type, shape, settings):
    build("cpu", model_type, **shape).save_pretrained(base := tmp_path / "base")
    reference = expected(base, W4, adapter := train(base, tmp_path / "adapter", **settings))
    for route in (by_load, by_peft):
        assert_same_logits(route(base, W4, adapter), reference)


@pytest.mark.integration
def test_an_adapter_on_experts_needs_them_in_floating_point(tmp_path):
    shape = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    build("cpu", "qwen3_moe", **shape).save_pretrained(base := tmp_path / "base")
    adapter = train(base, tmp_path / "adapter", target_modules=[], target_parameters=["mlp.experts.down_proj"])
    for route in (by_load, by_peft):
        with pytest.raises(NotImplementedError, match=r"layers\.0\.mlp\.experts.*ignore list"):
            route(base, W4, adapter)
    with pytest.raises(NotImplementedError, match=r"cannot put an adapter on .*layers\.0\.mlp\.experts"):
        peft.PeftModel.from_pretrained(hf.load(base, W4, device="cpu"), adapter)
    config = QuantizationConfig(group_size=32, ignore=["lm_head", "experts"])
    for route in (by_load, by_peft):
        assert_same_logits(route(base, config, adapter), expected(base, config, adapter))


@pytest.mark.integration
def test_the_usual_targets_reach_only_experts_that_were_published_as_layers(tmp_path):
    targets = ["q_proj", "v_proj", "gate_proj", "up_proj", "down_proj"]
    mixture("gpt_oss").save_pretrained(base := tmp_path / "base")
    adapter = train(base, tmp_path / "adapter", target_modules=targets)
    assert_same_logits(by_load(base, W4, adapter), by_peft(base, W4, adapter))
    model = quantize_(mixture("qwen3_moe"), QuantizationConfig(ignore=["lm_head", "self_attn"]))
    with pytest.raises(NotImplementedError, match=r"cannot put an adapter on .*layers\.0\.mlp\.experts"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=targets))


def test_a_head_that_the_adapter_holds_is_quantized_in_place_of_the_models(base, tmp_path):
    trained = peft.PeftModel.from_pretrained(float_model(base), train(base, tmp_path, target_modules=["lm_head"]))
    trained.lm_head.base_layer.weight.data *= -1
    trained.save_pretrained(tmp_path, save_embedding_layers=True)
    model = by_load(base, W4_HEAD, tmp_path)
    assert len(schemes(model)) == 15
    assert_same_logits(model, quantize_(trained, W4_HEAD))


@FUSED
def test_the_fused_pass_never_skips_an_adapter(base, adapter, device, which_loop):
    model = hf.load(base, W4, adapter=adapter, device=device)
    tokens = model.generate(input_ids=PROMPTS.to(device), max_new_tokens=4)
    for each in (model, model.get_base_model()):
        assert torch.equal(hf.generate(each, PROMPTS, 4), tokens)
        assert OURS not in which_loop()
    assert not torch.equal(hf.generate(model.unload(), PROMPTS, 4), tokens)
    assert OURS in which_loop()


def test_adapters_are_switched_mixed_and_disabled(base, adapter, tmp_path):
    other = train(base, tmp_path, target_modules=["q_proj", "up_proj"])
    model = by_load(base, W4, {"one": adapter, "two": other})
    one, two = expected(base, W4, adapter), expected(base, W4, other)
    assert_same_logits(model, one)
    mixed = torch.stack([logits(two)[0], logits(one)[1]])
    torch.testing.assert_close(logits(model, adapter_names=["two", "one"]), mixed, atol=2e-4, rtol=0)
    model.set_adapter("two")
    assert_same_logits(model, two)
    with model.disable_adapter():
        assert_same_logits(model, dequantized(base, W4))


@pytest.mark.parametrize("route", [by_load, by_peft])
def test_merging_and_saving_are_refused_with_nothing_lost(base, adapter, tmp_path, route):
    model = route(base, W4, adapter)
    before = logits(model)
    for merge in (model.merge_and_unload, model.merge_adapter, model.model.model.layers[0].mlp.down_proj.merge):
        with pytest.raises(NotImplementedError, match="cannot be merged into quantized layers"):
            merge()
    for each in (model, model.get_base_model()):
        with pytest.raises(NotImplementedError, match="has a PEFT adapter"):
            hf.save(each, tmp_path / "model")
    assert not (tmp_path / "model").exists()
    assert not model.get_model_status().merged_adapters
    model.save_pretrained(tmp_path / "adapter")
    for each in (model, by_load(base, W4, tmp_path / "adapter"), deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(each), before)


def test_the_8_bit_cache_applies_under_an_adapter(base, adapter):
    for route in (by_load, by_peft):
        model = route(base, QuantizationConfig("w4a16", kv_cache="int8"), adapter)
        output = hf.generate(model, PROMPTS, 2, return_dict_in_generate=True)
        assert output.past_key_values.layers[0].keys.dtype == torch.int8


def test_quantizing_refuses_an_adapter_that_needs_float_weights(base, adapter):
    merged = peft.PeftModel.from_pretrained(float_model(base), adapter)
    merged.merge_adapter()
    other = peft.get_peft_model(float_model(base), peft.LoHaConfig(target_modules=["down_proj"]))
    for model, says in (
        (merged, "q_proj has a merged adapter"),
        (other, "down_proj has an adapter of the kind .*loha"),
    ):
        with pytest.raises((ValueError, NotImplementedError), match=says):
            quantize_(model, W4)
        assert not schemes(model)


def edit_tensors(change):
    return lambda folder: save_file(change(load_file(path := folder / "adapter_model.safetensors")), path)


def edit_config(**settings):
    def edit(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))

    return edit


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (edit_tensors(lambda all: {key: all[key] for key in all if "1.mlp" not in key}), "missing .*1.mlp.down_proj"),
        (edit_tensors(lambda all: all | {"base_model.model.score.weight": torch.ones(2)}), "unexpected .*score"),
        (edit_config(r=8), "does not fit .*size mismatch"),
        (edit_config(target_modules=["c_attn"]), "does not fit .*c_attn.* not found"),
        (edit_config(target_modules=["q_proj"]), "unexpected adapter keys"),
        (edit_config(modules_to_save=["lm_head"]), "lacks .*lm_head.weight"),
        (edit_config(bias="all"), "holds only 0 of the 8 biases"),
        (edit_config(init_lora_weights="pissa"), "init_lora_weights='pissa', which needs the float weights"),
        (edit_config(layer_replication=[[0, 2], [1, 2]]), "layer_replication"),
        (edit_config(trainable_token_indices=[1]), "trainable_token_indices, which needs the LM head in floating"),
        (edit_config(peft_type="IA3"), "peft_type 'IA3'; only LORA"),
        (lambda folder: (folder / "adapter_config.json").unlink(), "is not a PEFT adapter"),
        (lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"cut"), "adapter .*cut off or damaged"),
        (
            lambda folder: (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin"),
            "only safetensors",
        ),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(base, adapter, tmp_path, damage, says):
    damage(folder := shutil.copytree(adapter, tmp_path / "adapter"))
    with pytest.raises((ValueError, NotImplementedError, FileNotFoundError), match=says):
        by_load(base, W4_HEAD, folder)


def test_bad_arguments_are_refused(base, adapter, monkeypatch):
    with pytest.raises(NotImplementedError, match="adapter cannot be sharded"):
        hf.load(base, adapter=adapter, mesh=object())
    with pytest.raises(TypeError, match="the adapter's name or folder must be a string or a path, got list"):
        hf.load(base, adapter=[adapter])
    with pytest.raises(ValueError, match="a string with no dot"):
        hf.load(base, adapter={"v1.0": adapter})
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ModuleNotFoundError, match="`lora` extra"):
        hf.load(base, adapter=adapter)
    assert schemes(quantize_(float_model(base), W4))


def test_an_adapter_beside_its_model_is_applied_once_and_only_on_request(base, adapter, tmp_path):
    for folder in (base, adapter):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    assert_same_logits(by_load(tmp_path, W4, tmp_path), expected(base, W4, adapter))
    with pytest.raises(NotImplementedError, match="adapter="):
        by_load(tmp_path, W4, adapter)


def test_an_adapter_comes_from_the_hub_and_then_from_the_cache(base, adapter, tmp_path):
    reference = expected(base, W4, adapter)
    with mock_hub.serving(tmp_path) as hub:
        hub.push(adapter)
        hub.token = "mock"
        assert_same_logits(hf.load(base, W4, adapter=mock_hub.REPO, token="mock", device="cpu"), reference)
        with pytest.raises(FileNotFoundError, match="the adapter 'someone/else' is not a folder here"):
            by_load(base, W4, "someone/else")
        hub.failing = ("/",)
        assert_same_logits(by_load(base, W4, mock_hub.REPO), reference)


def test_pefts_own_loaders_name_the_right_call_and_change_nothing(base, tmp_path):
    model, folder = hf.load(base, W4_HEAD, device="cpu"), train(base, tmp_path / "adapter")
    layers = list(model.modules())
    saved_head = peft.LoraConfig(target_modules=["embed_tokens"], modules_to_save=["lm_head"])
    for call in (
        lambda: peft.PeftModel.from_pretrained(model, folder),
        lambda: peft.get_peft_model(model, peft.LoraConfig()),
        lambda: peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")),
        lambda: peft.get_peft_model(model, saved_head),
        lambda: model.load_adapter(str(folder)),
        lambda: model.add_adapter(peft.LoraConfig(target_modules=["embed_tokens", "up_proj"])),
    ):
        with pytest.raises(NotImplementedError, match=r"(_proj|lm_head), which InfiniOps .*hf\.load\(.*adapter="):
            call()
        assert list(model.modules()) == layers
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(hf.load(tmp_path / "saved", device="cpu")(PROMPTS).logits, model(PROMPTS).logits)


def test_pefts_own_loaders_still_adapt_float_layers_and_wrapped_ones(base, tmp_path):
    for name, targets in (("embeddings", ["embed_tokens"]), ("projections", ["q_proj"])):
        train(base, tmp_path / name, target_modules=targets)
    expected = hf.load(base, W4, adapter=tmp_path / "embeddings", device="cpu")
    model = peft.PeftModel.from_pretrained(hf.load(base, W4, device="cpu"), tmp_path / "embeddings")
    assert torch.equal(model(PROMPTS).logits, expected(PROMPTS).logits)
    model = hf.load(base, W4, adapter=tmp_path / "projections", device="cpu")
    logits = model(PROMPTS).logits
    model.load_adapter(tmp_path / "projections", "again")
    model.set_adapter("again")
    assert torch.equal(model(PROMPTS).logits, logits)
