"""Deciding whether a layer runs on our kernel or stays on vLLM's."""

from typing import Any

import torch

from ..backend import NO_OPTIONS, PLAIN, Call, Gemm
from ..backend.call import Problem
from ..device import Device, describe_device, resolve_device
from ..runtime.dispatch import forced_backend, survey
from . import record
from .interfaces import current_config, current_platform, envs, get_model_architecture

_PROCESSED_FORMATS = (
    "ipc_cache",
    "model_share",
    "modelexpress",
    "runai_streamer_sharded",
    "sharded_state",
    "tensorizer",
)
"""These load formats carry tensors that some kernel has already rearranged."""

_SLOWER_THAN_VLLM = ("nvidia", "reference")
"""These backends, Triton's and plain PyTorch's, serve a layer only if they are forced."""

TYPICAL_GEMM = Gemm(4096, 4096)
"""vLLM does not tell an int8 or FP4 kernel class the layer's shape."""


class Kernel:
    """Answers vLLM's questions about a kernel class. A subclass gives its own reasons in `declines`."""

    @classmethod
    def declines(cls, config: Any) -> str | None:
        raise NotImplementedError

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        """`can_implement` judges the device, because the answer depends on the layer."""
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        if reason := _engine_declines() or cls.declines(config):
            record.declined(reason)
        return reason is None, reason

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return False

    def input_quant_key(self) -> None:
        """No layer may hand this kernel activations that are already quantized."""


def current_device() -> Device:
    return describe_device(resolve_device(current_platform.device_type))


def load_format() -> str | None:
    return None if (config := current_config()) is None else str(config.load_config.load_format)


def model_dtype() -> torch.dtype:
    config = current_config()
    return torch.get_default_dtype() if config is None or config.model_config is None else config.model_config.dtype


def groups_decline(group_size: int, *inputs: int) -> str | None:
    if group_size != -1 and group_size % 16:
        return f"the group size {group_size} is no multiple of 16"
    if group_size != -1 and any(size % group_size for size in inputs):
        return f"the group size {group_size} does not divide a layer's inputs"
    return None


def fp8_declines() -> str | None:
    """vLLM then leaves the activations in 16 bits."""
    device = current_device()
    return "this GPU has no fp8 arithmetic" if device.kind == "cuda" and not device.has_fp8 else None


def fp4_declines() -> str | None:
    native = current_platform.is_cuda() and current_platform.has_device_capability(100)
    return "this GPU has FP4 arithmetic, which only vLLM's kernels use" if native else None


def backends_decline(
    operator: str, dtype: torch.dtype, problem: Problem, options: frozenset[str] = NO_OPTIONS
) -> str | None:
    accepted, reasons = survey(Call(operator, current_device(), dtype, 1, problem, PLAIN, options))
    if forced := forced_backend():
        return f"the forced backend {forced} {reasons[forced]}" if forced in reasons else None
    if any(candidate.backend not in _SLOWER_THAN_VLLM for candidate in accepted):
        return None
    declined = ", ".join(f"{name}: {why}" for name, why in reasons.items())
    return f"no backend that is faster than vLLM's kernels can run {operator} ({declined})"


def model_with_own_kernels() -> str | None:
    """Name the model if it is under `vllm.models`, whose own kernels may expect DeepGEMM's or FlashInfer's layout."""
    if (config := current_config()) is None or config.model_config is None:
        return None
    model_class, name = get_model_architecture(config.model_config)
    return str(name) if model_class.__module__.startswith("vllm.models.") else None


def _engine_declines() -> str | None:
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and the order of our sums depends on the batch size"
    if load_format() in _PROCESSED_FORMATS:
        return f"the load format {load_format()} holds weights in a kernel's own layout"
    return None
