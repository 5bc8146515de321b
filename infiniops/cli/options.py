"""The arguments that several commands take alike."""

from typing import Annotated

import typer

from ..config import SCHEMES

CONFIG_HELP = f"A preset ({', '.join(SCHEMES)}), or a YAML or JSON file."

Model = Annotated[str, typer.Argument(help="A model on the Hugging Face Hub, or a folder.")]
DeviceName = Annotated[str | None, typer.Option(help="By default, the GPU where there is one.")]
