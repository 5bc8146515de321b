"""Reading a YAML or JSON file of settings, within limits that make any answer quick."""

import json
from collections.abc import Callable, Iterable
from importlib.resources.abc import Traversable
from itertools import chain, islice
from typing import Any

import yaml

from .messages import brief

MOST_YAML_BYTES = 2**20
MOST_YAML_VALUES = 100_000
MOST_JSON_BYTES = 64 * 2**20
MOST_JSON_VALUES = 500_000
"""The index of a large model's shards takes megabytes."""
MOST_WIDE_JSON_BYTES = 24 * 2**20
"""One character past ASCII can make Python hold the whole text at four bytes a character."""
MOST_LEVELS = 32

_TOO_DEEP = f"it is nested more than {MOST_LEVELS} levels deep"
_TOO_MANY = "it holds more than {:,} values"
_NOT_TEXT = "it is not plain text in UTF-8, or in UTF-16 with a byte-order mark"


def is_json(name: str) -> bool:
    return name.lower().endswith(".json")


def read_settings_file(file: Traversable) -> Any:
    """JSON if the name says so, and otherwise YAML. For any fault it raises `ValueError`, without the file's name."""
    return parse_json(file) if is_json(file.name) else _parse_yaml(file)


def parse_json(file: Traversable) -> Any:
    try:
        value = json.loads(_read_json(file), object_pairs_hook=_without_duplicates)
    except UnicodeError:
        raise ValueError(_NOT_TEXT) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    _check_tree(value, _inside_value, MOST_JSON_VALUES)
    return value


def _parse_yaml(file: Traversable) -> Any:
    content = _read(file, MOST_YAML_BYTES)
    try:
        _check_events(content)
        loader = _Loader(content)
        if (root := loader.get_single_node()) is None:
            return None
        _check_tree(root, _inside_node, MOST_YAML_VALUES)  # Before `<<` has copied anything.
        return loader.construct_document(root)
    except yaml.reader.ReaderError:
        raise ValueError(_NOT_TEXT) from None
    except yaml.YAMLError as error:
        raise ValueError(_explain(error, content)) from None


def _explain(error: yaml.YAMLError, content: bytes) -> str:
    """libyaml gives the place, but not the character, which may be invisible there."""
    hints = {
        "put quotes round a value that starts with *": "alias" in str(error),
        "indent with spaces, not tabs": b"\n\t" in content,
        "replace its no-break spaces with plain ones": "\N{NO-BREAK SPACE}".encode() in content,
    }
    message = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
    return "; ".join([message, *(hint for hint, applies in hints.items() if applies)])


class _Loader(yaml.CSafeLoader):
    """Numbers are decimal. YAML 1.1 reads 064 as 52, and 1:4 as 64 at a cost that grows with the length squared."""

    def construct_number(self, node: Any) -> int | float | str:
        text = str(self.construct_scalar(node))
        if ":" in text:
            return text
        if node.tag.endswith("float"):
            return self.construct_yaml_float(node)
        return self.construct_yaml_int(node) if "x" in text or "b" in text else int(text.replace("_", ""))


for _kind in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_number)


def _read(file: Traversable, most: int) -> bytes:
    with file.open("rb") as stream:
        content = stream.read(most + 1)
    if len(content) > most:
        raise ValueError(f"it is larger than {most // 2**20} MiB")
    return content


def _read_json(file: Traversable) -> bytes:
    """A parsed value takes far more memory than its text, so values are counted first, by the marks before them."""
    content = _read(file, MOST_JSON_BYTES)
    if len(content) > MOST_WIDE_JSON_BYTES and not content.isascii():
        raise ValueError(f"it is larger than {MOST_WIDE_JSON_BYTES // 2**20} MiB, and not ASCII")
    if sum(map(content.count, b",[{")) > MOST_JSON_VALUES:
        raise ValueError(_TOO_MANY.format(MOST_JSON_VALUES) + ", by its commas and brackets")
    return content


def _without_duplicates(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """PyYAML and `json` would keep the last, and say nothing."""
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {brief(key)} appears twice")
        mapping[key] = value
    return mapping


def _check_events(content: bytes) -> None:
    """The limits, before a tree is built: that is slow, and libyaml's recursion has no guard of its own."""
    depth = values = 0
    for event in yaml.parse(content, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        values += isinstance(event, yaml.NodeEvent)
        if depth > MOST_LEVELS + 1:
            raise ValueError(_TOO_DEEP)
        if values > MOST_YAML_VALUES:
            raise ValueError(_TOO_MANY.format(MOST_YAML_VALUES))


def _check_tree(root: Any, inside: Callable[[Any], Iterable[Any]], most: int) -> None:
    """An alias counts as all that it stands for, so that a few lines cannot grow into billions of values."""
    level, left = [root], most
    for _ in range(MOST_LEVELS + 1):
        level = list(islice(chain.from_iterable(map(inside, level)), left + 1))
        if (left := left - len(level)) < 0:
            raise ValueError(_TOO_MANY.format(most) + ", counting each use of an alias")
    if level:
        raise ValueError(_TOO_DEEP)


def _inside_value(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _inside_node(node: yaml.Node) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        _without_duplicates([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return chain.from_iterable(node.value)
    return node.value if isinstance(node, yaml.SequenceNode) else ()
