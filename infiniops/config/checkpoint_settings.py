"""Finds a checkpoint's quantization settings, in config.json or in a file of their own, and parses them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ..utils.messages import require_supported
from ..utils.settings_file import JsonObject, read_json_object
from .parsers import Parser, parse
from .schemes import KV_CACHES

KV_CACHE_KEY = "infiniops_kv_cache"
"""Our own key in config.json, which other readers ignore. A `kv_cache_scheme` would make them expect stored scales."""
SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")

INLINE_KEYS = ("quantization_config", "compression_config")


class CheckpointSettings(NamedTuple):
    source: str
    """The checkpoint's name or folder, for error messages."""
    model_config: JsonObject
    """The contents of config.json, without the quantization settings."""
    parser: Parser | None
    """None if the checkpoint has no quantization settings."""
    kv_cache: str | None

    @property
    def weights_name(self) -> str:
        return (self.parser or Parser).weights_name

    @property
    def quantizes_weights(self) -> bool:
        """A checkpoint can have settings that quantize only the KV cache, or nothing at all."""
        return self.parser is not None and self.parser.quantizes_weights


def read_checkpoint_settings(source: str, find_file: Callable[[str], Path | None]) -> CheckpointSettings:
    """`find_file` gives the path of one of the checkpoint's files by its name, or None if there is no such file."""
    model_config = read_json_object(find_file("config.json"))
    separate = next((read_json_object(path) for name in SETTINGS_FILES if (path := find_file(name))), {})
    with prefix_errors(source):
        configs = (model_config, model_config.get("text_config") or {})
        found = [config.pop(key, None) for config in configs for key in INLINE_KEYS]
        parser = parse(next(filter(None, found), {}), separate)
        kv_cache = model_config.pop(KV_CACHE_KEY, parser and parser.kv_cache)
        require_supported(KV_CACHE_KEY, kv_cache, [*KV_CACHES, None])
    return CheckpointSettings(source, model_config, parser, kv_cache)


@contextmanager
def prefix_errors(place: str) -> Iterator[None]:
    """Name the checkpoint or the layer at the start of an error's message."""
    try:
        yield
    except NotImplementedError as error:
        raise NotImplementedError(f"{place}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    except (AttributeError, KeyError, TypeError) as error:  # A setting of the wrong JSON type raises one of these.
        raise ValueError(f"{place}: the quantization settings are malformed: {error!r}") from error
