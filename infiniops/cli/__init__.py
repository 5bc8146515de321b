"""The `infiniops` command."""

import sys

import typer

from .bench import bench
from .check import check
from .generate import generate
from .info import info
from .quantize import quantize
from .tune import tune

app = typer.Typer(help="Quantized LLM inference.", no_args_is_help=True, add_completion=False)
for command in (generate, quantize, info, check, bench, tune):
    app.command()(command)


def main() -> None:
    """The library's errors name their cause, so a user gets that sentence and no traceback."""
    try:
        app(prog_name="infiniops")
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"infiniops: {' '.join(str(error).split())}")
