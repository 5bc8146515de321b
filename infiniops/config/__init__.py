"""What to quantize and how.

`QuantizationConfig` is the user's choice of schemes. `CheckpointSettings` holds what a quantized checkpoint's JSON
files say, and gives a `LayerScheme` for each of its layers. Nothing here reads a tensor: `checkpoints/` does that.
"""

from .checkpoint_settings import KV_CACHE_KEY, SETTINGS_FILES, CheckpointSettings, read_checkpoint_settings
from .patterns import matches
from .quantization_config import ConfigLike, QuantizationConfig
from .schemes import KV_CACHES, SCHEMES, LayerNames, LayerScheme

__all__ = [
    "KV_CACHES",
    "KV_CACHE_KEY",
    "SCHEMES",
    "SETTINGS_FILES",
    "CheckpointSettings",
    "ConfigLike",
    "LayerNames",
    "LayerScheme",
    "QuantizationConfig",
    "matches",
    "read_checkpoint_settings",
]

# Pickles record this public path, as they always have. `torch.load` also matches its allowed classes by it.
QuantizationConfig.__module__ = __name__
