"""`hf.save` writes compressed-tensors checkpoints that both `hf.load` and `transformers` read."""

import json
import shutil
from unittest.mock import Mock

import pytest
import torch
import transformers
from packers import FORMATS, IDS, checkpoint, float_model, nvfp4, packed, write
from round_trips import assert_round_trip, contents, source, weights
from safetensors.torch import load_file
from support import DEFAULT_DISPATCH, relative_error
from typer.testing import CliRunner

from infiniops import QuantizationConfig, W4Weight, hf, quantize_
from infiniops.cli import app
from infiniops.formats.eight_bit import Int8Weight
from infiniops.formats.schemes import FORMATS as WEIGHT_FORMATS
from infiniops.nn import LinearW4

CONFIGS = {scheme: QuantizationConfig(scheme) for scheme in ("w8a8", "fp8", "fp8_block", "w4a16", "w4a8")} | {
    "symmetric": QuantizationConfig(group_size=32, symmetric=True),
    "rows": QuantizationConfig(group_size=-1),
    "head": QuantizationConfig("w8a8", ignore=()),
    "mixed": QuantizationConfig(kv_cache="int8", ignore=["lm_head", "o_proj"], overrides={"down_proj": "fp8"}),
}
UNPORTABLE = {"gptq-act-order": "act-order", "ct-int4-act-order": "act-order", "gptq-8-act-order": "act-order"}


def assert_transformers_opens(model, folder, error):
    pytest.importorskip("compressed_tensors")
    # compressed-tensors decompresses FP4 to bfloat16, whatever the model's dtype.
    dtype = torch.bfloat16 if QuantizationConfig.load(folder).scheme.endswith("fp4") else "auto"
    opened, report = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        assert relative_error(opened(IDS).logits, model(IDS).logits) < error
    for name, weight in weights(model).items():  # The first forward pass decompresses them.
        assert torch.equal(opened.get_submodule(name).weight.float(), weight)


@DEFAULT_DISPATCH
@pytest.mark.parametrize("name", CONFIGS)
def test_a_round_trip_changes_nothing(tmp_path, device, name):
    model = hf.load(source(tmp_path), CONFIGS[name], device=device)
    hf.generate(model, IDS, 2)  # Generating joins the projections' weights in memory.
    loaded = assert_round_trip(model, tmp_path / "saved")
    assert loaded.infiniops_kv_cache == CONFIGS[name].kv_cache
    assert QuantizationConfig.load(tmp_path / "saved") == CONFIGS[name]
    assert [each.shape for each in loaded.state_dict().values()] == [each.shape for each in model.state_dict().values()]
    assert ("lm_head.weight" in load_file(tmp_path / "saved/model.safetensors")) == (name == "head")


@pytest.mark.parametrize(
    "config", [QuantizationConfig("w8a8", ignore=("lm_head", "down_proj")), QuantizationConfig(symmetric=True)]
)
def test_a_saved_model_takes_the_config_that_made_it(tmp_path, config):
    hf.save(hf.load(source(tmp_path), config, device="cpu"), tmp_path / "saved")
    hf.save(hf.load(tmp_path / "saved", config, device="cpu"), tmp_path / "again")
    assert QuantizationConfig.load(tmp_path / "again") == config
    keys = json.loads((tmp_path / "saved/config.json").read_text())
    del keys["quantization_config"]["infiniops_config"]
    (tmp_path / "saved/config.json").write_text(json.dumps(keys))
    assert weights(hf.load(tmp_path / "saved", config, device="cpu"))


@pytest.mark.parametrize(("stored", "saved"), [(torch.bfloat16, "bfloat16"), (torch.float32, "float32")], ids=str)
def test_fp4_is_saved_for_bfloat16_if_that_changes_no_value(tmp_path, stored, saved):
    """A CPU loads a model in float32, in which `transformers` cannot run FP4."""
    float_model(intermediate_size=256).to(stored).save_pretrained(tmp_path / "source")
    assert_round_trip(hf.load(tmp_path / "source", "nvfp4", device="cpu"), tmp_path / "saved")
    assert json.loads((tmp_path / "saved/config.json").read_text())["dtype"] == saved


def test_a_model_changed_after_quantizing_is_described_by_its_layers(tmp_path):
    model = quantize_(float_model(intermediate_size=256), "w4a16")
    model.model.layers[0].mlp.down_proj = LinearW4(256, 128, bias=False, group_size=32)
    assert_round_trip(model, tmp_path)
    config = QuantizationConfig.load(tmp_path)
    assert (config.group_size, config.for_layer("model.layers.0.mlp.down_proj").group_size) == (128, 32)


@pytest.mark.parametrize("name", CONFIGS)
def test_transformers_opens_each_scheme(tmp_path, name):
    """`transformers` rounds activations differently, so only weight-only schemes give the same logits."""
    model = hf.load(source(tmp_path), CONFIGS[name], device="cpu")
    hf.save(model, tmp_path / "saved")
    assert_transformers_opens(model, tmp_path / "saved", 1e-5 if name in ("w4a16", "symmetric", "rows") else 0.06)


@pytest.mark.parametrize("scheme", ["w8a16", "fp8a16", "mxfp4", "nvfp4"])
def test_a_weight_only_scheme_is_written_portably(tmp_path, scheme):
    model = float_model()
    attention = model.model.layers[0].self_attn
    attention.k_proj.weight.mul_(5)
    attention.v_proj.weight.zero_()
    assert_round_trip(quantize_(model, scheme), tmp_path)
    assert QuantizationConfig.load(tmp_path) == QuantizationConfig.load(scheme)
    assert_transformers_opens(model, tmp_path, 0.02 if "fp4" in scheme else 1e-5)
    if scheme == "nvfp4":  # vLLM keeps one global scale for these.
        tensors = load_file(tmp_path / "model.safetensors")
        assert len({float(tensors[f"model.layers.0.self_attn.{each}_proj.weight_global_scale"]) for each in "qkv"}) == 1


def test_global_scales_that_cannot_be_shared_are_kept_with_a_warning(tmp_path):
    floats, tensors = packed(lambda n, k: nvfp4(n, k, global_scale=1 / torch.randint(9000, 16000, ())))
    model = hf.load(write(tmp_path / "source", floats, tensors, FORMATS["ct-nvfp4"][2]), device="cpu")
    with pytest.warns(UserWarning, match="gate_proj and .*up_proj keep the different global scales"):
        assert_round_trip(model, tmp_path / "saved")


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_a_short_last_fp4_block_is_written_only_on_request(tmp_path, scheme):
    model = quantize_(float_model(intermediate_size=75), scheme)
    with pytest.raises(NotImplementedError, match=r"down_proj has 75 inputs.*portable=False"):
        hf.save(model, tmp_path)
    assert_round_trip(model, tmp_path, portable=False)


@pytest.mark.parametrize("format", [format for format in FORMATS if format not in (*UNPORTABLE, "fbgemm")])
def test_other_formats_are_converted(tmp_path, format):
    checkpoint(tmp_path, format)
    model = hf.load(tmp_path, device="cpu")
    assert_round_trip(model, tmp_path / "saved")
    assert_transformers_opens(model, tmp_path / "saved", 0.06)


@pytest.mark.parametrize(("name", "says"), [*UNPORTABLE.items(), ("gpt2", "Conv1D"), ("hrm_text", "joined or split")])
def test_an_unportable_checkpoint_is_written_only_on_request(tmp_path, name, says):
    if name in FORMATS:
        checkpoint(tmp_path / "source", name)
    folder, config = (tmp_path / "source", None) if name in FORMATS else (source(tmp_path, name), "w4a16")
    model = hf.load(folder, config, device="cpu")
    with pytest.raises(NotImplementedError, match=f"{says}.*portable=False"):
        hf.save(model, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    assert_round_trip(model, tmp_path / "saved", portable=False)


def test_the_command_line_writes_an_unportable_checkpoint_on_request(tmp_path):
    checkpoint(tmp_path, "gptq-act-order")
    command = ["quantize", str(tmp_path), "--output", str(tmp_path / "saved"), "--device", "cpu"]
    assert CliRunner().invoke(app, command).exit_code
    assert not CliRunner().invoke(app, [*command, "--no-portable"]).exit_code
    assert weights(hf.load(tmp_path / "saved", device="cpu"))


def test_what_the_format_cannot_hold_is_named(tmp_path):
    checkpoint(tmp_path, "fbgemm")
    model = hf.load(tmp_path, device="cpu")
    with pytest.raises(NotImplementedError, match=r"q_proj's activations \(activation_scale_ub\)"):
        hf.save(model, tmp_path / "saved")
    model, codes, g_idx = float_model(), torch.ones(128, 320).int(), (torch.arange(320) >= 5).int()
    uneven = W4Weight.from_codes(codes, torch.ones(128, 2), group_size=16, g_idx=g_idx)
    model.model.layers[0].mlp.down_proj = LinearW4.from_weight(uneven)
    with pytest.raises(NotImplementedError, match="down_proj's act-order groups of uneven sizes"):
        hf.save(model, tmp_path / "saved", portable=False)
    model.model.layers[0].mlp.down_proj = LinearW4(320, 128)
    with pytest.raises(ValueError, match=r"down_proj.bias is \[128\], but by the model's config is absent"):
        hf.save(model, tmp_path / "saved")


def test_a_scheme_with_no_writer_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setitem(WEIGHT_FORMATS, "new", type("NewWeight", (Int8Weight,), {"scheme": "new"}))
    QuantizationConfig("w8a8", overrides={"down_proj": {"scheme": "new"}}).save(config := tmp_path / "new.yaml")
    model, before = hf.load(source(tmp_path), config, device="cpu"), contents(tmp_path)
    says = "down_proj has the scheme new, which cannot be written"
    for portable in (True, False):
        with pytest.raises(NotImplementedError, match=says):
            hf.save(model, tmp_path / "saved", portable=portable)
    monkeypatch.setattr(hf, "load", Mock(side_effect=AssertionError("the weights were loaded")))
    command = ["quantize", str(tmp_path / "source"), "--config", str(config), "--output", str(tmp_path / "saved")]
    assert says in str(CliRunner().invoke(app, command).exception)
    assert contents(tmp_path) == before


def test_a_model_that_hf_load_did_not_load_round_trips(tmp_path):
    model = float_model(tie_word_embeddings=True)
    assert_round_trip(model, tmp_path / "float")
    quantize_(model, QuantizationConfig(ignore=())).save_pretrained(tmp_path / "saved")
    assert_round_trip(model, tmp_path / "saved")


def test_additional_chat_templates_are_saved_and_removed_with_their_tokenizer(tmp_path):
    folder, template = source(tmp_path), "additional_chat_templates/tool_use.jinja"
    (folder / "tokenizer.json").write_text("a tokenizer")
    (folder / template).parent.mkdir()
    model = hf.load(folder, "w8a8", device="cpu")
    for text in ("first", "second"):
        (folder / template).write_text(text)
        hf.save(model, tmp_path / "saved")
        assert (tmp_path / "saved" / template).read_text() == text
    shutil.rmtree((folder / template).parent)
    hf.save(model, tmp_path / "saved")
    assert not (tmp_path / "saved" / template).exists()


def test_the_tokenizer_and_generation_config_are_saved(tmp_path):
    folder = source(tmp_path)
    (folder / "tokenizer.json").write_text("a tokenizer")
    (folder / "generation_config.json").write_text('{"eos_token_id": [3, 4], "temperature": 0.6}')
    model = hf.load(folder, "w8a8", device="cpu")
    assert assert_round_trip(model, tmp_path / "saved").generation_config.eos_token_id == [3, 4]
    assert (tmp_path / "saved/tokenizer.json").read_text() == "a tokenizer"
    shutil.rmtree(folder)
    hf.save(model, tmp_path / "other")
    assert contents(tmp_path / "other") == contents(tmp_path / "saved")


def test_a_tokenizer_that_is_given_leaves_the_processors_files(tmp_path):
    folder = source(tmp_path)
    for name in ("tokenizer.model", "chat_template.json", "preprocessor_config.json", "token.txt"):
        (folder / name).write_text(name)
    tokenizer = Mock(save_pretrained=lambda new: (new / "chat_template.jinja").write_text("mine"))
    hf.save(hf.load(folder, "w8a8", device="cpu"), tmp_path / "saved", tokenizer=tokenizer)
    checkpoint_files = {"config.json", "generation_config.json", "model.safetensors"}
    assert contents(tmp_path / "saved").keys() - checkpoint_files == {"chat_template.jinja", "preprocessor_config.json"}


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"ignore": ["lm_head", "v_proj"]}, "q_proj with .*v_proj, but the first is w4a16 and the second in floating"),
        ({"overrides": {"v_proj": "fp8"}}, "q_proj with .*v_proj, but the first is w4a16 and the second fp8"),
        ({"overrides": {"up_proj": {"group_size": 32}}}, "gate_proj with .*up_proj, .*group_size 64 and the second 32"),
        ({"overrides": {"k_proj": {"symmetric": True}}}, "k_proj, but the first has symmetric False"),
    ],
)
def test_layers_that_vllm_fuses_must_have_the_same_scheme(tmp_path, settings, says):
    model = hf.load(source(tmp_path), QuantizationConfig(**settings), device="cpu")
    with pytest.raises(NotImplementedError, match=f"vLLM joins .*{says}.*portable=False"):
        hf.save(model, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    assert_round_trip(model, tmp_path / "saved", portable=False)
