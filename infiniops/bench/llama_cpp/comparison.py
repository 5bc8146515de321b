"""Timing both sides in turns, and the table of the results."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from . import ours
from .shapes import SHAPES
from .theirs import LlamaCpp, write_model

_TYPES = {"w8a8": "Q8_0", "w4a16": "Q4_0"}
"""llama.cpp's counterpart of each scheme."""
_TESTS = {"decoding": (0, 64), "prompt": (512, 0)}
"""The tokens of the prompt and the new ones, as `llama-bench` takes them."""
_COLUMNS = "{:<14}{:<7}{:<11}{:<10}{:>10}{:>11}{:>7}"


def compare(llama_cpp: LlamaCpp, rounds: int) -> Iterator[str]:
    """Yield the table's lines as they are measured. Rates are medians, and a ratio above 1 means that we are faster."""
    yield _COLUMNS.format("shape", "scheme", " against", "tokens/s", "infiniops", "llama.cpp", "ratio")
    for name, shape in SHAPES.items():
        with TemporaryDirectory(prefix="infiniops-") as folder:
            write_model(floats := Path(folder, "F16.gguf"), shape)
            for scheme, kind in _TYPES.items():
                file, model = llama_cpp.quantize(floats, kind), ours.build_model(shape, scheme)
                for test, tokens in _TESTS.items():
                    ours.rate(model, *tokens)  # This builds the kernels. `llama-bench` has a warm-up of its own.
                    rates = [(ours.rate(model, *tokens), llama_cpp.rate(file, *tokens)) for _ in range(rounds)]
                    own, other = map(median, zip(*rates, strict=True))
                    yield _COLUMNS.format(
                        name, scheme, f" {kind}", test, f"{own:.1f}", f"{other:.1f}", f"{own / other:.2f}"
                    )
                del model
