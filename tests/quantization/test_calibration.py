"""Calibration through `quantize_` and `hf.load`."""

import re
import weakref
from copy import deepcopy

import peft
import pytest
import torch
import transformers
from round_trips import weights
from safetensors import safe_open
from tiny_mixtures import experts_of, mixture
from tiny_models import build, save
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn

from infiniops import QuantizationConfig, hf, quantize_
from infiniops.nn import QuantizedLinear
from infiniops.nn.join import find_joined
from infiniops.quantization.calibration.blocks import find_blocks, recording
from infiniops.quantization.calibration.originals import FloatLinear
from infiniops.quantization.calibration.sampling import _draw, sample_rows
from infiniops.quantization.calibration.tokens import check_calibration, run_model

SCHEMES = ["w4a16", "w4a8", "mxfp4", "nvfp4"]
IDS, HELD_OUT = torch.randint(1, 25, (2, 16, 32), generator=torch.Generator().manual_seed(0))
"""They use few of the tokens, so that the inputs are correlated as a trained model's are."""


def divergence(model, original):
    got, exact = (each(HELD_OUT.to(each.device)).logits.float().log_softmax(-1).cpu() for each in (model, original))
    return float((exact.exp() * (exact - got)).sum(-1).mean())


def gain(model, config, calibration=IDS, **options):
    """The divergence with calibration, as a share of that with rounding."""
    calibrated = quantize_(deepcopy(model), config, calibration=calibration, **options)
    return divergence(calibrated, model) / divergence(quantize_(deepcopy(model), config), model)


def same(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def tokenizer(**options):
    words = Tokenizer(models.WordLevel({f"t{each}": each for each in range(99)}, unk_token="t1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    if options.get("bos_token"):
        words.post_processor = processors.TemplateProcessing("t98 $A", special_tokens=[("t98", 98)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options)


def rows_of(calibration, tokens=None, seed=0, words=None, **settings):
    model, config = build("cpu", **settings), QuantizationConfig("w4a16")
    return [row.tolist() for row in check_calibration("", calibration, tokens, seed, config, model, lambda: words).rows]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_beats_rounding_on_other_text(scheme):
    assert gain(build("cpu"), scheme) < 0.7


@pytest.mark.parametrize(("model_type", "scheme"), [*(("qwen3_moe", each) for each in SCHEMES), ("gpt_oss", "w4a16")])
def test_experts_beat_rounding(model_type, scheme):
    groups = {"group_size": 32} if scheme.startswith("w4") else {}
    config = QuantizationConfig(scheme, ignore=["lm_head", "self_attn"], **groups)
    assert gain(mixture(model_type), config) < 0.8


def test_an_expert_with_no_tokens_is_rounded_to_nearest():
    model = mixture(num_hidden_layers=1)
    calibrated, rounded = (quantize_(deepcopy(model), "w4a16", calibration=each) for each in (IDS[:1, :1], None))
    for got, plain in zip(*(experts_of(each)[0].dequantize() for each in (calibrated, rounded)), strict=True):
        assert got.isfinite().all()
        assert sum(map(torch.equal, got, plain)) == 2  # The one token chose the other two.


def test_a_mixed_config_calibrates_its_4_bit_layers_and_the_head():
    model, config = (
        build("cpu"),
        QuantizationConfig("w4a16", ignore=[], overrides={"k_proj": "nvfp4", "up_proj": "w8a16"}),
    )
    calibrated, rounded = (weights(quantize_(deepcopy(model), config, calibration=each)) for each in (IDS, None))
    changed = {name for name in rounded if not torch.equal(rounded[name], calibrated[name])}
    assert {name.removesuffix(".weight").rpartition(".")[2] for name in changed} == {
        *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "down_proj", "lm_head")
    }


@pytest.mark.parametrize("scheme", ["w4a16", "nvfp4"])
def test_load_gives_what_quantize_gives_and_saves_portably(tmp_path, scheme):
    (model := mixture(bos_token_id=1)).save_pretrained(tmp_path / "float")
    options = {"calibration": "self", "calibration_tokens": 32}
    loaded = hf.load(tmp_path / "float", scheme, device="cpu", **options)
    assert same(loaded, quantize_(deepcopy(model), scheme, **options))
    assert not same(loaded, quantize_(deepcopy(model), scheme, seed=1, **options))
    attention = loaded.model.layers[0].self_attn
    assert find_joined([attention.q_proj, attention.k_proj, attention.v_proj]) is not None
    dense = hf.load(save(tmp_path / "dense"), scheme, device="cpu", **options)
    hf.save(dense, tmp_path / "saved")
    with safe_open(tmp_path / "saved/model.safetensors", "pt") as file:
        assert not any("g_idx" in key for key in file.keys())  # noqa: SIM118
    reloaded = weights(hf.load(tmp_path / "saved", device="cpu"))
    assert all(torch.equal(each, reloaded[name]) for name, each in weights(dense).items())


def test_texts_use_the_models_tokenizer(tmp_path):
    tokenizer().save_pretrained(save(tmp_path))
    texts = [" ".join(f"t{each}" for each in row) for row in IDS.tolist()]
    expected = hf.load(tmp_path, "w4a16", device="cpu", calibration=IDS)
    assert same(expected, hf.load(tmp_path, "w4a16", device="cpu", calibration=texts))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert same(expected, quantize_(model, "w4a16", calibration=texts))


def test_a_long_text_is_cut_into_rows_that_each_open_as_it_does():
    text, short = "t2 t3 t4 t5 t6", {"max_position_embeddings": 4}
    assert rows_of([text, ""], words=tokenizer(), **short) == [[2, 3, 4, 5], [6]]
    assert rows_of([text], words=tokenizer(bos_token="t98"), **short) == [[98, 2, 3, 4], [98, 5, 6]]
    assert rows_of(torch.arange(6), **short) == [[0, 1, 2, 3], [4, 5]]


def test_a_conversation_goes_through_the_chat_template():
    chat = [{"role": "user", "content": "t2"}, {"role": "assistant", "content": "t3"}]
    template = "{{ bos_token }}{% for each in messages %} t7 {{ each.content }}{% endfor %}"
    assert rows_of([chat], words=tokenizer(bos_token="t98", chat_template=template)) == [[98, 7, 2, 7, 3]]
    assert rows_of([chat], words=tokenizer()) == [[2, 3]]


def test_the_seed_chooses_among_too_many_tokens():
    first, again, other = (rows_of(IDS, 70, seed) for seed in (0, 0, 1))
    assert first == again != other
    assert list(map(len, first)) == [32, 32, 6]


def test_sampling_ignores_the_models_settings_and_the_global_generator():
    model = build("cpu", bos_token_id=1)
    expected = sample_rows(model, 16, 0, lambda *_: None)
    model.generation_config.update(eos_token_id=int(expected[0][2]), repetition_penalty=9.0, num_beams=2)
    state = torch.get_rng_state()
    assert torch.equal(sample_rows(model, 16, 0, lambda *_: None)[0], expected[0])
    assert torch.equal(torch.get_rng_state(), state)


def test_a_quarter_of_the_sampled_rows_start_a_document():
    rows = sample_rows(build("cpu", bos_token_id=1, max_position_embeddings=4), 64, 0, lambda *_: None)
    starts = torch.stack(rows)[:, 0].view(4, 4)
    assert starts[:, 0].tolist() == [1] * 4
    assert len(starts[:, 1:].unique()) > 8


def test_the_device_holds_the_float_weights_of_one_block_at_a_time(monkeypatch):
    move, moved, counts = FloatLinear.to, [], []

    def counted(original, device):
        moved.append(weakref.ref(result := move(original, device)))
        counts.append(sum(each() is not None for each in moved))
        return result

    monkeypatch.setattr(FloatLinear, "to", counted)
    quantize_(build("cpu", num_hidden_layers=3), "w4a16", calibration=IDS[:1])
    assert counts == [*range(1, 8)] * 3


def test_a_terminal_gets_a_progress_bar_with_the_time_left(monkeypatch, capsys):
    quantize_(build("cpu"), "w4a16", calibration=IDS[:1])
    assert "Calibrating" not in capsys.readouterr().err
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    quantize_(build("cpu", num_hidden_layers=3), "w4a16", calibration=IDS[:1])
    assert re.search(r"Calibrating.*67%.*\d:\d\d:\d\d", capsys.readouterr().err)


def test_tokens_are_drawn_by_their_probabilities():
    probabilities = torch.tensor([0.0, 0.7, 0.0, 0.2, 0.1, 0.0])
    drawn = _draw(probabilities.log().repeat(20000, 1), torch.Generator().manual_seed(0))
    torch.testing.assert_close(drawn.flatten().bincount(minlength=6) / 20000, probabilities, rtol=0.05, atol=0)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {"sliding_window": 4}),
        ("gemma4_text", {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "vocab_size_per_layer_input": 99}),
        ("falcon_h1", {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}),
        ("opt", {"ffn_dim": 96, "word_embed_proj_dim": 32}),
    ],
)
def test_replayed_blocks_get_the_inputs_of_the_model_as_it_then_is(model_type, settings):
    if "gemma4" in model_type:
        settings = settings | {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 16}
    model, seen = build("cpu", model_type, **settings), []
    layers = [each for each in model.base_model.modules() if isinstance(each, nn.Linear)]
    blocks = set(find_blocks(model, layers))
    with recording(blocks) as calls:
        run_model(model, IDS[:2])
    inner = [block for block in calls if not isinstance(block, nn.Linear)]
    for parameter in inner[0].parameters():
        parameter.mul_(1.5)
    inner[-1].register_forward_hook(lambda module, args, output: seen.append(output))
    for block_calls in calls.values():
        block_calls[0].replay()
    run_model(model, IDS[:2])
    torch.testing.assert_close(*seen)


def test_a_family_that_always_makes_a_cache_is_calibrated():
    config = transformers.XLMConfig(vocab_size=99, emb_dim=64, n_layers=2, n_heads=4, causal=True, init_std=0.2)
    assert gain(transformers.XLMWithLMHeadModel(config).eval().requires_grad_(False), "w4a16") < 0.8


def test_a_plain_module_is_calibrated_and_keeps_its_mode_and_dtype():
    model = nn.Sequential(nn.Embedding(25, 64), nn.Dropout(), nn.Linear(64, 48), nn.ReLU(True), nn.Linear(48, 9))
    with torch.inference_mode():
        calibrated, rounded = (quantize_(deepcopy(model).bfloat16(), "w4a16", calibration=each) for each in (IDS, None))
        assert all(each.training for each in calibrated.modules())
        assert {each.dtype for each in calibrated.parameters()} == {torch.bfloat16}
        errors = [(each.eval()(HELD_OUT) - model.eval()(HELD_OUT)).norm() for each in (calibrated, rounded)]
    assert errors[0] < 0.8 * errors[1]


def test_layers_under_an_adapter_are_calibrated():
    adapter = peft.LoraConfig(target_modules=["q_proj", "down_proj"], use_dora=True)
    assert gain(peft.get_peft_model(build("cpu"), adapter).requires_grad_(False), "w4a16") < 0.7


def test_a_layer_that_the_text_does_not_reach_gets_a_warning():
    (model := build("cpu")).unused = nn.Linear(32, 32)
    with pytest.warns(UserWarning, match="did not reach 1 layers, such as unused"):
        quantize_(model, "w4a16", calibration=IDS[:1])
    assert isinstance(model.unused, QuantizedLinear)


@pytest.mark.parametrize(
    ("config", "options", "error", "says"),
    [
        ("w8a8", {"calibration": "self"}, ValueError, "4-bit schemes .* the config has w8a8"),
        ("w4a16", {"calibration": "Some text."}, ValueError, "a list of texts"),
        ("w4a16", {"calibration": [[1, 2]]}, TypeError, r"calibration\[0\] must be a string"),
        ("w4a16", {"calibration": 5}, TypeError, "a list of texts"),
        ("w4a16", {"calibration": ["t1"]}, ValueError, "give tokenizer="),
        ("w4a16", {"calibration": [""], "tokenizer": tokenizer()}, ValueError, "holds no tokens"),
        ("w4a16", {"calibration": IDS[:0]}, ValueError, "holds no tokens"),
        ("w4a16", {"calibration": IDS.float()}, TypeError, "calibration must be"),
        ("w4a16", {"calibration": IDS + 90}, ValueError, "from 0 to 98"),
        ("w4a16", {"calibration": "self", "calibration_tokens": 0}, ValueError, "1 or more"),
        ("w4a16", {"calibration_tokens": 9}, ValueError, "but no calibration"),
        ("w4a16", {"calibration": "self", "seed": 0.5}, TypeError, "seed must be"),
        (QuantizationConfig("w4a16", overrides={"layers": "fp8"}), {"calibration": IDS}, ValueError, "this model none"),
    ],
)
def test_a_mistake_changes_nothing(config, options, error, says):
    before = deepcopy(model := build("cpu"))
    with pytest.raises(error, match=says):
        quantize_(model, config, **options)
    assert same(model, before)


@pytest.mark.parametrize("calibration", ["self", IDS])
def test_overflowing_activations_bring_the_float_layers_back(calibration):
    model = build("cpu")
    model.model.layers[1].input_layernorm.weight.fill_(torch.inf)
    before = deepcopy(model)
    with pytest.raises(ValueError, match="try bfloat16"):
        quantize_(model, "w4a16", calibration=calibration)
    assert same(model, before)


def test_a_quantized_checkpoint_is_refused(tmp_path):
    hf.save(build("cpu", config="w4a16"), tmp_path)
    with pytest.raises(ValueError, match="needs the float model"):
        hf.load(tmp_path, "w4a16", calibration="self")


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_mixture_is_calibrated_on_the_gpu(tmp_path, scheme):
    (model := mixture(bos_token_id=1)).save_pretrained(tmp_path)
    rounded, calibrated = (hf.load(tmp_path, scheme, device="cuda", calibration=each) for each in (None, IDS))
    assert divergence(calibrated, model) < 0.9 * divergence(rounded, model)
    options = {"device": "cuda", "dtype": torch.bfloat16, "calibration": "self", "calibration_tokens": 512}
    assert same(*(hf.load(tmp_path, scheme, **options) for _ in range(2)))


@pytest.mark.gpu
def test_a_model_on_the_host_is_calibrated_into_the_gpu():
    calibrated = quantize_(deepcopy(model := build("cpu")), "w4a16", device="cuda", calibration=IDS).cuda()
    assert divergence(calibrated, model) < 0.7 * divergence(quantize_(deepcopy(model), "w4a16"), model)
