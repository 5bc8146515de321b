"""`infiniops quantize`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress


def quantize(
    model: Annotated[str, typer.Argument(help="A model on the Hugging Face Hub, or a folder.")],
    output: Annotated[Path, typer.Option(help="The folder to write. A checkpoint that is in it is replaced.")],
    config: Annotated[
        str | None,
        typer.Option(
            help="A preset (w8a8, fp8, fp8_block, w4a16, w4a8), or a YAML or JSON file. "
            "A checkpoint that is quantized already needs none, and is converted."
        ),
    ] = None,
    device: Annotated[str | None, typer.Option(help="By default, the GPU where there is one.")] = None,
    portable: Annotated[bool, typer.Option(help="Refuse what current compressed-tensors cannot open.")] = True,
) -> None:
    """Quantize a model and save it as compressed-tensors, with its tokenizer."""
    from .. import hf  # First, as it says so if the extra is missing.

    # isort: split
    import transformers

    transformers.logging.disable_progress_bar()
    output = output.expanduser()
    hf.saving.check_destination(output, model)
    if config is None and not hf.loading.is_quantized(model):
        raise ValueError(f"{model} is in floating point: say how to quantize it, such as with --config w4a16")
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(f"Loading {model}", total=None)

        def show(done: int, total: int) -> None:
            progress.update(task, description="Quantizing", completed=done, total=total)

        quantized = hf.load(model, config, device=device, dtype="auto", progress=show)
        progress.reset(task, description="Saving", total=None)
        hf.save(quantized, output, portable=portable)
    print(f"Saved {model} to {output}")
