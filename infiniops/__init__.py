"""Quantized LLM inference operators behind one PyTorch API."""

from importlib import import_module
from types import ModuleType

from . import migrations, nn  # noqa: F401 (importing `migrations` registers them)
from .backend import QuantizedWeight
from .config import QuantizationConfig
from .formats.w4 import W4Weight
from .nn.functional import *  # noqa: F403 (the operators)
from .quantization.convert import quantize_
from .quantization.weights import quantize_weight
from .runtime.capture import capture
from .runtime.catalog import OPERATORS
from .runtime.discovery import available_backends
from .runtime.dispatch import BackendError, use_backend
from .runtime.explain import explain

__all__ = [
    "BackendError",
    "QuantizationConfig",
    "QuantizedWeight",
    "W4Weight",
    "available_backends",
    "capture",
    "explain",
    "nn",
    "quantize_",
    "quantize_weight",
    "use_backend",
]
__all__ += sorted(OPERATORS)


def __getattr__(name: str) -> ModuleType:
    """`infiniops.hf` needs transformers, so it is imported when it is first named."""
    if name == "hf":
        return import_module(".hf", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
