"""Plan, then launch: a launcher lists its kernel launches and its workspace, and the runtime runs and caches them.

The runtime repeats a cached plan for later calls that have the same shapes, strides, dtypes and options, with their
addresses in its pointer slots. A launcher must therefore keep three rules:

- It depends on an address only modulo `ALIGNMENT`, and passes every pointer as one of a `Launch`'s tensors.
- It launches nothing itself, and no PyTorch operation of its own touches an output or a workspace.
- It may have PyTorch copy or convert an operand. That is correct but slower, as such a plan is not cached.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

ALIGNMENT = 16

caching_plans: ContextVar[bool] = ContextVar("caching_plans", default=True)


class Launch(NamedTuple):
    tensors: Sequence[Tensor]
    """What its pointer slots point to: operands, outputs, workspaces, or views of any of them."""
    run: Callable[[Sequence[int]], None]
    """Launches on the current stream, with an address for each pointer slot. It must hold no tensor."""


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
        for launch in self.launches:
            launch.run([*map(Tensor.data_ptr, launch.tensors)])


@contextmanager
def without_plan_cache() -> Iterator[None]:
    """Make this thread's calls take the slow path: each is checked, dispatched and planned anew."""
    token = caching_plans.set(False)
    try:
        yield
    finally:
        caching_plans.reset(token)
