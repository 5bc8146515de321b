"""vLLM's real layers, quantization configs and weight loader on CPU tensors, with the plug-in from its entry point.

A wheel for CUDA has no compiled attention or activation functions for a CPU, so no engine can run here. The dense model
is therefore a decoder layer's four projections, registered as any out-of-tree model is. Mixtures load as vLLM's own
models, of which only the MoE block runs.
"""

import gc
import os
from contextlib import contextmanager, suppress
from importlib import import_module

import torch
import vllm.platforms
from safetensors.torch import load_file
from support import gloo_threads_have_ended
from vllm.platforms.cpu import CpuPlatform
from vllm_checkpoints import FORMATS, LOOPBACK, WEIGHT_ONLY, dtype_of, write_checkpoint


class HostPlatform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        """vLLM's CPU platform would demand Triton, and would replace the compiler that vLLM uses on a GPU."""


# vLLM's modules bind the platform as they are imported.
os.environ |= LOOPBACK | {"INFINIOPS_VLLM": "1"}
vllm.platforms.current_platform = HostPlatform()
torch.cpu._is_amx_tile_supported = lambda: False  # vLLM would repack float weights with a kernel of its CPU build.

from vllm import ModelRegistry  # noqa: E402
from vllm.compilation.decorators import support_torch_compile  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment, parallel_state  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers.linear import (  # noqa: E402
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.model_loader import get_model  # noqa: E402
from vllm.model_executor.model_loader.weight_utils import default_weight_loader  # noqa: E402

with suppress(ModuleNotFoundError):  # vLLM's CPU worker imports this, from 0.36 on, to do without an accelerator.
    import vllm.v1.worker.cpu.shm


def choose_as_on_a_gpu():
    """vLLM refuses a checkpoint for which it has no kernel of its own, as here. So name the ones that a GPU has."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    from infiniops.vllm.interfaces import replace_function

    for module, format, backends, backend in (
        ("int_wna16", "wna16", "WNA16MoEBackend", "MARLIN"),
        ("nvfp4", "nvfp4", "NvFp4MoeBackend", "MARLIN"),
        ("mxfp4", "mxfp4", "Mxfp4MoeBackend", "MARLIN"),
        ("int8", "int8", "Int8MoeBackend", "TRITON"),
    ):
        oracle = vars(import_module(f"vllm.model_executor.layers.fused_moe.oracle.{module}"))
        choice = oracle[backends][backend], None
        replace_function(oracle[f"select_{format}_moe_backend"], lambda *_, choice=choice, **__: choice)
    types = [marlin_utils.scalar_types.uint4, marlin_utils.scalar_types.uint4b8, marlin_utils.scalar_types.uint8b128]
    marlin_utils._query_cpu_marlin_supported_quant_types = lambda *_: types


choose_as_on_a_gpu()
if not hasattr(torch.ops._C, "silu_and_mul"):  # A shared expert's activation looks it up, even if it will not call it.
    torch.library.define("_C::silu_and_mul", "(Tensor(a!) out, Tensor input) -> ()")
gc.freeze()  # Each load collects garbage, which takes seconds among so many modules.

JOINED = {"qkv_proj": {"q_proj": "q", "k_proj": "k", "v_proj": "v"}, "gate_up_proj": {"gate_proj": 0, "up_proj": 1}}
LAYERS = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj")


@support_torch_compile(dynamic_arg_dims={"x": 0})
class Projections(torch.nn.Module):
    packed_modules_mapping = {name: list(parts) for name, parts in JOINED.items()}  # noqa: RUF012

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        sizes = vllm_config.model_config.hf_config
        hidden, inner, heads = sizes.hidden_size, sizes.intermediate_size, sizes.num_attention_heads

        def add(name, kind, *shape):
            part = "mlp" if name in LAYERS[2:] else "self_attn"
            options = {"bias": True, "return_bias": False, "prefix": f"model.layers.0.{part}.{name}"}
            self.add_module(name, kind(*shape, quant_config=vllm_config.quant_config, **options))

        add("qkv_proj", QKVParallelLinear, hidden, sizes.head_dim, heads, sizes.num_key_value_heads)
        add("o_proj", RowParallelLinear, heads * sizes.head_dim, hidden)
        add("gate_up_proj", MergedColumnParallelLinear, hidden, [inner, inner])
        add("down_proj", RowParallelLinear, inner, hidden)

    # vLLM asks a language model for these two methods, and for the last two arguments of `forward`.
    embed_input_ids = compute_logits = torch.nn.Module.forward

    def forward(self, x, input_ids=None, positions=None):
        """Each projection reads the first columns of `x`."""
        return [layer(x[:, : layer.input_size].contiguous()) for layer in self.children()]

    def load_weights(self, weights):
        parameters, names = dict(self.named_parameters()), set()
        for key, tensor in weights:
            layer, field = key.split(".")[-2:]
            joined = next((name for name, parts in JOINED.items() if layer in parts), None)
            if (parameter := parameters.get(name := f"{joined or layer}.{field}")) is not None:
                shard = [JOINED[joined][layer]] if joined else []
                getattr(parameter, "weight_loader", default_weight_loader)(parameter, tensor, *shard)
                names.add(name)
        return names


ModelRegistry.register_model("Projections", Projections)


def checkpoint(folder, format, **options):
    return write_checkpoint(folder, format, "Projections", **options)


@contextmanager
def configured(folder, rank=0, **arguments):
    """Yield vLLM's config, in which layers can be constructed."""
    defaults = {"skip_tokenizer_init": True, "enforce_eager": True, "distributed_executor_backend": "mp"}
    config = EngineArgs(str(folder), **defaults | arguments).create_engine_config()
    ranks = config.parallel_config.tensor_parallel_size
    with set_current_vllm_config(config), torch.no_grad():
        if not torch.distributed.is_initialized():
            init_distributed_environment(ranks, rank, f"file://{folder}/rendezvous", rank, "gloo")
        if config.model_config.is_moe and parallel_state._EP is None:  # A dense model's groups lack the experts' one.
            parallel_state.destroy_model_parallel()
        ensure_model_parallel_initialized(ranks, 1)
        yield config


@contextmanager
def loaded(folder, rank=0, **arguments):
    """Yield the model and vLLM's config."""
    with configured(folder, rank, **arguments) as config:
        model = get_model(vllm_config=config)
        with set_forward_context(None, config):
            yield model, config


def _run_rank(rank, check, *arguments):
    check(rank, *arguments)
    parallel_state.cleanup_dist_env_and_memory()
    assert gloo_threads_have_ended()


def on_two_ranks(check, *arguments):
    """Call `check(rank, *arguments)` in each of two processes."""
    torch.multiprocessing.spawn(_run_rank, (check, *arguments), nprocs=2)


def tokens(format, rows, columns=768):
    """Return activations, and what the format's quantization leaves of them: the same values, unless they saturate.

    Each block of 128 columns holds both extremes, so every dynamic scale is a power of two.
    """
    scheme = FORMATS[format][0]
    if scheme in ("w4a16", *WEIGHT_ONLY):
        return (x := torch.randn(rows, columns).to(getattr(torch, dtype_of(scheme)))), x
    asymmetric = "asymmetric" in format
    low, high, step = (-7, 7, 0.5) if scheme != "w8a8" else (-108, 147, 1 / 32) if asymmetric else (-127, 127, 1 / 32)
    steps = torch.randint(low, high + 1, (rows, columns))
    steps[:, 0::128], steps[:, 1::128] = low, high
    x, kept = (steps * step).bfloat16(), (steps * step).bfloat16()
    if "static" in format:
        x[:, 2::128], kept[:, 2::128] = 50, high * step if scheme == "w8a8" else 448 / 32
    return x, kept


def exact(floats, name, x, rank=0, ranks=1):
    """Return one rank's result in float64. For a row-parallel layer, that is its term of the all-reduce."""
    modules = {path.rpartition(".")[2]: module for path, module in floats.named_modules()}
    parts = [(modules[part].weight.double(), modules[part].bias.double()) for part in JOINED.get(name, [name])]
    x = x[:, : parts[0][0].shape[1]].double()
    if name in JOINED:
        return torch.cat([(x @ weight.T + bias).chunk(ranks, 1)[rank] for weight, bias in parts], 1)
    [(weight, bias)] = parts
    return x.chunk(ranks, 1)[rank] @ weight.chunk(ranks, 1)[rank].T + bias * (rank == 0)


def reload(model, config, folder, direct):
    # vLLM counts a joined layer's `g_idx` once for each part, and would take so small a layer as complete too early.
    weights = sorted(load_file(folder / "model.safetensors").items(), key=lambda item: item[0].endswith("g_idx"))
    if direct:
        from vllm.model_executor.model_loader.reload.direct import begin_direct_reload, finish_direct_reload

        begin_direct_reload(model)
        model.load_weights(weights)
        finish_direct_reload(model, config.model_config, torch.device("cpu"))
    else:
        from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

        initialize_layerwise_reload(model)
        model.load_weights(weights)
        finalize_layerwise_reload(model, config.model_config)
