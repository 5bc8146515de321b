"""`infiniops quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from .options import DeviceName, Model
from .stages import Stages


def quantize(
    model: Model,
    output: Annotated[Path, typer.Option(help="The folder to write. A checkpoint that is in it is replaced.")],
    config: Annotated[
        str | None,
        typer.Option(
            help="A preset (w8a8, fp8, fp8_block, w4a16, w4a8), or a YAML or JSON file. "
            "A checkpoint that is quantized already needs none, and is converted."
        ),
    ] = None,
    device: DeviceName = None,
    portable: Annotated[bool, typer.Option(help="Refuse what current compressed-tensors cannot open.")] = True,
) -> None:
    """Quantize a model and save it as compressed-tensors, with its tokenizer."""
    from .. import hf

    output = output.expanduser()
    hf.saving.check_destination(output, model)
    if config is None and not hf.loading.is_quantized(model):
        raise ValueError(f"{model} is in floating point: say how to quantize it, such as with --config w4a16")
    with Stages(model) as stages:
        quantized = hf.load(model, config, device=device, dtype="auto", progress=stages.quantizing)
        stages.begin("Saving")
        hf.save(quantized, output, portable=portable)
    print(f"Saved {model} to {output}")
