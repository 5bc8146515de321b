"""The registry of case generators. A generator is a function, named for its operator, that draws one case."""

from collections.abc import Callable
from typing import NamedTuple

from .case import Case
from .draw import Draw

DrawCase = Callable[[Draw], Case]


class CaseGenerator(NamedTuple):
    draw_case: DrawCase
    large: tuple[str, ...]


GENERATORS: dict[str, CaseGenerator] = {}


def case_generator(*, large: tuple[str, ...]) -> Callable[[DrawCase], DrawCase]:
    """Register the decorated function as the generator of the operator that has its name.

    `large` lists the operands that grow past 2^31 elements in real use, by the names that it gives to `Draw.place`.
    """

    def register(draw_case: DrawCase) -> DrawCase:
        GENERATORS[draw_case.__name__] = CaseGenerator(draw_case, large)
        return draw_case

    return register
