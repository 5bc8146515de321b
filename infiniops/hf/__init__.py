"""Hugging Face models: loading and saving them quantized, and generating through our cache, attention and graphs.

`load` and `InfiniOpsConfig` are in loading/, `save` in saving/ and `generate` in generation.py. Loading and saving
build on files/, which gives a model's files from a folder or the Hub, and on architecture/, which inspects a model
without its weights.
"""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "models need the `hf` extra: run `pip install '.[hf]'` in the InfiniOps checkout", name="transformers"
    )

from ..quantization.save_hook import set_writer
from .generation import generate
from .loading.load_model import load
from .loading.quantizer import InfiniOpsConfig
from .saving.save_model import save
from .saving.save_pretrained import save_pretrained

__all__ = ["InfiniOpsConfig", "generate", "load", "save"]

set_writer(save_pretrained)
