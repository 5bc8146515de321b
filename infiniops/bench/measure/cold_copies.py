"""Keeping the cache cold, as it is for a model's layer: each call reads another copy of the large operands."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch

from ...utils.arithmetic import ceil_div

_MOST_COPIES = 256
_ASSUMED_CACHE_BYTES = 32 * 2**20


def cold_bytes(device: torch.device) -> int:
    """The bytes that must be read to leave the cache cold: four times the last-level cache."""
    if device.type != "cuda":
        return 4 * _ASSUMED_CACHE_BYTES
    return 4 * int(torch.cuda.get_device_properties(device).L2_cache_size)


class ColdCopies:
    """Makes copies of operands, and shares them among all who pass the same tensor or quantized weight."""

    def __init__(self) -> None:
        self._copies: dict[int, list[Any]] = {}

    def calls(
        self, function: Callable[..., object], operands: Sequence[Any], bytes_read: int | None = None
    ) -> list[Callable[[], object]]:
        """Bind `function` to each of enough copies of `operands` to overflow the cache with what it reads."""
        bytes_read = bytes_read or sum(each.nbytes for each in operands)
        count = min(ceil_div(cold_bytes(operands[0].device), bytes_read), _MOST_COPIES)
        return [partial(function, *each) for each in zip(*(self._of(each, count) for each in operands), strict=True)]

    def _of(self, operand: Any, count: int) -> list[Any]:
        copies = self._copies.setdefault(id(operand), [operand])
        copies += [deepcopy(operand) for _ in range(count - len(copies))]
        return copies[:count]
