"""The kernel of one layer's routed experts, and the layers that it declines."""

from typing import Any

import torch
from torch import Tensor

from ...backend import Mixture, scheme_options
from ...formats.fp4 import MXFP4Weight
from ...ops.moe import GPT_OSS_ALPHA, GPT_OSS_LIMIT, moe
from ..eligibility import Kernel, backends_decline, fp4_declines, fp8_declines, model_with_own_kernels
from ..held_weight import HeldWeight
from ..interfaces import KNOWN_EXPERTS_LAYERS, envs, loaded_biases, unknown_experts_setting
from .readers import GPT_OSS_METHOD, Reader, find_reader

_STACKS = ("w13", "w2")


class InfiniOpsMoEKernel(Kernel):
    """Its config is a pair: vLLM's `RoutedExperts` layer, and the method that vLLM chose for it."""

    def __init__(self, layer: Any, method: Any) -> None:
        reader, gating, experts = find_reader(method), _gating(layer, method), _local_experts(layer)
        assert isinstance(reader, Reader) and gating and experts
        self.reader, self.gating, self.first_expert = reader, gating, experts.start
        self.gate_up, self.down = HeldWeight(), HeldWeight()

    @classmethod
    def declines(cls, config: Any) -> str | None:
        layer, method = config
        if cls.__name__ in envs.VLLM_DISABLED_KERNELS:
            return f"VLLM_DISABLED_KERNELS names {cls.__name__}"
        if isinstance(reader := find_reader(method), str):
            return reader
        sizes = layer.moe_config
        problem = Mixture(sizes.num_local_experts, sizes.hidden_dim, sizes.intermediate_size_per_partition, layer.top_k)
        return (
            _deployment_declines(layer)
            or _arithmetic_declines(layer, method)
            or (fp4_declines() if reader.scheme.endswith("fp4") else None)
            or (fp8_declines() if reader.scheme.startswith("fp8") else None)
            or backends_decline("moe", sizes.in_dtype, problem, scheme_options(reader.scheme))
        )

    def padded(self, intermediate: int) -> int:
        """vLLM cuts gpt-oss's experts for tensor parallelism between blocks, so the last ranks' slices are shorter."""
        return intermediate + -intermediate % MXFP4Weight.block[1] if self.gating == "gpt_oss" else intermediate

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.gating == "gpt_oss":
            _put_gate_first(layer)
        for stack, held in zip(_STACKS, (self.gate_up, self.down), strict=True):
            names = [f"{stack}_{field}" for field in self.reader.fields]
            held.store(layer, self.reader.read(*(getattr(layer, name, None) for name in names)), *names)
        self._biases = loaded_biases(layer)

    def apply(self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """Under expert parallelism the other ranks' ids fall outside [0, E), where `moe` skips them."""
        gate_up_bias, down_bias = (getattr(layer, name) if name else None for name in self._biases)
        operands = self.gate_up.of(layer), self.down.of(layer), ids - self.first_expert if self.first_expert else ids
        return moe(x, *operands, weights, gate_up_bias=gate_up_bias, down_bias=down_bias, gating=self.gating)


def _deployment_declines(layer: Any) -> str | None:
    config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if config.moe_backend != "auto":
        return f"--moe-backend is {config.moe_backend}"
    if config.is_lora_enabled:
        return "LoRA adapts the experts inside vLLM's kernels"
    if parallel.enable_eplb:
        return "EPLB moves experts between ranks"
    if max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1:
        return "the ranks exchange tokens for their experts"
    if layer.expert_map_manager.num_fused_shared_experts or not _local_experts(layer):
        return "a rank's experts are not one run of the routed ones"
    if name := model_with_own_kernels():
        return f"{name} may read its experts' weights itself"
    if type(layer).__name__ not in KNOWN_EXPERTS_LAYERS:
        return f"the experts are a {type(layer).__name__}"
    return (name := unknown_experts_setting(config)) and f"the experts have the setting {name}"


def _arithmetic_declines(layer: Any, method: Any) -> str | None:
    if layer.apply_router_weight_on_input:
        return "the router's weights multiply the experts' inputs"
    if (gating := _gating(layer, method)) is None:
        return f"the experts' activation is {layer.activation.value}, with the limit {layer.swiglu_limit}"
    if layer.moe_config.has_bias and gating != "gpt_oss":
        return "experts other than gpt-oss's have biases"
    return None


def _gating(layer: Any, method: Any) -> str | None:
    """Only gpt-oss's own method is known to load gate and up interleaved, as the activation `swigluoai` expects."""
    name, constants = layer.activation.value, (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)
    if type(method).__name__ == GPT_OSS_METHOD:
        usual = constants in ((None, None, None), (GPT_OSS_LIMIT, GPT_OSS_ALPHA, 1))
        return "gpt_oss" if name == "swigluoai" and usual else None
    return name if name in ("silu", "gelu_tanh") and constants == (None, None, None) else None


def _local_experts(layer: Any) -> range | None:
    """Return the ids of this rank's experts, if they are consecutive."""
    count = layer.moe_config.num_local_experts
    if (expert_map := layer.expert_map_manager.expert_map) is None:
        return range(count)
    places = expert_map.tolist()
    first = places.index(0) if count else 0
    return range(first, first + count) if places[first : first + count] == list(range(count)) else None


def _put_gate_first(layer: Any) -> None:
    """Undo gpt-oss's interleaving in place. Also zero the padding of a rank's slice, which a reload leaves unset."""
    config, block = layer.moe_config, MXFP4Weight.block[1]
    width = config.intermediate_size_per_partition
    loaded = max(config.intermediate_size - config.tp_rank * width, 0)
    layer.w2_weight.data[..., loaded // 2 :] = layer.w2_weight_scale.data[..., loaded // block :] = 0
    for name in ("w13_weight", "w13_weight_scale", "w13_bias"):
        if (parameter := getattr(layer, name, None)) is not None:
            rows = parameter.data
            rows[:, 2 * loaded :] = 0
            rows.copy_(torch.cat([rows[:, 0::2], rows[:, 1::2]], dim=1))
