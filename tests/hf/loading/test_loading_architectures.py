"""A checkpoint loads as the architecture that it names, and saves with every tensor and processor file."""

import json
import pickle
import shutil

import packers
import pytest
import torch
import transformers
from round_trips import assert_round_trip, weights
from safetensors.torch import load_file, save_file
from support import relative_error

from infiniops import QuantizationConfig, hf, quantize_

IMAGE = 90
TEXT = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": None}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = VISION | {"image_size": 8, "patch_size": 2}
QWEN_VISION = {"hidden_size": 32, "intermediate_size": 48, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 16}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
RECURRENT = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
RECURRENT |= {"linear_value_head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
SETTINGS = {
    "qwen3_5": (RECURRENT | {"rope_parameters": ROPE}, QWEN_VISION, {"image_token_id": IMAGE}),
    "qwen3_vl": ({"rope_parameters": ROPE}, QWEN_VISION | {"deepstack_visual_indexes": [0]}, {"image_token_id": IMAGE}),
    "mistral3": ({}, PATCHES | {"head_dim": 16}, {"image_token_index": IMAGE}),
    "gemma3": ({}, PATCHES, {"image_token_index": IMAGE, "mm_tokens_per_image": 4}),
    "gemma4": (
        {"global_head_dim": 16, "vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 16},
        VISION | {"patch_size": 2, "head_dim": 16, "num_key_value_heads": 2, "pooling_kernel_size": 2},
        {"image_token_id": IMAGE},
    ),
    "llama4": (
        {"intermediate_size_mlp": 96, "num_local_experts": 2},
        PATCHES
        | {"intermediate_size": 128, "projector_input_dim": 32, "projector_output_dim": 32, "vision_output_dim": 32},
        {"image_token_index": IMAGE},
    ),
}
FILES = ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json", "chat_template.json"]
IDS = torch.tensor([[1, 2, *[IMAGE] * 4, 3, 4]])


def multimodal(model_type, **text_settings):
    text, vision, rest = SETTINGS[model_type]
    parts = {"text_config": TEXT | text | text_settings, "vision_config": dict(vision)}
    config = transformers.AutoConfig.for_model(model_type, **parts, **rest)
    return transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)


def image(model_type):
    """Return the inputs for an image that becomes four tokens."""
    if model_type.startswith("qwen"):
        grid, kinds = torch.tensor([[1, 4, 4]]), (IDS == IMAGE).long()
        return {"pixel_values": torch.randn(16, 24), "image_grid_thw": grid, "mm_token_type_ids": kinds}
    if model_type == "gemma4":
        positions = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
        return {"pixel_values": torch.rand(1, 16, 12), "image_position_ids": positions}
    sizes = {"image_sizes": torch.tensor([[8, 8]])} if model_type == "mistral3" else {}
    return {"pixel_values": torch.randn(1, 3, 8, 8), **sizes}


def tensors_in(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def add_tensors(folder, tensors):
    save_file(tensors_in(folder) | tensors, folder / "model.safetensors")


def assert_kept(source, saved):
    """Every tensor is there as it was, unless it is the weight of a layer that is now quantized."""
    before, after = tensors_in(source), tensors_in(saved)
    for name, tensor in before.items():
        assert f"{name}_scale" in after or torch.equal(after[name], tensor), name
    configs = [json.loads((folder / "config.json").read_text()) for folder in (source, saved)]
    assert all(configs[0][key] == configs[1][key] for key in ("architectures", "model_type"))
    return configs[1]["quantization_config"]


@pytest.mark.parametrize("model_type", SETTINGS)
def test_a_multimodal_model_loads_and_saves_whole(tmp_path, model_type):
    original, inputs, source = multimodal(model_type), image(model_type), tmp_path / "source"
    original.save_pretrained(source)
    for name in FILES:
        (source / name).write_text(name)
    model = hf.load(source, "w8a8", device="cpu")
    assert type(model) is type(original)
    linears = [name for name, module in original.named_modules() if type(module) is torch.nn.Linear]
    assert list(weights(model)) == [name for name in linears if "language_model" in name and "lm_head" not in name]
    logits = model(IDS, **inputs).logits
    assert relative_error(logits, original(IDS, **inputs).logits) < 0.05
    assert model.generate(IDS, **inputs, max_new_tokens=2, do_sample=False)[0, -2] == logits[0, -1].argmax()

    hf.save(model, tmp_path / "saved", portable=model_type != "llama4")
    assert_kept(source, tmp_path / "saved")
    assert all((tmp_path / "saved" / name).read_text() == name for name in FILES)
    assert QuantizationConfig.load(tmp_path / "saved") == QuantizationConfig("w8a8")
    assert torch.equal(hf.load(tmp_path / "saved", "w8a8", device="cpu")(IDS, **inputs).logits, logits)


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma3"])
def test_transformers_opens_a_multimodal_model_with_a_quantized_head(tmp_path, model_type):
    multimodal(model_type).save_pretrained(tmp_path / "source")
    model, inputs = hf.load(tmp_path / "source", QuantizationConfig(ignore=()), device="cpu"), image(model_type)
    hf.save(model, tmp_path / "saved")
    assert "lm_head" in weights(hf.load(tmp_path / "saved", device="cpu"))
    opened, report = type(model).from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not any(report.values())
    assert relative_error(opened(IDS, **inputs).logits.detach(), model(IDS, **inputs).logits) < 1e-5


def test_a_checkpoint_stripped_of_its_tower_loads_as_text(tmp_path):
    original = multimodal("qwen3_5")
    original.save_pretrained(tmp_path)
    tensors = {name: tensor for name, tensor in tensors_in(tmp_path).items() if "visual" not in name}
    save_file(tensors, tmp_path / "model.safetensors")
    model = hf.load(tmp_path, device="cpu")
    assert type(model) is transformers.Qwen3_5ForCausalLM
    assert relative_error(model(IDS[:, :2]).logits, original(IDS[:, :2]).logits) < 1e-5


@pytest.mark.parametrize("kind", [transformers.LlamaModel, transformers.LlamaForSequenceClassification])
def test_a_class_for_another_task_is_kept(tmp_path, kind):
    kind(packers.float_model().config).save_pretrained(tmp_path / "source")
    hf.save(hf.load(tmp_path / "source", "w8a8", device="cpu"), tmp_path / "saved")
    assert_kept(tmp_path / "source", tmp_path / "saved")
    assert type(hf.load(tmp_path / "saved", device="cpu")) is kind


@pytest.mark.parametrize(
    ("model_type", "settings", "read", "called"),
    [
        ("mamba", {}, "dt_proj", "in_proj"),
        ("mamba2", {"num_heads": 4, "head_dim": 64, "n_groups": 1, "chunk_size": 8}, "lm_head", "out_proj"),
    ],
)
def test_a_layer_whose_weight_the_architecture_reads_is_in_floating_point(tmp_path, model_type, settings, read, called):
    packers.float_model(model_type, **settings).save_pretrained(tmp_path / "source")
    hf.save(quantize_(packers.float_model(model_type, **settings), QuantizationConfig(ignore=())), tmp_path / "saved")
    for model in (
        hf.load(tmp_path / "source", QuantizationConfig(ignore=()), device="cpu"),
        hf.load(tmp_path / "saved", device="cpu"),
    ):
        quantized = {name.rpartition(".")[2] for name in weights(model)}
        assert called in quantized
        assert read not in quantized
        assert model(IDS).logits.isfinite().all()


@pytest.mark.parametrize("ignore", [("lm_head",), ()])
def test_blocks_that_share_their_weights_round_trip(tmp_path, ignore):
    settings = {"num_hidden_layers": 2, "layers_block_type": ["hybrid"] * 2, "n_mamba_heads": 2, "chunk_size": 8}
    settings |= {"hidden_size": 32, "intermediate_size": 32, "use_mamba_kernels": False, "tie_word_embeddings": True}
    original, config = packers.float_model("zamba2", **settings), QuantizationConfig("w8a8", ignore=ignore)
    original.save_pretrained(tmp_path)
    for model in (hf.load(tmp_path, config, device="cpu"), quantize_(original, config)):
        assert_round_trip(model, tmp_path / "saved")
    once = {key: each for key, each in tensors_in(tmp_path / "saved").items() if "layers.1.shared" not in key}
    save_file(once, tmp_path / "saved/model.safetensors")
    assert relative_error(hf.load(tmp_path / "saved", device="cpu")(IDS).logits, original(IDS).logits) < 1e-5


def test_an_encoder_decoder_model_is_quantized_in_both_parts(tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=48, num_layers=1, decoder_start_token_id=0)
    original = transformers.T5ForConditionalGeneration(config).eval().requires_grad_(False)
    original.save_pretrained(tmp_path)
    model = hf.load(tmp_path, "w8a8", device="cpu")
    assert {name.partition(".")[0] for name in weights(model)} == {"encoder", "decoder"}
    assert relative_error(*(each(IDS, decoder_input_ids=IDS).logits for each in (model, original))) < 0.05


@pytest.mark.parametrize("part", ["mtp", "model.layers.1"])
def test_multi_token_prediction_layers_are_saved_though_not_loaded(tmp_path, part):
    source = tmp_path / "source"
    packers.float_model(num_nextn_predict_layers=1).save_pretrained(source)
    add_tensors(source, {f"{part}.fc.weight": torch.randn(8, 16), f"{part}.norm.weight": torch.randn(8)})
    model = hf.load(shutil.copytree(source, tmp_path / "gone"), "w8a8", device="cpu")
    shutil.rmtree(tmp_path / "gone")
    by_transformers = quantize_(transformers.AutoModelForCausalLM.from_pretrained(source), "w8a8")
    for each in (pickle.loads(pickle.dumps(model)), by_transformers):
        hf.save(each, tmp_path / "saved")
        hf.save(hf.load(tmp_path / "saved", device="cpu"), tmp_path / "again")
        assert f"{part}.fc" in assert_kept(source, tmp_path / "again")["ignore"]


@pytest.mark.parametrize("format", ["awq", "gptq-v2", "ct-int4", "ct-int8"])
def test_unused_layers_that_are_quantized_are_converted_too(tmp_path, format):
    packers.checkpoint(tmp_path, format)
    layer = "model.layers.0.mlp.down_proj"
    add_tensors(
        tmp_path, {key.replace(layer, "mtp.fc"): each for key, each in tensors_in(tmp_path).items() if layer in key}
    )
    hf.save(hf.load(tmp_path, device="cpu"), tmp_path / "saved")
    saved = tensors_in(tmp_path / "saved")
    converted = {key.replace("mtp.fc", layer): each for key, each in saved.items() if "mtp" in key}
    torch.testing.assert_close(converted, {key: each for key, each in saved.items() if layer in key}, rtol=0, atol=0)


def test_unused_k_and_v_projections_get_the_scheme_of_their_q_projection(tmp_path):
    types = ["sliding_attention", "full_attention"] * 2
    multimodal("gemma4", num_hidden_layers=4, num_kv_shared_layers=2, layer_types=types).save_pretrained(tmp_path)
    names = [f"model.language_model.layers.3.self_attn.{name}.weight" for name in ("k_proj", "v_proj")]
    add_tensors(tmp_path, {name: torch.randn(32, 64) for name in names})
    hf.save(hf.load(tmp_path, "w8a8", device="cpu"), tmp_path / "saved")
    assert all(tensors_in(tmp_path / "saved")[name].dtype == torch.int8 for name in names)
    assert weights(hf.load(tmp_path / "saved", device="cpu"))
