"""Reading a YAML or JSON file of settings, within limits that make a refusal quick."""

import json
from collections.abc import Callable, Iterable
from importlib.resources.abc import Traversable
from itertools import chain, islice
from typing import Any

import yaml

MOST_YAML_BYTES = 2**20
MOST_JSON_BYTES = 64 * 2**20
"""The index of a large model's shards takes megabytes."""
MOST_LEVELS = 32
MOST_VALUES = 1_000_000

_TOO_DEEP = f"it is nested more than {MOST_LEVELS} levels deep"
_NOT_TEXT = "it is not plain text in UTF-8, or in UTF-16 with a byte-order mark"


def is_json(name: str) -> bool:
    return name.lower().endswith(".json")


def read_settings_file(file: Traversable) -> Any:
    """JSON if the name says so, and otherwise YAML. For any fault it raises `ValueError`, without the file's name."""
    return parse_json(file) if is_json(file.name) else _parse_yaml(file)


def parse_json(file: Traversable) -> Any:
    try:
        value = json.loads(_read(file, MOST_JSON_BYTES), object_pairs_hook=_without_duplicates)
    except UnicodeError:
        raise ValueError(_NOT_TEXT) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    _check_tree(value, _inside_value)
    return value


def _parse_yaml(file: Traversable) -> Any:
    try:
        loader = _UniqueKeyLoader(_read(file, MOST_YAML_BYTES))
        if (root := loader.get_single_node()) is None:
            return None
        _check_tree(root, _inside_node)  # Before `<<` has copied anything.
        return loader.construct_document(root)
    except yaml.reader.ReaderError:
        raise ValueError(_NOT_TEXT) from None
    except yaml.YAMLError as error:
        hint = "; put quotes round a value that starts with *" * ("alias" in str(error))
        raise ValueError(" ".join(str(error).replace('in "<byte string>", ', "at ").split()) + hint) from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def _read(file: Traversable, most: int) -> bytes:
    with file.open("rb") as stream:
        content = stream.read(most + 1)
    if len(content) > most:
        raise ValueError(f"it is larger than {most // 2**20} MiB")
    return content


def _without_duplicates(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """PyYAML and `json` would keep the last, and say nothing."""
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} appears twice")
        mapping[key] = value
    return mapping


class _UniqueKeyLoader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """It sees a mapping as it was written, before `<<` merges others into it."""
        node = super().compose_mapping_node(anchor)
        _without_duplicates((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node


def _check_tree(root: Any, inside: Callable[[Any], Iterable[Any]]) -> None:
    """An alias counts as all that it stands for, so that a few lines cannot grow into billions of values."""
    level, left = [root], MOST_VALUES
    for _ in range(MOST_LEVELS + 1):
        level = list(islice(chain.from_iterable(map(inside, level)), left + 1))
        if (left := left - len(level)) < 0:
            raise ValueError(f"it holds more than {MOST_VALUES:,} values, counting each use of an alias")
    if level:
        raise ValueError(_TOO_DEEP)


def _inside_value(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _inside_node(node: yaml.Node) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return chain.from_iterable(node.value)
    return node.value if isinstance(node, yaml.SequenceNode) else ()
