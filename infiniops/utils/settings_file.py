"""Parses YAML and JSON settings files, with limits on size and depth that bound the time and memory it takes."""

import json
from collections.abc import Callable, Iterable
from importlib.resources.abc import Traversable
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml

from .messages import brief

JsonObject = dict[str, Any]

MAX_YAML_BYTES = 2**20
MAX_YAML_VALUES = 100_000
MAX_JSON_BYTES = 64 * 2**20
MAX_JSON_VALUES = 500_000
"""The JSON limits are higher because the index of a large model's shards takes megabytes."""
MAX_NON_ASCII_JSON_BYTES = 24 * 2**20
"""One character past ASCII can make Python hold the whole text at four bytes a character."""
MAX_DEPTH = 32

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_TOO_MANY = "it holds more than {:,} values"
_NOT_TEXT = "it is not plain text in UTF-8, or in UTF-16 with a byte-order mark"


def is_json(name: str) -> bool:
    return name.lower().endswith(".json")


def read_settings_file(file: Traversable) -> Any:
    """Parse a .json file as JSON and any other as YAML. A fault raises `ValueError`, which does not name the file."""
    return _parse_json(file) if is_json(file.name) else _parse_yaml(file)


def read_json_object(path: Path | None) -> JsonObject:
    """Return an empty object if there is no file. Any encoding of JSON works, with or without a byte-order mark."""
    try:
        keys = {} if path is None else _parse_json(path)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(keys, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(keys).__name__}")
    return keys


def _parse_json(file: Traversable) -> Any:
    try:
        value = json.loads(_read_json(file), object_pairs_hook=_without_duplicates)
    except UnicodeError:
        raise ValueError(_NOT_TEXT) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    _check_tree(value, _json_children, MAX_JSON_VALUES)
    return value


def _parse_yaml(file: Traversable) -> Any:
    content = _read(file, MAX_YAML_BYTES)
    try:
        _check_events(content)
        loader = _Loader(content)
        if (root := loader.get_single_node()) is None:
            return None
        _check_tree(root, _yaml_children, MAX_YAML_VALUES)  # This must come before merge keys (`<<`) copy anything.
        return loader.construct_document(root)
    except yaml.reader.ReaderError:
        raise ValueError(_NOT_TEXT) from None
    except yaml.YAMLError as error:
        raise ValueError(_explain(error, content)) from None


def _explain(error: yaml.YAMLError, content: bytes) -> str:
    """Add hints, because libyaml gives an error's position but not the character, which may be invisible."""
    hints = {
        "put quotes round a value that starts with *": "alias" in str(error),
        "indent with spaces, not tabs": b"\n\t" in content,
        "replace its no-break spaces with plain ones": "\N{NO-BREAK SPACE}".encode() in content,
    }
    message = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
    return "; ".join([message, *(hint for hint, applies in hints.items() if applies)])


class _Loader(yaml.CSafeLoader):
    """Reads numbers as decimal. YAML 1.1 reads 064 as octal, and 1:4 in base 60, which takes quadratic time."""

    def construct_number(self, node: Any) -> int | float | str:
        text = str(self.construct_scalar(node))
        if ":" in text:
            return text
        if node.tag.endswith("float"):
            return self.construct_yaml_float(node)
        return self.construct_yaml_int(node) if "x" in text or "b" in text else int(text.replace("_", ""))


for _kind in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_number)


def _read(file: Traversable, limit: int) -> bytes:
    with file.open("rb") as stream:
        content = stream.read(limit + 1)
    if len(content) > limit:
        raise ValueError(f"it is larger than {limit // 2**20} MiB")
    return content


def _read_json(file: Traversable) -> bytes:
    """A parsed value takes far more memory than its text, so values are counted first, by commas and brackets."""
    content = _read(file, MAX_JSON_BYTES)
    if len(content) > MAX_NON_ASCII_JSON_BYTES and not content.isascii():
        raise ValueError(f"it is larger than {MAX_NON_ASCII_JSON_BYTES // 2**20} MiB, and not ASCII")
    if sum(map(content.count, b",[{")) > MAX_JSON_VALUES:
        raise ValueError(_TOO_MANY.format(MAX_JSON_VALUES) + ", by its commas and brackets")
    return content


def _without_duplicates(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Refuse duplicate keys, of which PyYAML and `json` would silently keep the last."""
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {brief(key)} appears twice")
        mapping[key] = value
    return mapping


def _check_events(content: bytes) -> None:
    """Check the limits before the tree is built, because that is slow and libyaml does not limit its recursion."""
    depth = values = 0
    for event in yaml.parse(content, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        values += isinstance(event, yaml.NodeEvent)
        if depth > MAX_DEPTH + 1:
            raise ValueError(_TOO_DEEP)
        if values > MAX_YAML_VALUES:
            raise ValueError(_TOO_MANY.format(MAX_YAML_VALUES))


def _check_tree(root: Any, children: Callable[[Any], Iterable[Any]], limit: int) -> None:
    """Count an alias as all that it expands to, so that a few lines cannot grow into billions of values."""
    level, left = [root], limit
    for _ in range(MAX_DEPTH + 1):
        level = list(islice(chain.from_iterable(map(children, level)), left + 1))
        if (left := left - len(level)) < 0:
            raise ValueError(_TOO_MANY.format(limit) + ", counting each use of an alias")
    if level:
        raise ValueError(_TOO_DEEP)


def _json_children(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _yaml_children(node: yaml.Node) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        _without_duplicates([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return chain.from_iterable(node.value)
    return node.value if isinstance(node, yaml.SequenceNode) else ()
