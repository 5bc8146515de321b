"""`infiniops serve`."""

import sys
from contextlib import suppress
from typing import Annotated

import typer

from ..device import resolve_device
from .options import Adapter, DefaultedConfig, DeviceName, Model
from .stages import termination_interrupts


def serve(
    model: Model,
    config: DefaultedConfig = None,
    adapter: Adapter = None,
    host: Annotated[str, typer.Option(help="The address to listen on. There is no authentication.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 takes a free one.")] = 8000,
    device: DeviceName = None,
) -> None:
    """Quantize a model and serve it through OpenAI's API, with the server of transformers."""
    with termination_interrupts(), suppress(KeyboardInterrupt):
        from ..hf.serving import server
        from ..hf.text_model import TextModel

        with server.bind(host, port) as bound:
            where, source = resolve_device(device), TextModel(model, config, adapter)
            print(f"Loading {model}", file=sys.stderr)
            server.run(source, where, bound)
