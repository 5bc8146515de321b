"""The formats of quantized checkpoints: their settings, and their tensors as our layers. It needs no `transformers`."""

from .format import Format
from .settings import CACHE_KEY, SETTINGS_FILES, Settings, config_of_folder, read_json, read_settings
from .stored_layer import StoredLayer

__all__ = [
    "CACHE_KEY",
    "SETTINGS_FILES",
    "Format",
    "Settings",
    "StoredLayer",
    "config_of_folder",
    "read_json",
    "read_settings",
]
