"""On a CPU, a 16-bit head and embedding stay in 16 bits, and the model still acts as the float32 one."""

import io
import pickle
from copy import deepcopy

import peft
import pytest
import torch
import transformers
from support import relative_error
from tiny_models import OURS, PROMPTS, assert_has_the_logits_of, build, decoder_of, prefill_sizes
from torch import nn
from torch.autograd import forward_ad

import infiniops
from infiniops import QuantizationConfig, hf
from infiniops.nn.narrow_parameter import as_stored, narrow_parameter

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TIED_OR_NOT = pytest.mark.parametrize("tied", [False, True])


def load(folder, tied=True, config="w8a16", dtype=BF16, model_type="llama", **settings):
    """Return the model, and its twin with plain float32 parameters."""
    build("cpu", model_type, dtype=dtype, tie_word_embeddings=tied, **settings).save_pretrained(folder)
    twin = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=FP32).requires_grad_(False)
    return hf.load(folder, config, device="cpu"), infiniops.quantize_(twin, config) if config else twin


def tables(model):
    return model.get_input_embeddings().weight, model.get_output_embeddings().weight


def stored_dtypes(model):
    return {as_stored(each).dtype for each in tables(model)}


def assert_alike(model, twin):
    assert (tables(model)[0] is tables(model)[1]) == (tables(twin)[0] is tables(twin)[1])
    assert all(torch.equal(a.clone(), b) for a, b in zip(tables(model), tables(twin), strict=True))
    logits = model(PROMPTS).logits
    assert logits.dtype == model.dtype == FP32
    assert relative_error(logits, twin(PROMPTS).logits) < 1e-6


@TIED_OR_NOT
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_they_stay_as_stored_through_ordinary_use(tmp_path, which_loop, tied, dtype):
    model, twin = load(tmp_path, tied, dtype=dtype)
    assert_alike(model.to("cpu").float().eval().requires_grad_(False), twin)
    assert_has_the_logits_of(model, twin)
    assert OURS in which_loop()
    assert torch.equal(*(each.generate(PROMPTS, max_new_tokens=4) for each in (model, twin)))
    assert model.num_parameters() == twin.num_parameters()
    assert {each.nbytes for each in tables(model)} == {99 * 64 * dtype.itemsize}
    assert stored_dtypes(model) == {dtype}


@pytest.mark.parametrize("model_type", ["gpt2", "gemma3_text", "phi", "mamba"])
def test_architectures_that_scale_or_read_them_or_have_a_bias(tmp_path, model_type):
    model, twin = load(tmp_path, model_type != "phi", None, model_type=model_type)
    assert_alike(model, twin)
    assert_has_the_logits_of(model, twin)
    assert stored_dtypes(model) == {BF16}


def test_the_embedding_stays_beside_a_quantized_head(tmp_path):
    model, twin = load(tmp_path, config=QuantizationConfig("w8a16", ignore=()))
    assert torch.equal(model(PROMPTS).logits, twin(PROMPTS).logits)
    assert as_stored(model.get_input_embeddings().weight).dtype == BF16


@TIED_OR_NOT
def test_saves_pickles_and_copies_are_whole_and_stay_in_16_bits(tmp_path, tied):
    model, twin = load(tmp_path / "float", tied)
    hf.save(model, tmp_path / "ours")
    hf.save(twin, tmp_path / "twin")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("ours", "twin")}) == 1
    torch.save(model, file := io.BytesIO())
    copies = [pickle.loads(pickle.dumps(model)), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    for each in (model, *copies, deepcopy(model), hf.load(tmp_path / "twin", device="cpu")):
        assert_alike(each, twin)
        assert stored_dtypes(each) == {BF16}
    tables(deepcopy(model))[0].zero_()
    assert_alike(model, twin)


def test_a_parameter_loads_with_weights_only_and_to_another_device(tmp_path):
    torch.save(narrow_parameter(values := torch.randn(3, 5).bfloat16()), path := tmp_path / "weight.pt")
    assert torch.equal(torch.load(path), values.float())
    moved = torch.load(path, map_location="meta")
    assert (type(moved), moved.dtype) == (nn.Parameter, FP32)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_is_float32_and_loses_no_digit(tmp_path, assign):
    """Version 0.1.0 stored such states, whose values need not fit in 16 bits."""
    model, twin = load(tmp_path, tied=False)
    torch.testing.assert_close(deepcopy(model).state_dict(), twin.state_dict(), rtol=0, atol=0)
    for each in tables(twin):
        each += 1e-4
    model.load_state_dict(twin.state_dict(), assign=assign)
    assert_alike(model, twin)


def in_inference_mode(model):
    with torch.inference_mode():
        tables(model)[0][5] += 1e-3
    tables(model)[0][17] += 1e-3


def resize(model):
    torch.manual_seed(0)
    model.resize_token_embeddings(120)


EDITS = {
    "index": lambda model: tables(model)[0].__setitem__(5, 0.123456),
    "data": lambda model: tables(model)[0].data[5].add_(1e-3),
    "numpy": lambda model: tables(model)[0].numpy().__setitem__(5, 0.123456),
    "state dict": lambda model: model.state_dict()["model.embed_tokens.weight"].mul_(1.001),
    "new parameter": lambda model: setattr(model.lm_head, "weight", nn.Parameter(tables(model)[0], False)),
    "cast": lambda model: model.half().float(),
    "max_norm": lambda model: nn.functional.embedding(PROMPTS, tables(model)[0], max_norm=0.5),
    "inference mode": in_inference_mode,
    "resize": resize,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_has_float32s_result_and_reaches_generation(tmp_path, edit):
    model, twin = load(tmp_path)
    hf.generate(model, PROMPTS, 4)
    for each in (model, twin):
        EDITS[edit](each)
    assert {type(each) for each in tables(model)} == {nn.Parameter}
    assert_alike(model, twin)
    assert_has_the_logits_of(model, twin, error=1e-5)


def test_a_next_turn_reuses_the_step_and_the_text(tmp_path):
    model, _ = load(tmp_path)
    text, decoder = hf.generate(model, PROMPTS[:1], 4), decoder_of(model)
    with prefill_sizes() as sizes:
        hf.generate(model, text, 4)
    assert (sizes, decoder_of(model), stored_dtypes(model)) == ([1], decoder, {BF16})


@pytest.mark.parametrize("trained", ["lm_head", "model.norm"])
def test_gradients_reach_the_head_and_pass_through_it(tmp_path, trained):
    gradients = []
    for each in load(tmp_path, config=None):
        weight = each.get_submodule(trained).weight.requires_grad_()
        each(PROMPTS, labels=PROMPTS).loss.backward()
        gradients.append(weight.grad)
    assert torch.equal(*gradients)


def test_a_tangent_passes_through_the_head():
    values, x = torch.randn(3, 5).bfloat16(), torch.randn(2, 5)
    with forward_ad.dual_level():
        result = nn.functional.linear(forward_ad.make_dual(x, 2 * x), narrow_parameter(values))
        torch.testing.assert_close(forward_ad.unpack_dual(result).tangent, 2 * x @ values.float().T)


def test_an_adapter_merges_into_them(tmp_path):
    merged = []
    for each in load(tmp_path, tied=False, config=None):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["embed_tokens", "lm_head"], init_lora_weights=False)
        merged.append(peft.get_peft_model(each, config).merge_and_unload())
    assert_alike(*merged)


@pytest.mark.parametrize("mode", [lambda: infiniops.use_backend("reference"), lambda: torch.autocast("cpu")])
def test_pytorch_takes_the_calls_that_the_kernel_cannot(tmp_path, mode):
    model, twin = load(tmp_path)
    with mode():
        assert torch.equal(model(PROMPTS).logits, twin(PROMPTS).logits)


@pytest.mark.parametrize("x", [torch.ones(2, 4), torch.ones(2, 5).half(), torch.ones(())])
def test_a_wrong_input_gets_pytorchs_error(x):
    with pytest.raises(RuntimeError):
        nn.functional.linear(x, narrow_parameter(torch.ones(3, 5).bfloat16()))


COMPILERS = {
    "compile": lambda model, ids: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "export": lambda model, ids: torch.export.export(model, (ids,)).module(),
    "trace": lambda model, ids: torch.jit.trace(model, ids[:1]),
    "vmap": lambda model, ids: torch.vmap(model),
}


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_compiler_or_a_transform_takes_them(compiler):
    model, values = nn.Sequential(nn.Embedding(99, 8), nn.Linear(8, 99, bias=False)), torch.randn(99, 8).bfloat16()
    model[0].weight = model[1].weight = narrow_parameter(values)
    assert as_stored(model[0].weight).dtype == BF16
    expected = values.float()[PROMPTS] @ values.float().T
    assert relative_error(COMPILERS[compiler](model, PROMPTS)(PROMPTS), expected) < 1e-6
    assert relative_error(model(PROMPTS), expected) < 1e-6
