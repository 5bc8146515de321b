"""`hf.generate` on quantized mixtures of experts, compared with `model.generate` on the same layers."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
import transformers
from models.test_families import HYBRID, LATENT, tiny
from models.test_fused_pass import Kernels, attention_operators, prefilled
from support import DEFAULT_DISPATCH, on, relative_error, target
from tiny_mixtures import experts_of
from tiny_models import FUSED, OURS, PROMPTS, WITH_LOGITS, Scores, decoder_of, forcing, reference

from infiniops import QuantizationConfig, hf, moe, quantize_
from infiniops.models.registry import TOKEN_LOOP_TYPES
from infiniops.nn import Experts, join_projections_

W4 = QuantizationConfig("w4a16", 32)
EXPERTS_ALONE = QuantizationConfig("mxfp4", ignore=["lm_head", "self_attn"])
REFERENCE = on([target("reference", "cpu")])


def mixture(device, model_type, config=W4, dtype=None, **settings):
    """Each token takes 2 of 6 experts, unless the settings say otherwise."""
    key = {"mixtral": "num_local_experts", "gpt_oss": "num_local_experts", "qwen3_moe": "num_local_experts"}
    key |= dict.fromkeys(["deepseek_v3", "glm4_moe"], "n_routed_experts")
    model = tiny(device, model_type, **{key.get(model_type, "num_experts"): 6, "num_hidden_layers": 2} | settings)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.normal_(std=0.3)
    join_projections_(quantize_(model.to(dtype=dtype), config))
    return model


def logits_of(model, text, **settings):
    hf.generate(model, PROMPTS, 6, logits_processor=[scores := Scores(), forcing(text)], **settings)
    return torch.stack(scores)


def assert_has_its_own_logits(model, **settings):
    expected = reference(model, count=6, **WITH_LOGITS)
    error = relative_error(logits_of(model, expected.sequences, **settings), torch.stack(expected.logits))
    assert error < (0.03 if model.device.type == "cuda" else 1e-4)


@FUSED
@pytest.mark.parametrize(
    ("model_type", "config", "settings"),
    [
        ("mixtral", W4, {"sliding_window": 4}),
        ("qwen2_moe", W4, {"mlp_only_layers": [0]}),
        ("qwen2_moe", QuantizationConfig("w8a16"), {"norm_topk_prob": True}),
        ("qwen3_moe", QuantizationConfig("nvfp4"), {"decoder_sparse_step": 2}),
        ("qwen3_moe", W4, {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 4}),
        ("gpt_oss", EXPERTS_ALONE, {}),
    ],
    ids=lambda value: getattr(value, "scheme", value if isinstance(value, str) else ""),
)
def test_the_fused_pass_has_the_logits_of_transformers(device, model_type, config, settings):
    """On a GPU every token takes all the experts, so that rounding cannot change its choice."""
    on_gpu = {"num_experts_per_tok": 6, "dtype": torch.float16} if device == "cuda" else {}
    model = mixture(device, model_type, config, **settings, **on_gpu)
    assert_has_its_own_logits(model)
    assert decoder_of(model)._fused
    assert decoder_of(model).has_graph


@DEFAULT_DISPATCH
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "glm4_moe"])
def test_one_recorded_step_serves_any_routing(device, model_type):
    config, dtype = EXPERTS_ALONE if model_type == "gpt_oss" else W4, torch.bfloat16 if device == "cuda" else None
    model, text = mixture(device, model_type, config, dtype), torch.randint(1, 99, (2, 12))
    replayed, decoder = logits_of(model, text), decoder_of(model)
    assert decoder.has_graph
    decoder._step = decoder._sequences.decode
    with patch("infiniops.nn.experts.moe", wraps=moe) as watched:
        assert relative_error(replayed, logits_of(model, text)) < 1e-5
    assert len({str(call.args[3].tolist()) for call in watched.call_args_list}) > 4


@FUSED
@pytest.mark.parametrize(
    ("model_type", "config", "gemm"),
    [("qwen3_moe", W4, "linear_w4"), ("gpt_oss", EXPERTS_ALONE, "addmm")],
    ids=["w4", "fp4"],
)
def test_a_step_runs_six_or_seven_operators_for_each_sparse_layer(device, model_type, config, gemm):
    model = mixture(device, model_type, config, torch.bfloat16)
    with prefilled(model, PROMPTS[:1].repeat(2, 1)) as decoder, torch.inference_mode(), Kernels() as kernels:
        decoder._sequences.decode()
    layer = Counter(["add_rms_norm_linear", *attention_operators(device), gemm, "add_rms_norm", "linear_route", "moe"])
    embedding = "index" if device == "cuda" else "embedding"
    rest = ["add_", "index", embedding, "add_rms_norm", gemm, "max", "max", "gather", "add", "ne"]
    assert +kernels.counts == layer + layer + Counter(rest)


def with_another_router(block):
    block.gate = tiny("cpu", "mixtral", num_local_experts=6).model.layers[0].mlp.gate


def with_float_experts(block):
    block.experts = tiny("cpu", "qwen2_moe", num_experts=6).model.layers[0].mlp.experts


@REFERENCE
@pytest.mark.parametrize(
    ("change", "way"),
    [
        (lambda block: setattr(block.gate, "top_k", 3), "fused"),
        (lambda block: setattr(block.gate, "norm_topk_prob", True), "fused"),
        (lambda block: setattr(block.experts, "gating", "gelu_tanh"), "fused"),
        (lambda block: setattr(block.shared_expert, "act_fn", torch.nn.GELU()), "own pass"),
        (with_another_router, "own pass"),
        (with_float_experts, "own pass"),
        (lambda block: block.gate.register_forward_hook(lambda _, x, out: (out[0], -out[1], out[2])), "a forward hook"),
    ],
)
def test_a_block_that_changes_between_calls_is_followed(device, which_loop, change, way):
    model = mixture(device, "qwen2_moe", num_hidden_layers=1)
    hf.generate(model, PROMPTS, 2)
    change(model.model.layers[0].mlp)
    assert_has_its_own_logits(model)
    if way == "a forward hook":
        assert way in which_loop()
    else:
        assert OURS in which_loop()
        assert bool(decoder_of(model)._fused) == (way == "fused")


@pytest.mark.integration
@REFERENCE
def test_router_jitter_and_a_window_that_only_the_mask_applies_are_not_fused(device, which_loop):
    model = mixture(device, "mixtral", router_jitter_noise=0.5).train()
    assert not torch.equal(*(logits_of(model, torch.ones(2, 12, dtype=torch.long)) for _ in range(2)))
    assert_has_its_own_logits(mixture(device, "qwen2_moe", use_sliding_window=True, sliding_window=4))
    assert "only the mask applies" in which_loop()


@on([target("reference", "cpu"), target(None, "cpu")])
def test_asking_for_the_router_logits_changes_no_token(device, which_loop):
    model = mixture(device, "qwen3_moe")
    expected = reference(model, PROMPTS[:1], 4)
    model.config.output_router_logits = True
    assert torch.equal(hf.generate(model, PROMPTS[:1], 4), expected)
    assert OURS in which_loop()
    assert torch.equal(hf.generate(model, PROMPTS[:1], 4, output_router_logits=False), expected)
    assert "the argument output_router_logits" in which_loop()


@on([target(None, "cpu")])
@pytest.mark.parametrize(
    ("model_type", "settings", "loop"),
    [
        ("glm4_moe", {"n_group": 3, "topk_group": 2}, OURS),
        ("olmoe", {}, OURS),
        ("deepseek_v3", LATENT | {"first_k_dense_replace": 1}, OURS),
        ("qwen3_5_moe_text", HYBRID | {"num_hidden_layers": 4}, "architecture"),
    ],
    ids=["glm", "olmoe", "deepseek", "qwen3.5"],
)
def test_other_families_run_our_experts_under_their_own_pass(device, which_loop, model_type, settings, loop):
    model = mixture(device, model_type, **settings)
    assert {type(each) for each in experts_of(model)} == {Experts}
    assert_has_its_own_logits(model)
    assert loop in which_loop()


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:.*stay in floating point")
def test_every_registered_mixture_keeps_its_logits_once_quantized(which_loop):
    known = sorted(TOKEN_LOOP_TYPES & {*transformers.CONFIG_MAPPING.keys()})
    mixtures = [name for name in known if any("expert" in key for key in vars(transformers.AutoConfig.for_model(name)))]
    assert len(mixtures) > 15
    for model_type in mixtures:
        assert_has_its_own_logits(quantize_(tiny("cpu", model_type), W4))
        assert OURS in which_loop(), model_type
