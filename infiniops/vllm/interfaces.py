"""All that differs between vLLM's versions, and every name that the plug-in takes from vLLM.

Importing this module fails, with one sentence, on a vLLM whose interfaces are not those of a known version.
"""

from dataclasses import fields
from pkgutil import resolve_name
from typing import Any

import vllm

_LINEAR = "vllm.model_executor.kernels.linear"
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


W4Base = _find(f"{_LINEAR}:MPLinearKernel")
Int8Base, _Int8Config, FP8Base, FP8BlockBase, _FP8Config = (
    _find(*(f"{_LINEAR}.{path}" for path in paths)) for paths in zip(*_EIGHT_BIT_CLASSES.values(), strict=True)
)
_check_fields(
    _find(f"{_LINEAR}:MPLinearLayerConfig"),
    "full_weight_shape partition_weight_shape weight_type act_type group_size zero_points has_g_idx out_type",
)
_check_fields(_Int8Config, "is_static_input_scheme is_channelwise input_symmetric is_fused_module")
_check_fields(
    _FP8Config, "weight_quant_key activation_quant_key weight_shape input_dtype out_dtype activation_scale_ue8m0"
)

# For each platform, these list the kernel classes in order of preference.
W4_KERNELS, INT8_KERNELS, FP8_KERNELS, FP8_BLOCK_KERNELS = (
    _find(f"{_LINEAR}:_POSSIBLE{kind}_KERNELS") for kind in ("", "_INT8", "_FP8", "_FP8_BLOCK")
)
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


def has_act_order(config: Any) -> bool:
    """vLLM 0.36 no longer loads act-order checkpoints."""
    return bool(getattr(config, "has_g_idx", False))


def has_power_of_two_scales(config: Any) -> bool:
    """vLLM 0.36 can ask for activation scales in UE8M0."""
    return bool(getattr(config, "activation_scale_ue8m0", False))
