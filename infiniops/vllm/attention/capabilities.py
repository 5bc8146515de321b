"""The answers to vLLM's questions that both of our attention backends share."""

from typing import Any, ClassVar

import torch

from ..interfaces import CUSTOM_ATTENTION, MultipleOf, current_config

FP8_CACHES = ("fp8", "fp8_e4m3")
"""vLLM allocates these as bytes."""


class Capabilities:
    """vLLM's base class says no to whatever a backend does not claim, such as encoders and non-causal masks."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_CACHES]

    @staticmethod
    def get_name() -> str:
        """vLLM looks the name up in its own enumeration, which has one entry for plug-ins."""
        return str(CUSTOM_ATTENTION.name)

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        """Smaller pages work, but TMA does not load them."""
        return [MultipleOf(16)]

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False

    @classmethod
    def supports_pcp(cls) -> bool:
        return False

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any
    ) -> str | None:
        """vLLM 0.26 has no question of its own for the last two."""
        config = current_config()
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return "a 16-bit cache of another dtype than the model's not supported"
        if config.parallel_config.decode_context_parallel_size > 1:
            return "decode context parallelism not supported"
        if config.model_config is not None and (config.model_config.is_diffusion or config.model_config.rswa_window):
            return "this model's attention mask not supported"
        return None
