"""Bringing tokens to the host without leaving the device idle."""

from collections import deque
from collections.abc import Generator, Iterable

import torch
from torch import Tensor

_STEPS_AHEAD = {"cuda": 1}
"""How many later steps a device is given before the host waits for a token."""


def read_back(tokens: Iterable[Tensor]) -> Generator[list[list[int]], None, None]:
    """The rows of each tensor, which the next step may overwrite. The first come at once, as a user waits for them.

    A reader that stops early wastes the steps that are ahead. Closing the generator waits for them.
    """
    copies: deque[_Copy] = deque()
    try:
        for index, each in enumerate(tokens):
            copies.append(_Copy(each))
            if index == 0 or len(copies) > _STEPS_AHEAD.get(each.device.type, 0):
                yield copies.popleft().wait()
        while copies:
            yield copies.popleft().wait()
    finally:
        for copy in copies:
            copy.wait()


class _Copy:
    """From a GPU, it goes to pinned memory when the stream gets to it."""

    def __init__(self, tensor: Tensor) -> None:
        self._values = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> list[list[int]]:
        if self._done is not None:
            self._done.synchronize()
        return self._values.tolist()
