"""Our experts inside vLLM's own models, on CPU tensors, against transformers' block on the dequantized weights."""

import dataclasses
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from tiny_mixtures import with_weights_of
from vllm_checkpoints import FORMATS, NO_VLLM, OLD
from vllm_mixtures import float_mixture, write_mixture, write_saved_mixture

from infiniops import QuantizationConfig, hf, quantize_

pytest.importorskip("vllm", reason=NO_VLLM)

from vllm_on_cpu import loaded, on_two_ranks, reload

SERVED = ["awq", "gptq", "gptq-8", "ct-int4", "ct-int4-symmetric", "ct-w8a16", "ct-int8", "ct-fp8", "ct-fp8-block"]
SERVED += ["fp8-block", "fp8-tensor", "ct-mxfp4", "ct-nvfp4", "ct-nvfp4a16", "modelopt-nvfp4", "gpt-oss"]
ONE_OF_EACH = ["awq", "gptq", "ct-int4-symmetric", "fp8-block", "ct-nvfp4", "gpt-oss"]


def block_of(model):
    return model.model.layers[0].mlp


def experts_of(model):
    return block_of(model).experts.routed_experts


def is_ours(model):
    from infiniops.vllm.plugin import kernel_of

    return type(kernel_of(experts_of(model))).__name__ == "InfiniOpsMoEKernel"


def round_logits(dtype, router, inputs, outputs):
    """vLLM's router rounds its logits. Where they are large, that alone moves a token's result by over 1%."""
    logits, _, chosen = outputs
    return logits, logits.to(dtype).float().gather(1, chosen).softmax(1), chosen


def assert_right(model, floats, format):
    """Tokens with a near tie among the router's scores are left out. gpt-oss's are large enough to reach its limit."""
    assert is_ours(model)
    exact_block, dtype = block_of(floats).float(), experts_of(model).params_dtype
    router = getattr(exact_block, "router", None) or exact_block.gate
    x = (torch.randn(40, 256) * (12 if format == "gpt-oss" else 1)).to(dtype)
    scores = router(x.float())[0].sort(descending=True).values
    x = x[scores[:, 1] - scores[:, 2] > 0.05 * scores.std()]
    with router.register_forward_hook(partial(round_logits, dtype)) if format == "gpt-oss" else nullcontext():
        exact = exact_block(x.float()[None])
    exact = (exact[0] if isinstance(exact, tuple) else exact)[0]
    scheme = FORMATS[format][0] if format in FORMATS else format
    tolerance = {"w8a8": 0.03, "fp8": 0.07, "fp8_block": 0.07}.get(scheme, 0.01)  # These round their activations.
    for rows in (1, len(x)):
        batched = not type(block_of(model)).__module__.startswith("vllm.")  # vLLM 0.36 runs Qwen2-MoE in transformers.
        result = block_of(model)(x[None, :rows])[0] if batched else block_of(model)(x[:rows])
        assert result.dtype == dtype
        assert (result - exact[:rows]).norm() <= tolerance * exact[:rows].norm(), format


@pytest.mark.parametrize("format", SERVED)
def test_each_format_gives_the_exact_block_from_one_copy_of_its_weights(tmp_path, format):
    floats = write_mixture(tmp_path, format)
    with loaded(tmp_path) as (model, _):
        assert_right(model, floats, format)
    layer = experts_of(model)
    held = [each for owner in (layer, layer.quant_method) for each in vars(owner).values()]
    tensors = [each for each in (*layer.parameters(), *held) if isinstance(each, torch.Tensor)]
    resident = sum(storage.nbytes() for storage in {each.untyped_storage() for each in tensors})
    files = load_file(tmp_path / "model.safetensors")
    assert resident < 1.15 * sum(each.nbytes for name, each in files.items() if ".0.mlp.experts." in name)


@pytest.mark.parametrize("scheme", ["w4a16", "w8a16", "w8a8", "fp8", "fp8_block", "mxfp4", "nvfp4", "gpt-oss"])
def test_a_mixture_that_hf_save_writes_opens(tmp_path, scheme):
    saved = write_saved_mixture(tmp_path, scheme)
    floats = with_weights_of(float_mixture(saved.config.model_type), saved)
    block_of(floats).load_state_dict(block_of(saved).state_dict(), strict=False)
    if scheme == "gpt-oss":
        theirs, ours = block_of(floats).experts, block_of(saved).experts
        theirs.gate_up_proj_bias.copy_(torch.stack(ours.gate_up.bias.chunk(2, 1), 2).flatten(1))
        theirs.down_proj_bias.copy_(ours.down.bias)
    with loaded(tmp_path) as (model, _):
        assert_right(model, floats, scheme)


@pytest.mark.parametrize("dense", [{"mlp_only_layers": [0]}, {"decoder_sparse_step": 2}])
@pytest.mark.parametrize("settings", [{"overrides": {"experts": "w8a16"}}, {"ignore": ["lm_head", "layers.0.mlp"]}])
def test_a_saved_mixture_with_a_dense_layer_opens(tmp_path, monkeypatch, dense, settings):
    """vLLM's class learns too late that it fuses gate and up, and then remembers it for the rest of the process."""
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    monkeypatch.delitem(Qwen3MoeForCausalLM.packed_modules_mapping, "gate_up_proj", raising=False)
    saved = quantize_(float_mixture(num_hidden_layers=2, **dense).bfloat16(), QuantizationConfig("w4a16", **settings))
    hf.save(saved, tmp_path)
    x = torch.randn(7, saved.config.hidden_size).bfloat16()
    expected = saved.model.layers[0].mlp(x).float()
    with loaded(tmp_path, compilation_config={"custom_ops": ["none"]}) as (model, _):
        assert (model.model.layers[0].mlp(x) - expected).norm() < 0.02 * expected.norm()


def test_a_shared_expert_adds_to_the_routed_ones(tmp_path):
    floats = write_mixture(tmp_path, "ct-int4", "qwen2_moe")
    with loaded(tmp_path, compilation_config={"custom_ops": ["none"]}) as (model, _):
        assert_right(model, floats, "ct-int4")


def check_ranks(rank, folder):
    for by_expert in (False, True):
        for format in ONE_OF_EACH:
            floats = torch.load(folder / format / "floats.pt", weights_only=False)
            with loaded(folder / format, rank, tensor_parallel_size=2, enable_expert_parallel=by_expert) as (model, _):
                assert experts_of(model).use_ep == by_expert
                torch.manual_seed(0)
                assert_right(model, floats, format)


def test_two_ranks_split_the_experts_by_tensor_or_by_expert(tmp_path):
    for format in ONE_OF_EACH:
        torch.save(write_mixture(tmp_path / format, format), tmp_path / format / "floats.pt")
    on_two_ranks(check_ranks, tmp_path)


@pytest.mark.parametrize("mode", ["layerwise"] if OLD else ["layerwise", "direct"])
@pytest.mark.parametrize("format", ["awq", "ct-int4-symmetric", "fp8-block", "ct-nvfp4a16", "gpt-oss"])
def test_reloaded_experts_keep_the_addresses_that_cuda_graphs_hold(tmp_path, monkeypatch, format, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    write_mixture(tmp_path, format)
    with loaded(tmp_path) as (model, config):
        before = {name: each.data for name, each in experts_of(model).named_parameters()}
        for _ in range(2):
            floats = write_mixture(tmp_path / "next", format)
            for each in before.values():  # Sleep mode's level 2 discards the weights.
                each.zero_()
            reload(model, config, tmp_path / "next", mode == "direct")
            assert_right(model, floats, format)
            after = {name: each.data_ptr() for name, each in experts_of(model).named_parameters()}
            assert after == {name: each.data_ptr() for name, each in before.items()}


def test_the_warm_up_runs_the_router_and_the_experts_on_the_batches_that_vllm_does_not_capture(tmp_path):
    from infiniops.vllm.experts.hooks import use_our_router
    from infiniops.vllm.interfaces import FusedTopKRouter
    from infiniops.vllm.warm_up import warm_up

    floats = write_mixture(tmp_path, "gpt-oss")
    with loaded(tmp_path, max_num_batched_tokens=200, max_num_seqs=4) as (model, config):
        if not OLD:  # vLLM 0.36 has another router for a CPU.
            block_of(model).experts.router = FusedTopKRouter(top_k=2, global_num_experts=8)
            use_our_router(block_of(model).experts)
            assert_right(model, floats, "gpt-oss")
        config.model_config.enforce_eager, config.compilation_config.max_cudagraph_capture_size = False, 48
        with torch.profiler.profile(record_shapes=True) as profile:
            warm_up([experts_of(model)], config)
    for operator in ("infiniops::route", "infiniops::moe"):
        first_tensors = [next(filter(None, each.input_shapes)) for each in profile.events() if each.name == operator]
        assert [shape[0] for shape in first_tensors] == [64, 128, 256]


def test_the_compile_cache_key_tells_whether_the_experts_are_ours(tmp_path):
    """gpt-oss has no other quantized layer, and vLLM pads its activations only for its own kernels."""
    from vllm.envs import compile_factors

    write_mixture(tmp_path, "gpt-oss")
    before = compile_factors()
    with loaded(tmp_path) as (model, _):
        assert experts_of(model).hidden_size == 256
        assert compile_factors() != before


def test_experts_that_we_would_get_wrong_are_declined(tmp_path, monkeypatch):
    from infiniops.vllm.experts.kernel import InfiniOpsMoEKernel

    write_mixture(tmp_path, "fp8-block")
    with loaded(tmp_path) as (model, _):
        layer = experts_of(model)
        config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
        method = type(layer.quant_method).__bases__[1](layer.quant_config, layer)
        newer = dataclasses.make_dataclass("Config", [("rotated", bool, False)], bases=(type(config),))
        config.__class__, config.rotated = newer, False
        assert InfiniOpsMoEKernel.can_implement((layer, method)) == (True, None)
        for owner, name, value, reason in (
            (layer, "activation", type(layer.activation).GELU, "activation is gelu"),
            (layer, "activation", type(layer.activation).SWIGLUOAI, "activation is swigluoai"),
            (layer, "swiglu_limit", 10.0, "the limit 10.0"),
            (layer, "apply_router_weight_on_input", True, "multiply the experts' inputs"),
            (layer, "__class__", type("Custom", (type(layer),), {}), "are a Custom"),
            (layer.expert_map_manager, "_expert_map", torch.tensor([0, -1, 1, -1, 2, -1, 3, -1]), "not one run"),
            (config, "has_bias", True, "have biases"),
            (config, "is_lora_enabled", True, "LoRA"),
            (config, "moe_backend", "triton", "--moe-backend"),
            (config, "rotated", True, "the setting rotated"),
            (parallel, "enable_eplb", True, "EPLB"),
            (parallel, "dp_size", 2, "exchange tokens"),
            (method, "__class__", type("Custom", (type(method),), {}), "no format that we read"),
            (method, "weight_block_size" if OLD else "moe_block_shape", [64, 64], "not 128 x 128"),
            (method.quant_config, "activation_scheme", "static", "static activation scales"),
            (type(model), "__module__", "vllm.models.qwen", "read its experts' weights itself"),
        ):
            with monkeypatch.context() as patches:
                patches.setattr(owner, name, value)
                accepted, why = InfiniOpsMoEKernel.can_implement((layer, method))
            assert not accepted
            assert reason in why
