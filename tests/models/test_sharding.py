"""Models on 2 and 4 gloo processes against the unsharded model."""

import gc
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from copy import deepcopy
from datetime import timedelta
from functools import partial
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from cli.test_cli import run
from packers import checkpoint, float_model
from support import relative_error
from tiny_models import PROMPTS, WITH_LOGITS, Scores, assert_greedy, forcing, prefill_sizes, reference
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from infiniops import QuantizationConfig, hf, quantize_, use_backend
from infiniops.generation.decoder import _decoders
from infiniops.generation.trace import Trace
from infiniops.models.registry import SHARDING_PLANS
from infiniops.nn import Experts, QuantizedLinear
from infiniops.nn.parallel.float_experts import split_of_float

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def tensors_of(module):
    return list(chain(module.parameters(), module.buffers()))


def nbytes(module):
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors_of(module))


def join_world(store, rank, world_size):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    store = dist.FileStore(str(store), world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=120))


def as_rank(check, *arguments):
    torch.manual_seed(dist.get_rank())
    return check(DeviceMesh.from_group(dist.group.WORLD, "cpu"), *arguments)


@pytest.fixture(scope="module", params=[2, 4])
def on_each_rank(request, tmp_path_factory):
    """Calls `check(mesh, *arguments)` in each process of a world, which starts once, and returns the results."""
    context, store, size = multiprocessing.get_context("forkserver"), tmp_path_factory.mktemp("world"), request.param
    context.set_forkserver_preload(["infiniops.hf", "transformers.models.llama.modeling_llama"])
    with ExitStack() as stack:
        start = partial(ProcessPoolExecutor, 1, context, join_world)
        ranks = [stack.enter_context(start((store / "store", rank, size))) for rank in range(size)]
        yield lambda *call: [future.result() for future in [rank.submit(as_rank, *call) for rank in ranks]]


TWO_RANKS = pytest.mark.parametrize("on_each_rank", [2], indirect=True)
SHAPE = {"num_hidden_layers": 2, "num_attention_heads": 8, "head_dim": 16, "initializer_range": 0.1}


def saved(folder, model_type="llama", **settings):
    float_model(model_type, **SHAPE | settings).save_pretrained(folder)
    return folder


def check_model(mesh, folder, config=None, error=1e-5, backend="reference"):
    """Quantized activations may round otherwise, so `error` is theirs."""
    whole, model = hf.load(folder, config, device="cpu"), hf.load(folder, config, mesh=mesh)
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedLinear):
            mine, weight = layer.dequantize(), whole.get_submodule(name).dequantize()
            dim = int(name.endswith(("o_proj", "down_proj")))
            parts = min(mesh.size(), model.config.num_key_value_heads) if name[-6] in "kv" else mesh.size()
            assert torch.equal(mine, weight.chunk(parts, dim)[mesh.get_rank() * parts // mesh.size()])
    assert model.model.layers[0].mlp.down_proj.in_features == model.config.intermediate_size // mesh.size()
    assert relative_error(model(PROMPTS).logits, whole(PROMPTS).logits) < error
    with use_backend(backend):
        tokens, decoder = hf.generate(model, PROMPTS, 5), _decoders[model]
    if error > 1e-5:
        assert_greedy(model, tokens, PROMPTS)
    else:
        assert torch.equal(tokens, whole.generate(PROMPTS, attention_mask=PROMPTS != 0, max_new_tokens=5))
    assert isinstance(decoder._step._fn, Trace)
    assert bool(decoder._fused) == (model.config.model_type in ("llama", "mistral", "qwen2", "qwen3"))
    heads = {layer.cache.keys.shape[2] for layer in decoder._caches.layers.values()}
    assert heads == {max(1, model.config.num_key_value_heads // mesh.size())}


@TWO_RANKS
@pytest.mark.parametrize("model_type", [name for name, plan in SHARDING_PLANS.items() if not plan.experts])
def test_each_architecture(on_each_rank, tmp_path, model_type):
    biases = {"attention_bias": True, "mlp_bias": True} if model_type == "llama" else {}
    on_each_rank(check_model, saved(tmp_path, model_type, **biases))


@TWO_RANKS
def test_the_cpu_kernels_replay_around_each_all_reduce(on_each_rank, tmp_path):
    on_each_rank(check_model, saved(tmp_path), "w4a16", 1e-5, "cpu")


@pytest.mark.parametrize(
    "settings",
    [{"num_key_value_heads": 8}, {"num_key_value_heads": 1}, {"vocab_size": 99}, {"tie_word_embeddings": True}],
)
def test_any_heads_and_vocabulary(on_each_rank, tmp_path, settings):
    on_each_rank(check_model, saved(tmp_path, **settings))


@pytest.mark.parametrize(
    ("config", "error"),
    [(QuantizationConfig(ignore=()), 1e-5), ("w4a8", 0.06), ("w8a8", 0.06), ("fp8", 0.2), ("fp8_block", 0.2)],
    ids=["w4a16", "w4a8", "w8a8", "fp8", "fp8_block"],
)
def test_quantizing_while_loading(on_each_rank, tmp_path, config, error):
    folder = saved(tmp_path, "qwen2", intermediate_size=512 if config == "fp8_block" else 320)
    on_each_rank(check_model, folder, config, error)


@pytest.mark.integration
@pytest.mark.parametrize("scheme", ["w8a16", "fp8a16", "mxfp4", "nvfp4"])
def test_the_weight_only_formats(on_each_rank, tmp_path, scheme):
    on_each_rank(check_model, saved(tmp_path, "qwen2", intermediate_size=512), scheme, 1e-5)


@pytest.mark.parametrize(
    ("format", "error"),
    [("awq", 1e-5), ("gptq-act-order", 1e-5), ("ct-int8-static-asymmetric", 1e-3), ("fp8-block", 0.06)],
)
def test_quantized_checkpoints(on_each_rank, tmp_path, format, error):
    checkpoint(tmp_path, format, intermediate_size=512 if format == "fp8-block" else 320, mlp_bias=True)
    on_each_rank(check_model, tmp_path, None, error)


def check_mixture(mesh, folder, config, expert_parallel, error=1e-5):
    """Return the number of experts that this rank has in the last layer, and their width."""
    whole = hf.load(folder, config, device="cpu")
    model = hf.load(folder, config, mesh=mesh, expert_parallel=expert_parallel)
    assert relative_error(model(PROMPTS).logits, whole(PROMPTS).logits) < error
    experts, expected, scores = model.model.layers[-1].mlp.experts, reference(whole, count=4, **WITH_LOGITS), Scores()
    assert nbytes(experts) < 1.7 * nbytes(whole.model.layers[-1].mlp.experts) / mesh.size()
    with use_backend("reference"):
        hf.generate(model, PROMPTS, 4, logits_processor=[scores, forcing(expected.sequences)])
    assert relative_error(torch.stack(scores), torch.stack(expected.logits)) < error
    if not isinstance(experts, Experts):
        return experts.experts.num_experts, split_of_float(experts.experts, False).intermediate
    assert isinstance(_decoders[model]._step._fn, Trace)
    assert bool(_decoders[model]._fused) == (model.config.model_type != "glm4_moe")
    return experts.num_experts, experts.intermediate_size


def saved_mixture(folder, model_type, width=160, top_k=3):
    """Neither 2 nor 4 divides the 5 experts, or the 5 blocks of their width."""
    sizes = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 5) | {"num_experts_per_tok": top_k}
    sizes |= {"moe_intermediate_size": width, "intermediate_size": width, "shared_expert_intermediate_size": 64}
    usual = vars(transformers.AutoConfig.for_model(model_type))
    return saved(folder, model_type, **{name: size for name, size in sizes.items() if name in usual})


SLOW = pytest.mark.integration
BOTH_SPLITS = pytest.mark.parametrize("expert_parallel", [False, True], ids=["by_tensor", "by_expert"])


@TWO_RANKS
@BOTH_SPLITS
def test_gpt_oss_as_it_is_published(on_each_rank, tmp_path, expert_parallel):
    config = QuantizationConfig("mxfp4", ignore=["lm_head", "self_attn"])
    held = on_each_rank(check_mixture, saved_mixture(tmp_path, "gpt_oss"), config, expert_parallel)
    assert held == ([(2, 160), (3, 160)] if expert_parallel else [(5, 64), (5, 96)])


@SLOW
@BOTH_SPLITS
@pytest.mark.parametrize("config", [None, "w4a16"])
@pytest.mark.parametrize("model_type", [name for name, plan in SHARDING_PLANS.items() if plan.experts])
def test_each_mixture_of_experts(on_each_rank, tmp_path, model_type, config, expert_parallel):
    held = on_each_rank(check_mixture, saved_mixture(tmp_path, model_type), config, expert_parallel)
    parts = {2: [2, 3], 4: [1, 1, 1, 2]}[len(held)]
    assert held == [(part, 160) if expert_parallel else (5, 32 * part) for part in parts]


def check_memory_and_joins(mesh, folder):
    whole, model = hf.load(folder, "w8a8", device="cpu"), hf.load(folder, "w8a8", mesh=mesh)
    for part in ("model.layers", "lm_head"):
        assert nbytes(model.get_submodule(part)) < 1.15 * nbytes(whole.get_submodule(part)) / mesh.size()
    assert model.state_dict().keys() == whole.state_dict().keys()
    assert torch.equal(deepcopy(model)(PROMPTS).logits, model(PROMPTS).logits)
    down, x = model.model.layers[0].mlp.down_proj, torch.randn(3, 320 // mesh.size(), requires_grad=True)
    assert torch.equal(torch.compile(down, fullgraph=True, backend="aot_eager")(x.detach()), down(x))
    with use_backend("reference"):
        hf.generate(model, PROMPTS, 1)
    assert len(_decoders[model]._fused._joined) == 4


@TWO_RANKS
def test_a_rank_holds_an_ordinary_model_of_its_slices(on_each_rank, tmp_path):
    on_each_rank(check_memory_and_joins, saved(tmp_path, num_key_value_heads=4))


def chat(mesh, folder):
    model, text, counts = hf.load(folder, mesh=mesh), PROMPTS[:1], []
    for factor in (1, 1, 1 + mesh.get_rank()):
        model.model.layers[0].self_attn.v_proj.weight.data.mul_(factor)
        with prefill_sizes() as sizes:
            text = hf.generate(model, text, 3)
        counts += sizes
    return counts


@TWO_RANKS
def test_ranks_reuse_a_text_only_if_none_has_changed_its_weights(on_each_rank, tmp_path):
    assert on_each_rank(chat, saved(tmp_path)) == [[6, 1, 12]] * 2


def sample(mesh, folder):
    model = hf.load(folder, mesh=mesh)
    model.generation_config.eos_token_id = list(range(1, 9))
    return [hf.generate(model, PROMPTS, 200, temperature=5.0, seed=seed).tolist() for seed in (None, mesh.get_rank())]


def test_ranks_draw_the_same_tokens_and_stop_together(on_each_rank, tmp_path):
    first, *others = on_each_rank(sample, saved(tmp_path))
    assert all(each == first for each in others)
    assert all(7 < len(tokens[0]) < 206 for tokens in first)


def check_refusals(mesh, folder):
    for name, config, error, says in [
        ("heads", None, ValueError, "9 heads and 3 KV heads; .*: 1, 3, 9$"),
        ("width", None, ValueError, "gate_proj has 321 outputs; .*: 1$"),
        ("llama", "fp8_block", ValueError, "gate_proj has 320 outputs in blocks of 128; .*: 1$"),
        ("mixtral", QuantizationConfig("nvfp4"), ValueError, "experts has an intermediate size of 16 in .*: 1$"),
        ("phi3", None, NotImplementedError, "sharding Phi3ForCausalLM"),
    ]:
        with pytest.raises(error, match=says):
            hf.load(folder / name, config, mesh=mesh)
    load = partial(hf.load, folder / "llama")
    model = load(mesh=mesh)
    for call, error, says in [
        (partial(load, expert_parallel=True), ValueError, "needs a mesh"),
        (partial(load, mesh=mesh, expert_parallel=True), ValueError, "has no experts"),
        (partial(load, mesh=mesh, expert_parallel=2), TypeError, "True or False"),
        (partial(load, mesh=2), TypeError, "DeviceMesh"),
        (partial(load, mesh=mesh, device="meta"), ValueError, "the mesh's kind"),
        (partial(load, mesh=init_device_mesh("cpu", (1, mesh.size()))), ValueError, "one dimension"),
        (partial(hf.save, model, folder / "out"), NotImplementedError, "sharded"),
        (partial(model.save_pretrained, folder / "out"), NotImplementedError, "sharded"),
        (partial(quantize_, model, "w8a8"), NotImplementedError, "sharded"),
    ]:
        with pytest.raises(error, match=says):
            call()


def test_what_cannot_be_sharded_or_saved_is_named(on_each_rank, tmp_path):
    saved(tmp_path / "heads", hidden_size=144, num_attention_heads=9, num_key_value_heads=3, intermediate_size=288)
    saved(tmp_path / "width", intermediate_size=321)
    for model_type in ("llama", "phi3"):
        saved(tmp_path / model_type, model_type)
    saved_mixture(tmp_path / "mixtral", "mixtral", width=16)
    on_each_rank(check_refusals, tmp_path)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3_moe"])
@pytest.mark.parametrize(
    ("kind", "backend"),
    [("cpu", "gloo"), *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in ("nccl", "gloo"))],
)
def test_one_rank_goes_through_the_collectives(tmp_path, kind, backend, model_type):
    save = partial(saved_mixture, top_k=5) if "moe" in model_type else saved  # Rounding then changes no choice.
    whole = hf.load(save(tmp_path, model_type), "w4a16", device=kind)
    with patch.dict(os.environ, LOOPBACK), ExitStack() as stack:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        stack.callback(gc.collect)
        model = hf.load(tmp_path, "w4a16", mesh=DeviceMesh.from_group(dist.group.WORLD, kind))
        captured, all_reduce = [], dist.all_reduce

        def watched(tensor, group):
            captured.append(tensor.is_cuda and torch.cuda.is_current_stream_capturing())
            all_reduce(tensor, group=group)

        with patch.object(dist, "all_reduce", watched):
            tokens = hf.generate(model, PROMPTS, 8)
        graphs = (1 + bool(_decoders.pop(model)._fused)) * (backend == "nccl")  # Fused, the prompt has one.
    assert sum(captured) == 5 * graphs < len(captured)  # Two in each layer, and the head's.
    assert_greedy(whole, tokens, PROMPTS)


MAIN_WITH_THREAD_CHECK = """
import atexit, runpy
from support import gloo_threads_have_ended
atexit.register(lambda: print(f"threads ended: {gloo_threads_have_ended()}"))
runpy.run_module("infiniops", run_name="__main__")
"""


@pytest.mark.parametrize("flags", [[], pytest.param(["--expert-parallel"], marks=SLOW)])
def test_torchrun_prints_one_answer_and_ends_gloos_threads(tmp_path, capsys, flags):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(96)}, "w1"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    saved_mixture(tmp_path, "qwen3_moe") if flags else saved(tmp_path)
    command = ["generate", tmp_path, "--config", "w4a16", "--prompt", "w7", "--max-new-tokens", "6", "--device", "cpu"]
    assert run(*command) == 0
    answer = capsys.readouterr().out.splitlines()[0]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--no-python"]
    torchrun += [sys.executable, "-c", MAIN_WITH_THREAD_CHECK, *command, *flags]
    tests = Path(__file__).parents[1]
    done = subprocess.run(torchrun, cwd=tests, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("threads ended: True") == 2
    assert len(answer.split()) == 6
    assert done.stdout.count(answer) == done.stdout.count("rank 0 of 2") == done.stderr.count("Loading") == 1


def test_the_expert_parallel_flag_needs_torchrun(tmp_path):
    assert "under torchrun" in run("generate", tmp_path, "--expert-parallel", "--device", "cpu")
