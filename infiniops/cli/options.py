"""The arguments that several commands take alike."""

from typing import Annotated

import typer

Model = Annotated[str, typer.Argument(help="A model on the Hugging Face Hub, or a folder.")]
DeviceName = Annotated[str | None, typer.Option(help="By default, the GPU where there is one.")]
