"""All that differs between vLLM's versions, and every name that the plug-in takes from vLLM.

Importing this module fails, with one sentence, on a vLLM whose interfaces are not those of a known version.
"""

import sys
from collections.abc import Callable
from dataclasses import fields
from pkgutil import resolve_name
from typing import Any

import vllm

_LINEAR = "vllm.model_executor.kernels.linear"
_MOE = "vllm.model_executor.layers.fused_moe"
_ATTENTION = "vllm.v1.attention"
_MLA = "vllm.model_executor.layers.attention.mla_attention"
_EIGHT_BIT_CLASSES = {
    "0.26": (
        "scaled_mm.cutlass:CutlassInt8ScaledMMLinearKernel",
        "scaled_mm.ScaledMMLinearKernel:Int8ScaledMMLinearLayerConfig",
        "scaled_mm.ScaledMMLinearKernel:FP8ScaledMMLinearKernel",
        "scaled_mm.BlockScaledMMLinearKernel:Fp8BlockScaledMMLinearKernel",
        "scaled_mm.ScaledMMLinearKernel:FP8ScaledMMLinearLayerConfig",
    ),
    "0.36": (
        "int8.cutlass:CutlassInt8LinearKernel",
        "int8.base:Int8LinearLayerConfig",
        "fp8.base:Fp8LinearKernel",
        "fp8.block_base:Fp8BlockLinearKernel",
        "fp8.base:Fp8LinearLayerConfig",
    ),
}


def unrecognized(difference: str) -> RuntimeError:
    return RuntimeError(
        f"The InfiniOps plug-in supports vLLM {' and '.join(_EIGHT_BIT_CLASSES)}, and vLLM {vllm.__version__} "
        f"{difference}, so install a supported version or unset INFINIOPS_VLLM."
    )


def _find(*paths: str) -> Any:
    """Return the first of these objects that exists."""
    for path in paths:
        try:
            return resolve_name(path)
        except AttributeError:
            continue
        except ModuleNotFoundError as error:
            if not (error.name or "").startswith("vllm."):  # A missing dependency is no difference of versions.
                raise
    raise unrecognized(f"has no {paths[-1].replace(':', '.')}") from None


def _check_fields(config: Any, known: str) -> None:
    """A new field may change what a layer computes, and a kernel that ignored it would be silently wrong."""
    if new := [field.name for field in fields(config) if field.name not in known.split()]:
        raise unrecognized(f"has the unknown setting {config.__name__}.{new[0]}")


IntegerBase = _find(f"{_LINEAR}:MPLinearKernel")
Int8Base, _Int8Config, FP8Base, FP8BlockBase, _FP8Config = (
    _find(*(f"{_LINEAR}.{path}" for path in paths)) for paths in zip(*_EIGHT_BIT_CLASSES.values(), strict=True)
)
_check_fields(
    _find(f"{_LINEAR}:MPLinearLayerConfig"),
    "full_weight_shape partition_weight_shape weight_type act_type group_size zero_points has_g_idx out_type",
)
MXFP4Base, NVFP4Base = (
    _find(f"{_LINEAR}.mxfp4.base:MxFp4LinearKernel"),
    _find(f"{_LINEAR}.nvfp4.base:NvFp4LinearKernel"),
)
_check_fields(_find(f"{_LINEAR}.mxfp4.base:MxFp4LinearLayerConfig"), "activation_quant_key")
_check_fields(_find(f"{_LINEAR}.nvfp4.base:NvFp4LinearLayerConfig"), "act_dtype")
_check_fields(_Int8Config, "is_static_input_scheme is_channelwise input_symmetric is_fused_module")
_check_fields(
    _FP8Config, "weight_quant_key activation_quant_key weight_shape input_dtype out_dtype activation_scale_ue8m0"
)

# For each platform, these list the kernel classes in order of preference.
INTEGER_KERNELS, INT8_KERNELS, FP8_KERNELS, FP8_BLOCK_KERNELS, FP8A16_KERNELS, MXFP4_KERNELS, NVFP4_KERNELS = (
    _find(f"{_LINEAR}:_POSSIBLE{kind}_KERNELS")
    for kind in ("", "_INT8", "_FP8", "_FP8_BLOCK", "_WFP8A16", "_MXFP4", "_NVFP4")
)
choose_nvfp4_kernel = _find(f"{_LINEAR}:init_nvfp4_linear_kernel")
RoutedExperts = _find(f"{_MOE}.routed_experts:RoutedExperts")
_find(f"{_MOE}.routed_experts:RoutedExperts._get_quant_method")
MoERunner = _find(f"{_MOE}.runner.moe_runner:MoERunner")
FusedTopKRouter = _find(f"{_MOE}.router.fused_topk_router:FusedTopKRouter")
UnquantizedMoEMethod = _find(f"{_MOE}.unquantized_fused_moe_method:UnquantizedFusedMoEMethod")
AttentionBackend, AttentionImpl, AttentionMetadataBuilder, AttentionCGSupport, MultipleOf = (
    _find(f"{_ATTENTION}.backend:{name}")
    for name in ("AttentionBackend", "AttentionImpl", "AttentionMetadataBuilder", "AttentionCGSupport", "MultipleOf")
)
MLAAttention, MLACommonBackend, MLACommonImpl, MLACommonMetadataBuilder, QueryLenSupport = (
    _find(f"{_MLA}:{name}")
    for name in ("MLAAttention", "MLACommonBackend", "MLACommonImpl", "MLACommonMetadataBuilder", "QueryLenSupport")
)
AttentionLayer = _find("vllm.model_executor.layers.attention.attention:Attention")
CUSTOM_ATTENTION = _find(f"{_ATTENTION}.backends.registry:AttentionBackendEnum.CUSTOM")
register_attention_backend = _find(f"{_ATTENTION}.backends.registry:register_backend")
choose_attention_backend = _find(f"{_ATTENTION}.selector:_cached_get_attn_backend")
BaseModelLoader = _find("vllm.model_executor.model_loader.base_loader:BaseModelLoader")
LinearBase = _find("vllm.model_executor.layers.linear:LinearBase")
current_config = _find("vllm.config:get_current_vllm_config_or_none")
current_platform = _find("vllm.platforms:current_platform")
envs = _find("vllm.envs")
get_model_architecture = _find("vllm.model_executor.model_loader.utils:get_model_architecture")
init_logger = _find("vllm.logger:init_logger")
replace_parameter = _find("vllm.model_executor.utils:replace_parameter")
scalar_types = _find("vllm.scalar_type:scalar_types")
_find("vllm.envs:compile_factors")  # It makes `envs.environment_variables` a part of each compiled graph's key.

KNOWN_EXPERTS_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
"""The two subclasses differ only in how they load."""

_KNOWN_EXPERTS_SETTINGS = """
    num_experts experts_per_token hidden_dim intermediate_size num_local_experts num_logical_experts activation device
    routing_method moe_parallel_config in_dtype router_logits_dtype hidden_dim_unpadded intermediate_size_per_partition
    intermediate_size_per_partition_unpadded max_num_tokens has_bias skip_final_all_reduce swiglu_limit swiglu_alpha
    swiglu_beta max_capture_size elastic_ep_max_dp_size has_hash_routing require_decomposed_backend shared_expert_prefix
"""


def unknown_experts_setting(config: Any) -> str | None:
    """Name a field of a `FusedMoEConfig` that is set, and that we neither check nor know to be harmless."""
    others = (field for field in fields(config) if field.name not in _KNOWN_EXPERTS_SETTINGS.split())
    return next(
        (field.name for field in others if getattr(config, field.name) not in (None, False, field.default)), None
    )


def loaded_biases(layer: Any) -> list[str | None]:
    """Name the two stacks' biases. vLLM 0.36 allocates them for all GPTQ experts, and notes those that it loads."""
    loaded = getattr(layer, "_loaded_expert_biases", ())
    return [name if layer.moe_config.has_bias or name in loaded else None for name in ("w13_bias", "w2_bias")]


def refined_block_size(method: Any) -> Any:
    """vLLM 0.36 splits the experts' fp8 blocks where tensor parallelism would cut them."""
    return getattr(method, "moe_block_shape", method.weight_block_size)


def has_unusual_fp4(method: Any) -> bool:
    """vLLM 0.36 can compress the experts' NVFP4 scales, and lets a user choose fp8 activations for MXFP4."""
    activations = getattr(method, "activation_key", None)
    return bool(getattr(method, "csf_scales", False) or (activations and "float8" in str(activations.dtype)))


def has_chosen_nvfp4_backend() -> bool:
    """vLLM 0.36 takes a linear backend for each scheme."""
    config = current_config()
    return "nvfp4_w4a16" in ((config and getattr(config.kernel_config, "linear_backend_per_quant", None)) or ())


class PackedKVCache:
    """Asks vLLM 0.26 for the cache that 0.36 gives every backend, and that 0.26 gives its FlashAttention.

    Its shape is [pages, Hkv, page_size, 2 D], with each value after its key. In memory, a slot's heads are adjacent.
    """

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        return (1, 0, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)


def has_ragged_graphs(config: Any) -> bool:
    """Whether a CUDA graph that holds attention is replayed on sequences with any numbers of new tokens.

    So it is with `cudagraph_mode=FULL`, and with the adaptive verification of vLLM 0.36.
    """
    adaptive = getattr(config.speculative_config, "enable_adaptive_verification", False)
    return bool(adaptive or config.compilation_config.cudagraph_mode.mixed_mode().has_full_cudagraphs())


def replace_function(function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """vLLM's modules import a function by its name, so each of them holds its own reference."""
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and getattr(module, "__dict__", {}).get(function.__name__) is function:
            setattr(module, function.__name__, replacement)


def has_act_order(config: Any) -> bool:
    """vLLM 0.36 no longer loads act-order checkpoints."""
    return bool(getattr(config, "has_g_idx", False))


def has_power_of_two_scales(config: Any) -> bool:
    """vLLM 0.36 can ask for activation scales in UE8M0."""
    return bool(getattr(config, "activation_scale_ue8m0", False))
