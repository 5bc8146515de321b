"""The arguments that several commands take alike."""

from typing import Annotated

import typer

from ..config import SCHEMES

CONFIG_HELP = f"A preset ({', '.join(SCHEMES)}), or a YAML or JSON file."


def holding_values(device: str | None) -> str | None:
    if device == "meta":
        raise ValueError("--device meta holds no values; expected one such as 'cpu', 'cuda' or 'cuda:1'")
    return device


Model = Annotated[str, typer.Argument(help="A model on the Hugging Face Hub, or a folder.")]
DeviceName = Annotated[
    str | None, typer.Option(help="By default, the GPU where there is one.", callback=holding_values)
]
