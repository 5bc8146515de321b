"""Installing the plug-in in one of vLLM's processes."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import nn

from . import interfaces, record
from .attention.capabilities import Capabilities
from .attention.selection import offer_attention
from .eight_bit import InfiniOpsFP8BlockLinearKernel, InfiniOpsFP8LinearKernel, InfiniOpsInt8LinearKernel
from .eligibility import Kernel
from .experts.hooks import offering_experts, use_our_router
from .integer import InfiniOpsW4LinearKernel, InfiniOpsW8LinearKernel
from .interfaces import (
    AttentionLayer,
    BaseModelLoader,
    LinearBase,
    MLAAttention,
    MoERunner,
    RoutedExperts,
    choose_nvfp4_kernel,
    current_platform,
    envs,
)
from .warm_up import warm_up
from .weight_only import (
    InfiniOpsFP8A16LinearKernel,
    InfiniOpsMXFP4LinearKernel,
    InfiniOpsNVFP4LinearKernel,
    offering_weight_only_nvfp4,
)

_KERNELS = (
    (InfiniOpsW4LinearKernel, interfaces.INTEGER_KERNELS),
    (InfiniOpsW8LinearKernel, interfaces.INTEGER_KERNELS),
    (InfiniOpsInt8LinearKernel, interfaces.INT8_KERNELS),
    (InfiniOpsFP8LinearKernel, interfaces.FP8_KERNELS),
    (InfiniOpsFP8BlockLinearKernel, interfaces.FP8_BLOCK_KERNELS),
    (InfiniOpsFP8A16LinearKernel, interfaces.FP8A16_KERNELS),
    (InfiniOpsMXFP4LinearKernel, interfaces.MXFP4_KERNELS),
    (InfiniOpsNVFP4LinearKernel, interfaces.NVFP4_KERNELS),
)

_logger = interfaces.init_logger("vllm.infiniops")  # vLLM prints only the loggers under its own name.


@cache
def install() -> None:
    """Put our kernel classes first in vLLM's lists, as the first that accepts a layer gets it."""
    for kernel, _ in _KERNELS:
        if inspect.isabstract(kernel):
            raise interfaces.unrecognized(f"needs the unknown kernel method {min(kernel.__abstractmethods__)}")
    if current_platform.is_cuda() or current_platform.is_cpu():
        for kernel, by_platform in _KERNELS:
            by_platform.setdefault(current_platform._enum, []).insert(0, kernel)
        interfaces.replace_function(choose_nvfp4_kernel, offering_weight_only_nvfp4(choose_nvfp4_kernel))
        RoutedExperts._get_quant_method = offering_experts(RoutedExperts._get_quant_method)
        offer_attention()
    # vLLM hashes these getters' results when it compiles, which is after loading. Ray also copies the variable.
    envs.environment_variables["INFINIOPS_VLLM"] = record.cache_key
    BaseModelLoader.load_model = _with_our_last_steps(BaseModelLoader.load_model)


def kernel_of(layer: nn.Module) -> object:
    """Return a layer's kernel, or the quantization method that runs it without one."""
    method = getattr(layer, "scheme", None) or layer.quant_method
    kernels = (
        getattr(method, name, None) for name in ("kernel", "linear_kernel", "fp8_linear", "w8a8_block_fp8_linear")
    )
    return next(filter(None, kernels), method)


def _with_our_last_steps(load_model: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    """vLLM has no hook for the end of loading, and only then is every layer's kernel known."""

    @wraps(load_model)
    def load(loader: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> nn.Module:
        record.reasons.clear()
        model = load_model(loader, vllm_config, *args, **kwargs)
        layers = [layer for layer in model.modules() if getattr(layer, "quant_method", None) is not None]
        ours = [layer for layer in layers if isinstance(kernel_of(layer), Kernel)]
        for runner in model.modules():
            if isinstance(runner, MoERunner) and runner.routed_experts in ours:
                use_our_router(runner)
        backends = [each.attn_backend for each in model.modules() if isinstance(each, AttentionLayer | MLAAttention)]
        any_is_ours = ours or any(issubclass(backend, Capabilities) for backend in backends)
        _logger.log(logging.INFO if any_is_ours else logging.WARNING, "%s", _describe(layers, backends))
        # The CPU's kernels serve every batch, and an offloaded weight may be on the GPU only during a forward pass.
        warm_up([layer for layer in ours if all(each.is_cuda for each in layer.parameters())], vllm_config)
        return model

    return load


def _describe(layers: list[nn.Module], attention_backends: list[type]) -> str:
    ours, theirs = Counter[str](), Counter[str]()
    for layer in layers:
        name = type(kernel := kernel_of(layer)).__name__
        if isinstance(kernel, Kernel):
            ours[name] += 1
        elif isinstance(layer, LinearBase | RoutedExperts):
            theirs[name] += 1
    because = f": {'; '.join(sorted(record.reasons))}" if record.reasons else ""
    backends = Counter(backend.__name__ for backend in attention_backends)
    attention = f"; attention has {_count(backends)}" if backends else ""
    return f"InfiniOps runs {_count(ours)}, and vLLM runs {_count(theirs)}{attention}{because}"


def _count(kernels: Counter[str]) -> str:
    names = ", ".join(f"{count} on {name}" for name, count in kernels.most_common())
    return f"{kernels.total()} layer{'s' * (kernels.total() != 1)}" + (f" ({names})" if names else "")
