"""Plan, then launch: a launcher lists its kernel launches and its workspace, and the runtime runs and caches them.

The runtime repeats a cached plan for later calls that have the same shapes, strides, dtypes and options, with their
addresses in its pointer slots. A launcher must therefore keep three rules:

- It depends on addresses only modulo `ALIGNMENT` and through which operands have the same one, and passes every pointer
  as one of a `Launch`'s tensors.
- It launches nothing itself, and no PyTorch operation of its own touches an output or a workspace.
- It may have PyTorch copy or convert an operand. That is correct but slower, as such a plan is not cached.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, starmap
from typing import Any, NamedTuple, Self

from torch import Tensor

ALIGNMENT = 16

caching_plans: ContextVar[bool] = ContextVar("caching_plans", default=True)


class Launch(NamedTuple):
    tensors: Sequence[Tensor]
    """What its pointer slots point to: operands, outputs, workspaces, or views of any of them."""
    run: Callable[[Sequence[int]], None]
    """Launches on the current stream, with an address for each pointer slot. It must hold no tensor."""


class Chainable(ABC):
    """A `Launch.run` that can run along with others of its class, with no Python between them.

    The replay of a decoding step on a CPU chains them, as a CUDA graph does a GPU's launches.
    """

    @classmethod
    @abstractmethod
    def chain(cls, launches: Sequence[tuple[Self, Sequence[int]]]) -> Callable[[], None]:
        """Return a function that runs these launches in order, each with its addresses."""

    def __call__(self, addresses: Sequence[int]) -> None:
        self.chain([(self, addresses)])()


@dataclass(slots=True)
class Plan:
    launches: list[Launch] = field(default_factory=list)
    workspaces: list[Tensor] = field(default_factory=list)
    cacheable: bool = True
    """A launcher clears this if one of its launches ignores the addresses that it is given."""

    def workspace(self, tensor: Tensor) -> Tensor:
        """Declare a new, uninitialized tensor that only the launches touch. Each run gets its own."""
        self.workspaces.append(tensor)
        return tensor

    def launch(self, tensors: Sequence[Tensor], run: Callable[[Sequence[int]], None]) -> None:
        """Add a `Launch`. They run in the order in which they are added."""
        self.launches.append(Launch(tensors, run))

    def run(self) -> None:
        for step in bind_launches((run, [*map(Tensor.data_ptr, tensors)]) for tensors, run in self.launches):
            step()


def bind_launches(launches: Iterable[tuple[Any, Sequence[int]]]) -> Iterator[Callable[[], None]]:
    """Yield functions that make these launches in order, given each one's `run` and addresses."""
    for kind, alike in groupby(launches, lambda launch: type(launch[0])):
        group = list(alike)
        yield from [kind.chain(group)] if issubclass(kind, Chainable) else starmap(partial, group)


@contextmanager
def without_plan_cache() -> Iterator[None]:
    """Make this thread's calls take the slow path: each is checked, dispatched and planned anew."""
    token = caching_plans.set(False)
    try:
        yield
    finally:
        caching_plans.reset(token)
