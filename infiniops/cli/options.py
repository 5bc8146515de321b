"""The arguments that several commands share."""

from typing import Annotated

import typer

from ..config import SCHEMES

CONFIG_HELP = f"A preset ({', '.join(SCHEMES)}), or a YAML or JSON file."


def refuse_meta(device: str | None) -> str | None:
    if device == "meta":
        raise ValueError("--device meta holds no values; expected one such as 'cpu', 'cuda' or 'cuda:1'")
    return device


Model = Annotated[str, typer.Argument(help="A model on the Hugging Face Hub, or a folder.")]
DefaultedConfig = Annotated[
    str | None, typer.Option(help=f"{CONFIG_HELP} By default w8a8, unless the checkpoint is quantized already.")
]
Adapter = Annotated[str | None, typer.Option(help="A PEFT LoRA adapter on the Hugging Face Hub, or its folder.")]
DeviceName = Annotated[
    str | None,
    typer.Option(help="The device to run on. The default is the GPU, if there is one.", callback=refuse_meta),
]
