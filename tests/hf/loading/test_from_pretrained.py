"""`from_pretrained` with an `InfiniOpsConfig` gives what `hf.load` gives, and refuses what it refuses."""

import gc
import json
import pickle
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from unittest.mock import Mock

import packers
import pytest
import torch
import transformers
from mock_hub import REPO, serving
from packers import DOWN, FORMATS, GPTQ, IDS, change_tensors, checkpoint, float_model
from round_trips import source, weights
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from infiniops import QuantizationConfig, hf
from infiniops.hf import InfiniOpsConfig
from infiniops.hf.loading.placement import Placement
from infiniops.nn.join import QKV, find_joined


def load(name, config=None, kind=AutoModelForCausalLM, **options):
    return kind.from_pretrained(name, quantization_config=InfiniOpsConfig(config), **options)


def assert_same(model, expected):
    assert [type(each) for each in model.modules()] == [type(each) for each in expected.modules()]
    states = [
        {name: (each.dtype, each.cpu().flatten().view(torch.uint8).tolist()) for name, each in one.state_dict().items()}
        for one in (model, expected)
    ]
    assert states[0] == states[1]
    assert model.infiniops_kv_cache == expected.infiniops_kv_cache
    assert torch.equal(*(each(IDS.to(each.device)).logits for each in (model, expected)))


@pytest.mark.parametrize(
    ("model_type", "config", "dtype"),
    [
        ("qwen2", "w4a16", torch.bfloat16),
        ("qwen2", QuantizationConfig("fp8_block", kv_cache="int8", ignore=()), torch.float32),
        ("gpt2", "w8a8", torch.float16),
        ("qwen2", None, torch.float32),
    ],
)
def test_a_float_checkpoint_gets_the_layers_of_hf_load(tmp_path, model_type, config, dtype):
    """The checkpoint is in float32, and its layers are quantized from that whatever the dtype."""
    model = load(source(tmp_path, model_type), config, dtype=dtype)
    assert_same(model, hf.load(tmp_path / "source", config, device="cpu", dtype=dtype))
    assert model.dtype == dtype
    assert getattr(model, "is_quantized", False) == bool(config)
    is_tied = getattr(model.lm_head, "weight", None) is model.get_input_embeddings().weight
    assert is_tied == model.config.tie_word_embeddings == ("lm_head" not in weights(model))


def test_projections_are_joined(tmp_path):
    float_model().save_pretrained(tmp_path)
    attention = load(tmp_path, "w8a8").model.layers[0].self_attn
    assert find_joined([attention.get_submodule(name) for name in QKV]).out_features == 256


@pytest.mark.parametrize(
    "format", ["awq", "gptq-act-order", "ct-int4", "ct-int8-static", "fp8-block", "modelopt-static", "fbgemm"]
)
def test_a_quantized_checkpoint_needs_no_scheme(tmp_path, format):
    checkpoint(tmp_path, format)
    model, report = load(tmp_path, QuantizationConfig(kv_cache="fp8"), output_loading_info=True)
    assert not any(report.values())
    assert_same(model, hf.load(tmp_path, QuantizationConfig(kv_cache="fp8"), device="cpu"))
    with pytest.raises(ValueError, match="already quantized"):
        load(tmp_path, "w4a8")


def test_settings_in_a_file_of_their_own_are_fetched_from_the_same_commit(tmp_path):
    model, tensors = packers.packed(FORMATS["gptq-v2"][1])
    (tmp_path / "repo").mkdir()
    folder = packers.write(tmp_path / "repo/inner", model, tensors, None)
    (folder / "quantize_config.json").write_text(json.dumps(FORMATS["gptq-v2"][2]))
    (folder / "chat_template.jinja").write_text("a template")
    with serving(tmp_path / "cache") as hub:
        hub.push(source(tmp_path))
        hub.push(folder.parent, "next")
        options = {"revision": "next", "subfolder": "inner", "cache_dir": tmp_path / "elsewhere"}
        hub.failing = ["quantize_config.json"]
        with pytest.raises(OSError, match="cannot tell"):
            load(REPO, **options)
        hub.failing = ()
        loaded = load(REPO, **options)
        loaded.save_pretrained(tmp_path / "saved")
    assert_same(loaded, hf.load(folder, device="cpu"))
    assert (tmp_path / "saved/chat_template.jinja").read_text() == "a template"


def test_settings_that_cannot_be_fetched_are_an_error_even_if_config_json_has_some(tmp_path):
    """Only the separate file says that the zero points are not stored less one, as in GPTQ's first format."""
    (model, tensors), settings = packers.packed(FORMATS["gptq-v2"][1]), FORMATS["gptq-v2"][2]
    inline = {key: value for key, value in settings.items() if value != "gptq_v2"}
    folder = packers.write(tmp_path / "repo", model, tensors, inline)
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    expected = hf.load(folder, device="cpu")
    with serving(tmp_path / "cache") as hub:
        hub.push(folder)
        hub.token = "secret"
        with pytest.raises(OSError, match=r"quantize_config\.json.*HF_TOKEN"):
            load(REPO, token="secret")
        hf.load(REPO, token="secret", device="cpu")
        assert_same(load(REPO, token="secret"), expected)


@pytest.mark.parametrize("format", ["awq", "ct-int4"])
def test_no_settings_are_fetched_that_are_known_not_to_exist(tmp_path, format):
    checkpoint(tmp_path / "repo", format)
    with serving(tmp_path / "cache") as hub:
        hub.push(tmp_path / "repo")
        hub.token = "secret"
        if format == "awq":  # This leaves the commit's file list in the cache.
            hf.load(REPO, token="secret", device="cpu")
        assert_same(load(REPO, token="secret"), hf.load(tmp_path / "repo", device="cpu"))


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("format", "damage", "says"),
    [
        ("float", {f"{DOWN}.weight": None}, f"lacks 1 of the model's tensors, such as {DOWN}.weight"),
        ("float", {f"{DOWN}.weight": torch.full((128, 320), torch.inf)}, "must be finite"),
        ("float", {f"{DOWN}.bias": torch.ones(128)}, "bias, for which its config leaves no place"),
        ("awq", {NORM: None}, f"such as {NORM}"),
        ("awq", {NORM: torch.ones(1)}, rf"{NORM} in .* is \[1\]"),
        ("awq", {f"{DOWN}.qzeros": None}, "qzeros is missing"),
        ("mixtral", {"model.layers.0.block_sparse_moe.experts.1.w2.weight": None}, r"experts\.1\.w2 is missing"),
    ],
)
def test_a_damaged_checkpoint_is_refused_even_if_mismatches_are_to_be_ignored(tmp_path, format, damage, says):
    if format in FORMATS:
        checkpoint(tmp_path, format)
    else:
        float_model(*[format] * (format != "float"), num_local_experts=2).save_pretrained(tmp_path)

    def change(tensors):
        for name, tensor in damage.items():
            tensors.pop(name) if tensor is None else tensors.update({name: tensor})

    change_tensors(tmp_path, change)
    with pytest.raises(ValueError, match=says):
        load(tmp_path, "w4a16", ignore_mismatched_sizes=True)


@pytest.mark.parametrize(
    ("settings", "says"),
    [({"quant_method": "unheard-of"}, "unheard-of"), (GPTQ | {"bits": 3}, "bits = 3"), (None, "no settings")],
)
def test_a_format_that_we_do_not_read_is_refused(tmp_path, settings, says):
    with pytest.raises(NotImplementedError, match=says):
        load(packers.write(tmp_path, *packers.packed(packers.gptq), settings))


def test_files_that_hf_load_would_not_read_are_refused(tmp_path):
    model = float_model()
    model.save_pretrained(tmp_path, max_shard_size="400KB")
    (tmp_path / "generation_config.json").write_text("{")
    with pytest.raises(ValueError, match=r"generation_config\.json"):
        load(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    shards = sorted(tmp_path.glob("*.safetensors"))
    name, tensor = next(iter(load_file(shards[0]).items()))
    save_file({key: each.clone() for key, each in load_file(shards[-1]).items()} | {name: tensor + 1}, shards[-1])
    with pytest.raises(ValueError, match=f"different values of {name}"):
        load(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="only safetensors"):
        load(tmp_path, use_safetensors=False)
    with pytest.raises(NotImplementedError, match="not a state_dict"):
        type(model).from_pretrained(
            None, config=model.config, state_dict=model.state_dict(), quantization_config=InfiniOpsConfig("w8a8")
        )


def test_a_key_mapping_and_a_class_for_a_part_of_the_checkpoint(tmp_path):
    checkpoint(tmp_path, "awq")
    expected = hf.load(tmp_path, device="cpu")
    decoder = load(tmp_path, kind=transformers.AutoModel)
    assert torch.equal(decoder(IDS).last_hidden_state, expected.model(IDS).last_hidden_state)
    change_tensors(tmp_path, lambda old: old.update({key.replace("mlp", "ffn"): old.pop(key) for key in list(old)}))
    assert_same(load(tmp_path, key_mapping={"ffn": "mlp"}), expected)


def test_a_device_map_is_sized_by_the_quantized_layers(tmp_path):
    model = float_model(num_hidden_layers=8)
    model.save_pretrained(tmp_path)
    expected, half = hf.load(tmp_path, "w4a16", device="cpu"), {"cpu": model.get_memory_footprint() // 2}
    assert_same(load(tmp_path, "w4a16", device_map="auto", max_memory=half), expected)
    assert_same(load(tmp_path, "w4a16", device_map="cpu"), expected)
    with pytest.raises(NotImplementedError, match=r"offloads .* to the disk"):
        load(tmp_path, device_map="auto", max_memory=half)


def test_what_cannot_work_is_named(tmp_path):
    folder = source(tmp_path)
    with pytest.raises(NotImplementedError, match="offloads lm_head to the disk"):
        load(folder, "w8a8", device_map={"model": "cpu", "lm_head": "disk"}, offload_folder=tmp_path)
    with pytest.raises(ValueError, match="no device for lm_head"):
        load(folder, "w8a8", device_map={"model": "cpu"})
    with pytest.raises(NotImplementedError, match=r"tp_plan.*mesh="):
        load(folder, "w8a8", distributed_config={"tp_size": 1})
    with pytest.raises(TypeError, match=r"dtype must be .*got torch\.float64"):
        load(folder, "w8a8", dtype=torch.float64)
    with pytest.raises(ValueError, match="w4a17"):
        InfiniOpsConfig("w4a17")
    for config, shown in (("w8a8", "'w8a8'"), (QuantizationConfig("w8a8"), "config")):
        with pytest.raises(TypeError, match=rf"pass quantization_config=infiniops\.hf\.InfiniOpsConfig\({shown}\)"):
            AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def test_a_config_from_a_model_quantizes_the_next_one_too(tmp_path):
    model = load(source(tmp_path), "w8a8")
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "source", config=model.config), model)


def test_loads_in_several_threads_leave_transformers_as_it_was(tmp_path, monkeypatch):
    folder, kind = source(tmp_path), transformers.Qwen2ForCausalLM
    expected, post_init = hf.load(folder, "w8a8", device="cpu", dtype=torch.bfloat16), kind.post_init
    monkeypatch.setattr(transformers.PreTrainedModel, "tie_weights", tie := transformers.PreTrainedModel.tie_weights)
    monkeypatch.setattr(kind, "post_init", lambda model: (time.sleep(0.1), post_init(model)))  # The loads overlap.
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(lambda _: hf.load(folder, "w8a8", device="cpu", dtype=torch.bfloat16), range(3)))
    assert transformers.PreTrainedModel.tie_weights is tie
    assert torch.get_default_dtype() == torch.float32
    for model in models:
        assert_same(model, expected)


def test_a_map_of_several_gpus_places_each_layer_and_offloads_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", Mock(return_value=2))
    placement = Placement({"": "cuda:0", "model.layers.1": "cuda:1"})
    names = ["model.layers.1.mlp.up_proj", "model.layers.10.mlp.up_proj", "lm_head"]
    assert [placement.device_of(name).index for name in names] == [1, 0, 0]
    with pytest.raises(NotImplementedError, match="offloads lm_head to the CPU"):
        Placement({"model": "cuda:0", "lm_head": "cpu"})


@pytest.mark.gpu
@pytest.mark.parametrize("device_map", ["cuda", "auto"])
def test_a_device_map_on_the_gpu(tmp_path, device_map):
    model = load(source(tmp_path), "w4a16", device_map=device_map, dtype=torch.bfloat16)
    assert_same(model, hf.load(tmp_path / "source", "w4a16", device="cuda", dtype=torch.bfloat16))


def test_the_model_is_copied_pickled_and_freed_as_any_other(tmp_path):
    config = QuantizationConfig("w8a8", overrides={"mlp": "w4a16"})
    model = load(source(tmp_path), config)
    for copy in (deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(copy, model)
        assert copy.config.quantization_config == InfiniOpsConfig(config) != InfiniOpsConfig()
    assert InfiniOpsConfig.from_dict(json.loads(model.config.to_json_string())["quantization_config"]).config == config
    gc.disable()
    try:
        references = [weakref.ref(model), weakref.ref(hf.load(tmp_path / "source", config, device="cpu"))]
        del model
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def test_other_quantizers_are_left_alone(tmp_path):
    checkpoint(tmp_path, "ct-int8")
    assert AutoModelForCausalLM.from_pretrained(tmp_path).quantization_method == "compressed-tensors"
