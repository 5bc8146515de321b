"""The `infiniops` command."""

import io
import re
import sys
import warnings

import torch
import typer

from .bench import bench
from .check import check
from .generate import generate
from .info import info
from .quantize import quantize
from .serve import serve
from .tune import tune

app = typer.Typer(
    help="Quantized LLM inference.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, serve, quantize, info, check, bench, tune):
    app.command()(command)


def main() -> None:
    """Run the command. The library's errors name their cause, so they are printed as one line with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack characters of an answer, a path or a unit.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(prog_name="infiniops")
    except torch.OutOfMemoryError as error:
        sys.exit(f"infiniops: {_out_of_memory(str(error))}")
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"infiniops: {' '.join(str(error).split())}")


def _show_warning(message: Warning | str, *source: object, **more: object) -> None:
    print(f"infiniops: warning: {message}", file=sys.stderr)


def _out_of_memory(message: str) -> str:
    """Shorten PyTorch's paragraph to one line. The exception has no fields for the sizes, so they are parsed."""
    size = r"([\d.]+ \w+)"
    sizes = re.search(rf"allocate {size}.* total capacity of {size} of which {size} is free", message, re.DOTALL)
    needed = f": {sizes[1]} more was needed, with {sizes[3]} of its {sizes[2]} free" if sizes else ""
    return f"the GPU is out of memory{needed}; try a smaller model, scheme or size, or --device cpu"
