"""Quantized LLM inference operators behind one PyTorch API."""

from importlib import import_module
from types import ModuleType

from . import migrations, nn  # noqa: F401 (importing `migrations` registers them)
from .backend import QuantizedWeight
from .config import QuantizationConfig
from .formats.w4 import W4Weight
from .nn.functional import (
    add_rms_norm,
    attention_decode,
    grouped_scaled_mm,
    linear,
    linear_fp8,
    linear_w4,
    linear_w8a8i8,
    quantize_fp8,
    quantize_int8,
    rotate_and_cache,
    scaled_mm,
    silu_mul,
    write_kv_cache,
)
from .quantization.convert import quantize_
from .quantization.weights import quantize_weight
from .runtime.capture import capture
from .runtime.discovery import available_backends
from .runtime.dispatch import BackendError, use_backend
from .runtime.explain import explain

__all__ = [
    "BackendError",
    "QuantizationConfig",
    "QuantizedWeight",
    "W4Weight",
    "add_rms_norm",
    "attention_decode",
    "available_backends",
    "capture",
    "explain",
    "grouped_scaled_mm",
    "linear",
    "linear_fp8",
    "linear_w4",
    "linear_w8a8i8",
    "nn",
    "quantize_",
    "quantize_fp8",
    "quantize_int8",
    "quantize_weight",
    "rotate_and_cache",
    "scaled_mm",
    "silu_mul",
    "use_backend",
    "write_kv_cache",
]


def __getattr__(name: str) -> ModuleType:
    """`infiniops.hf` needs transformers, so it is imported when it is first named."""
    if name == "hf":
        return import_module(".hf", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
