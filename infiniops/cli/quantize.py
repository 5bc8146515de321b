"""`infiniops quantize`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from ..paths import expand_path
from .options import CONFIG_HELP, DeviceName, Model
from .stages import Stages


def quantize(
    model: Model,
    output: Annotated[str, typer.Option(help="The folder to write. A quantized checkpoint in it is replaced.")],
    config: Annotated[
        str | None,
        typer.Option(help=f"{CONFIG_HELP} A checkpoint that is quantized already needs none, and is converted."),
    ] = None,
    device: DeviceName = None,
    portable: Annotated[bool, typer.Option(help="Refuse what current compressed-tensors cannot open.")] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace even a floating-point model.")] = False,
) -> None:
    """Quantize a model and save it as compressed-tensors, with its tokenizer."""
    from .. import hf

    folder, files = Path(expand_path("--output", output)), hf.files.ModelFiles(model)
    hf.saving.check_destination(folder, files.source)
    if not overwrite and hf.files.holds_float_model(folder):
        raise FileExistsError(
            f"{folder} holds a floating-point model, which would be lost; choose another folder, or add --overwrite"
        )
    if config is None and not files.settings.quantizes_weights:
        raise ValueError(f"{model} is in floating point: say how to quantize it, such as with --config w4a16")
    with Stages(model) as stages:
        quantized = hf.load(model, config, device=device, dtype="auto", progress=stages.quantizing)
        stages.begin("Saving")
        with _termination_interrupts():
            hf.save(quantized, folder, portable=portable)
    print(f"Saved {model} to {folder}")


@contextmanager
def _termination_interrupts() -> Iterator[None]:
    """So that `kill`, or a job's time limit, lets a save clear up as Ctrl-C does."""
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)
