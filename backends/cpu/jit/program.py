"""A sequence of kernels with their arguments, laid out as the table that the threads go through."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple, Self

from infiniops.backend.plan import Chainable

from . import threads

Place = tuple[int, int]
"""Which of a launch's addresses a pointer follows, and its distance from it in bytes."""


class Invocation(NamedTuple):
    """A kernel with its arguments."""

    address: int
    arguments: list[int]
    pointers: dict[int, Place]
    """The arguments that are filled in for each launch, by their position."""
    tasks: int
    scratch_bytes: int


class Program(Chainable):
    def __init__(self, invocations: Sequence[Invocation], worker: int) -> None:
        self._invocations, self._worker = invocations, worker
        self._scratch_bytes = max(each.scratch_bytes for each in invocations)
        self._parallel = any(each.tasks > 1 for each in invocations)

    @classmethod
    def join(cls, parts: Iterable[tuple[Self, Sequence[Place]]]) -> Self:
        """Put programs in sequence. Each comes with the places of its own addresses among those of the result."""
        invocations = []
        for program, places in parts:
            for each in program._invocations:
                moved = {at: (places[i][0], places[i][1] + offset) for at, (i, offset) in each.pointers.items()}
                invocations.append(each._replace(pointers=moved))
        return cls(invocations, program._worker)

    @classmethod
    def chain(cls, launches: Sequence[tuple[Self, Sequence[int]]]) -> Callable[[], None]:
        program, addresses = launches[0]
        if len(launches) > 1:  # Every address is a distance from zero.
            program, addresses = cls.join((each, [(0, at) for at in given]) for each, given in launches), [0]
        template, pointers, steps = program._layout
        table = template[:]
        for position, index, offset in pointers:
            table[position] = addresses[index] + offset
        return partial(program._run, table, steps)

    def _run(self, table: "array[int]", steps: int) -> None:
        threads.run(self._worker, table.buffer_info()[0], steps, self._scratch_bytes, self._parallel)

    @cached_property
    def _layout(self) -> tuple["array[int]", list[tuple[int, int, int]], int]:
        """Return the table, where its pointers go, and its number of steps.

        For each step, it has the first kernel, the end of the kernels and the number of tasks. Then each kernel has its
        address and the position of its arguments, which come last.
        """
        steps: list[list[int]] = []
        for index, each in enumerate(self._invocations):
            if each.tasks == 1 and steps and steps[-1][2] == 1:  # One thread runs both, so none waits between them.
                steps[-1][1] += 1
            else:
                steps.append([index, index + 1, each.tasks])
        table, pointers = array("q", [field for step in steps for field in step]), []
        sizes = [len(each.arguments) for each in self._invocations]
        for each, start in zip(self._invocations, accumulate(sizes, initial=len(table) + 2 * len(sizes)), strict=False):
            table.extend((each.address, start))
            pointers += [(start + position, *place) for position, place in each.pointers.items()]
        for each in self._invocations:
            table.extend(each.arguments)
        return table, pointers, len(steps)
