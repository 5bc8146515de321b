"""Refusing a key that appears twice, where PyYAML and `json` would keep the last and say nothing."""

from collections.abc import Iterable
from typing import Any

import yaml


def without_duplicates(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} appears twice")
        mapping[key] = value
    return mapping


class UniqueKeyLoader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """It sees a mapping as it was written, before `<<` merges others into it."""
        node = super().compose_mapping_node(anchor)
        without_duplicates((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node
