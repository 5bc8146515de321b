"""The plug-in's kernel classes inside vLLM's layers, on CPU tensors, against float64 on the dequantized weights."""

import dataclasses
import os
import runpy
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import assert_rows_close
from vllm_checkpoints import FORMATS, NO_VLLM, OLD, SAVED, write_saved

import infiniops
from infiniops.backend import Layout

pytest.importorskip("vllm", reason=NO_VLLM)

from vllm_on_cpu import LAYERS, Projections, checkpoint, exact, loaded, on_two_ranks, reload, tokens

KERNELS = {"w4a16": "W4", "w8a8": "Int8", "fp8": "FP8", "fp8_block": "FP8Block"}
KERNELS |= {"w8a16": "W8", "fp8a16": "FP8A16", "mxfp4": "MXFP4", "nvfp4": "NVFP4"}
# vLLM brings joined per-tensor fp8 scales to one with a CUDA kernel, so the GPU tests have those formats.
ON_CPU = [name for name in FORMATS if name not in ("ct-fp8-static", "fp8-tensor")]
ONE_OF_EACH = ["awq", "gptq", "ct-int4-symmetric", "ct-int8-static-asymmetric", "ct-fp8", "fp8-block"]
ONE_OF_EACH += ["ct-nvfp4a16"] + ["gptq-act-order"] * OLD


def kernels(model):
    from infiniops.vllm.plugin import kernel_of

    return {type(kernel_of(layer)).__name__ for layer in model.children()}


def assert_right(model, floats, format, batches=(1, 19)):
    assert kernels(model) == {f"InfiniOps{KERNELS[FORMATS[format][0]]}LinearKernel"}
    for rows in batches:
        x, kept = tokens(format, rows)
        for name, result in zip(LAYERS, model(x), strict=True):
            assert result.dtype == x.dtype
            assert_rows_close(result.double(), exact(floats, name, kept))


@pytest.mark.parametrize("format", ON_CPU)
def test_each_format_gives_the_exact_result_from_one_copy_of_its_weights(tmp_path, format):
    floats = checkpoint(tmp_path, format)
    with loaded(tmp_path) as (model, _):
        assert_right(model, floats, format)
        x = tokens(format, 6, 256)[0]
        assert torch.equal(model.qkv_proj(x.view(2, 3, 256)), model.qkv_proj(x).view(2, 3, -1))
    from infiniops.vllm.plugin import kernel_of

    held = [each for layer in model.children() for owner in (layer, kernel_of(layer)) for each in vars(owner).values()]
    tensors = [each for each in (*model.parameters(), *model.buffers(), *held) if isinstance(each, torch.Tensor)]
    resident = sum(storage.nbytes() for storage in {each.untyped_storage() for each in tensors})
    stored = sum(each.nbytes for name, each in load_file(tmp_path / "model.safetensors").items() if "_proj" in name)
    assert resident < 1.15 * stored


def test_a_bound_on_the_activation_scales_applies(tmp_path):
    """FBGEMM's checkpoints have one, but vLLM loads them only on a GPU."""
    floats, x = checkpoint(tmp_path, "ct-fp8"), tokens("ct-fp8", 5)[0]
    with loaded(tmp_path, compilation_config={"custom_ops": ["none"]}) as (model, _):
        model.down_proj.input_scale_ub = torch.tensor(1.75)
        assert_rows_close(model.down_proj(x).double(), exact(floats, "down_proj", x.clamp(-1.75, 1.75)))


def check_slices(rank, folder, formats):
    for format in formats:
        floats = torch.load(folder / format / "floats.pt", weights_only=False)
        with loaded(folder / format, rank, tensor_parallel_size=2) as (model, _):
            assert all(name.startswith("InfiniOps") for name in kernels(model)), format
            x, kept = tokens(format, 5)
            for name, layer in model.named_children():
                inputs = x[:, : layer.input_size]
                if hasattr(layer, "reduce_results"):
                    layer.reduce_results, inputs = False, inputs.chunk(2, 1)[rank]
                assert_rows_close(layer(inputs.contiguous()).double(), exact(floats, name, kept, rank, 2))


def test_each_rank_of_two_computes_its_tensor_parallel_slice(tmp_path):
    for format in ON_CPU:
        torch.save(checkpoint(tmp_path / format, format), tmp_path / format / "floats.pt")
    on_two_ranks(check_slices, tmp_path, ON_CPU)


# vLLM's own passes over Inductor's graph name its CUDA operators, so here its compiler and Inductor run apart.
@pytest.mark.parametrize(("mode", "backend"), [("VLLM_COMPILE", "eager"), ("DYNAMO_TRACE_ONCE", "inductor")])
@pytest.mark.parametrize("format", [*ONE_OF_EACH, "ct-int8", "ct-int8-static", "ct-int8-asymmetric", "modelopt-static"])
def test_one_graph_without_guards_serves_every_batch_size(tmp_path, monkeypatch, format, mode, backend):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    floats = checkpoint(tmp_path, format)
    torch.compiler.reset()
    options = {"mode": mode, "backend": backend, "cudagraph_mode": "NONE", "custom_ops": ["none", "-quant_fp8"]}
    options |= {"compile_sizes": [], "pass_config": {"fuse_act_quant": False}}
    with loaded(tmp_path, enforce_eager=False, compilation_config=options) as (model, _):
        assert_right(model, floats, format, batches=(64, 1, 2, 19, 300))
        assert model.compiled or model.aot_compiled_fn


@pytest.mark.parametrize("format", ["awq", "ct-int8", "ct-fp8"])
def test_the_warm_up_runs_each_kind_of_layer_on_the_batches_that_vllm_does_not_capture(tmp_path, monkeypatch, format):
    from infiniops.vllm.warm_up import warm_up

    checkpoint(tmp_path, format)
    with loaded(tmp_path, max_num_batched_tokens=200, max_num_seqs=4) as (model, config):
        shapes, method = [], type(model.o_proj.quant_method)
        apply = method.apply
        monkeypatch.setattr(method, "apply", lambda *arguments: shapes.append(apply(*arguments).shape))
        warm_up(model.children(), config)
        assert not shapes
        config.model_config.enforce_eager, config.compilation_config.max_cudagraph_capture_size = False, 48
        warm_up([*model.children(), model.o_proj], config)
    assert shapes == [(batch, layer.output_size) for layer in model.children() for batch in (64, 128, 256)]


def test_the_warm_up_runs_a_quantized_head_on_every_range_of_sequences(tmp_path, monkeypatch):
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    from infiniops.vllm.warm_up import warm_up

    checkpoint(tmp_path, "ct-int4")
    with loaded(tmp_path, max_num_seqs=3) as (_, config):
        head, shapes = ParallelLMHead(64, 256, torch.float16), []
        monkeypatch.setattr(head.quant_method, "apply", lambda layer, x, bias: shapes.append(x.shape))
        config.model_config.enforce_eager = False
        warm_up([head], config)
    assert shapes == [(1, 256), (2, 256), (4, 256)]


def test_the_compile_cache_key_tells_versions_backends_and_layouts_apart(tmp_path):
    from vllm.envs import compile_factors

    checkpoint(tmp_path, "awq")
    before = compile_factors()
    assert version("infiniops") in before["INFINIOPS_VLLM"]
    with infiniops.use_backend("reference"):
        assert compile_factors() != before
    assert compile_factors() == before
    with loaded(tmp_path):
        assert compile_factors() != before


def test_without_the_variable_vllm_imports_nothing_more_and_has_another_cache_key():
    program = """
import sys, vllm.envs, vllm.plugins
vllm.plugins.load_general_plugins()
assert [name for name in sys.modules if name.startswith("infiniops") and "editable" not in name] == ["infiniops_vllm"]
assert "INFINIOPS_VLLM" not in vllm.envs.compile_factors()
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"INFINIOPS_VLLM": ""}, check=True, timeout=600)


RELOADED = [*ONE_OF_EACH, "ct-w8a16", "ct-fp8a16", "ct-mxfp4"]
RELOADS = [(format, "layerwise") for format in RELOADED]
if not OLD:  # vLLM refuses to reload GPTQ directly, on any kernel, because it has deleted the stored zero points.
    RELOADS += [(format, "direct") for format in RELOADED if format != "gptq"]


@pytest.mark.parametrize(("format", "mode"), RELOADS)
def test_reloaded_weights_keep_the_addresses_that_cuda_graphs_hold(tmp_path, monkeypatch, format, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    checkpoint(tmp_path, format)
    with loaded(tmp_path) as (model, config):
        before = {name: each.data for name, each in model.named_parameters()}
        for seed in (1, 2):
            floats = checkpoint(tmp_path / "next", format, order_seed=seed)
            for each in before.values():  # Sleep mode's level 2 discards the weights.
                each.zero_()
            reload(model, config, tmp_path / "next", mode == "direct")
            assert_right(model, floats, format)
            after = {name: each.data_ptr() for name, each in model.named_parameters()}
            assert after == {name: each.data_ptr() for name, each in before.items()}


@pytest.mark.parametrize("mode", sorted({mode for _, mode in RELOADS}))
def test_scales_stay_in_16_bits_through_a_reload_where_the_layout_allows(tmp_path, monkeypatch, mode):
    def unpack(weight):
        return weight.codes, weight.scales.float(), weight.zeros

    layout = Layout("narrow", unpack, unpack, narrow_scales=True)
    monkeypatch.setattr("infiniops.formats.packable.choose_layout", lambda *_: layout)
    monkeypatch.setattr("infiniops.formats.packable.find_layout", lambda *_: layout)
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    checkpoint(tmp_path, "awq")
    with loaded(tmp_path) as (model, config):
        before, floats = model.qkv_proj.scales.data, checkpoint(tmp_path / "next", "awq")
        reload(model, config, tmp_path / "next", mode == "direct")
        assert_right(model, floats, "awq")
        assert (model.qkv_proj.scales.data_ptr(), model.qkv_proj.scales.itemsize) == (before.data_ptr(), 2)


if OLD:

    def test_a_reload_that_would_change_the_form_of_an_act_order_weight_is_refused(tmp_path):
        scheme, in_order, _ = FORMATS["gptq"]
        checkpoint(tmp_path, (scheme, in_order, FORMATS["gptq-act-order"][2]))
        checkpoint(tmp_path / "next", "gptq-act-order")
        with loaded(tmp_path) as (model, config), pytest.raises(ValueError, match="cannot reload a layer"):
            reload(model, config, tmp_path / "next", direct=False)


@pytest.mark.parametrize("format", ["awq", "ct-int8", "ct-fp8", "fp8-block", "ct-fp8a16", "ct-nvfp4"])
def test_mla_can_read_a_weight_back(tmp_path, format):
    from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights

    floats = checkpoint(tmp_path, format)
    with loaded(tmp_path) as (model, config):
        weight = get_and_maybe_dequant_weights(model.o_proj, config.model_config.dtype)
    assert_rows_close(weight.double(), floats.model.layers[0].self_attn.o_proj.weight.double())


@pytest.mark.parametrize("format", ["awq", "ct-int4", "ct-int8", "ct-fp8"])
def test_lora_wraps_a_layer(tmp_path, format):
    from vllm.config.lora import LoRAConfig
    from vllm.lora.layers import RowParallelLinearWithLoRA

    checkpoint(tmp_path, format)
    with loaded(tmp_path) as (model, config):
        wrapper = RowParallelLinearWithLoRA(model.down_proj)
        wrapper.create_lora_weights(1, LoRAConfig(max_lora_rank=8, lora_dtype=config.model_config.dtype))
    assert (wrapper.lora_a_stacked[0].shape[-1], wrapper.lora_b_stacked[0].shape[-2]) == (768, 256)


@pytest.mark.parametrize("name", SAVED)
def test_what_hf_save_writes_opens(tmp_path, name):
    saved = write_saved(tmp_path, name, "Projections").model.layers[0].mlp.down_proj
    x = tokens({"w8a8": "ct-int8", "fp8": "ct-fp8", "fp8_block": "ct-fp8"}.get(saved.scheme, "awq"), 5)[0].bfloat16()
    with loaded(tmp_path) as (model, _):
        assert all(name.startswith("InfiniOps") for name in kernels(model))
        assert_rows_close(model.down_proj(x).double(), x.double() @ saved.dequantize().double().T + saved.bias)


def test_one_line_says_what_runs_where(tmp_path, log):
    scheme, packer, settings = FORMATS["ct-int4"]
    checkpoint(tmp_path, (scheme, packer, settings | {"ignore": ["re:.*down_proj"]}))
    with loaded(tmp_path, load_format="dummy"):
        assert log() == {
            "InfiniOps runs 3 layers (3 on InfiniOpsW4LinearKernel), "
            "and vLLM runs 1 layer (1 on UnquantizedLinearMethod)"
        }


def test_a_layer_that_we_do_not_serve_stays_on_vllms_kernel(tmp_path, monkeypatch, log, caplog):
    monkeypatch.setenv("INFINIOPS_BACKEND", "cupy")
    floats = checkpoint(tmp_path, "modelopt-static")
    x, kept = tokens("modelopt-static", 32)
    with loaded(tmp_path) as (model, _):
        [kernel] = kernels(model)
        assert_rows_close(model.down_proj(x).double(), exact(floats, "down_proj", kept))
    [line] = log()
    assert line.startswith(f"InfiniOps runs 0 layers, and vLLM runs 4 layers (4 on {kernel}): the forced backend cupy")
    assert {each.levelname for each in caplog.records if each.getMessage() == line} == {"WARNING"}


def test_without_cupy_a_gpus_layers_stay_on_vllms_kernels_unless_triton_is_forced(monkeypatch):
    from infiniops.backend import Gemm
    from infiniops.runtime.dispatch import Candidate
    from infiniops.vllm import eligibility

    verdicts = [Candidate("nvidia", None), Candidate("reference", None)], {"cupy": "CuPy is not installed"}
    monkeypatch.setattr(eligibility, "survey", lambda call: verdicts)
    assert "cupy: CuPy is not installed" in eligibility.backends_decline("linear_w4", torch.float16, Gemm(64, 128))
    with infiniops.use_backend("nvidia"):
        assert eligibility.backends_decline("linear_w4", torch.float16, Gemm(64, 128)) is None


@pytest.mark.parametrize(("format", "accepted"), [("fp8-block", False), ("ct-fp8", True), ("ct-int8", True)])
def test_models_with_kernels_of_their_own_keep_only_their_block_fp8_layers(tmp_path, monkeypatch, format, accepted):
    from infiniops.vllm.plugin import kernel_of

    checkpoint(tmp_path, format)
    with loaded(tmp_path) as (model, _):
        monkeypatch.setattr(Projections, "__module__", "vllm.models.projections")
        kernel = kernel_of(model.o_proj)
        assert kernel.can_implement(kernel.config)[0] == accepted


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"weight_type": "uint8b128"}, "the weights are uint8b128"),
        ({"weight_type": "int4"}, "the weights are int4"),
        ({"weight_type": "uint4"}, "without zero points"),
        ({"act_type": torch.int8}, "torch.int8 activations"),
        ({"group_size": 8}, "no multiple of 16"),
        ({"partition_weight_shape": (192, 64)}, "does not divide"),
    ],
)
def test_other_mixed_precision_layers_are_declined(changes, reason):
    from vllm.model_executor.kernels.linear import MPLinearLayerConfig
    from vllm.scalar_type import scalar_types

    from infiniops.vllm.integer import InfiniOpsW4LinearKernel

    def ask(weight_type="uint4b8", **changes):
        fields = {"full_weight_shape": (384, 64), "partition_weight_shape": (384, 64), "act_type": torch.float16}
        fields |= {"group_size": 128, "zero_points": False} | ({"has_g_idx": False} if OLD else {}) | changes
        return InfiniOpsW4LinearKernel.can_implement(
            MPLinearLayerConfig(weight_type=getattr(scalar_types, weight_type), **fields)
        )

    assert ask() == (True, None)
    accepted, why = ask(**changes)
    assert not accepted
    assert reason in why


@pytest.mark.parametrize("cause", ["VLLM_BATCH_INVARIANT", "sharded_state", "forced backend"])
def test_engines_that_our_kernels_would_get_wrong_are_declined(tmp_path, monkeypatch, cause):
    from infiniops.vllm.plugin import kernel_of

    checkpoint(tmp_path, "ct-fp8")
    with loaded(tmp_path) as (model, config):
        kernel = kernel_of(model.o_proj)
        assert kernel.can_implement(kernel.config) == (True, None)
        if cause == "VLLM_BATCH_INVARIANT":
            monkeypatch.setenv(cause, "1")
        elif cause == "sharded_state":
            config.load_config.load_format = cause
        else:
            monkeypatch.setenv("INFINIOPS_BACKEND", "cupy")
        accepted, why = kernel.can_implement(kernel.config)
    assert not accepted
    assert cause in why


def test_a_new_setting_in_vllms_kernel_config_stops_the_plug_in(monkeypatch):
    from vllm.model_executor.kernels import linear

    newer = dataclasses.make_dataclass("Config", [("rotated", bool, False)], bases=(linear.MPLinearLayerConfig,))
    monkeypatch.setattr(linear, "MPLinearLayerConfig", newer)
    with pytest.raises(RuntimeError, match=r"has the unknown setting Config\.rotated, so install a supported version"):
        runpy.run_path(Path(infiniops.__file__).parent / "vllm/interfaces.py")
