"""`infiniops quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from ..config import QuantizationConfig
from ..utils.paths import expand_path
from .options import CONFIG_HELP, DeviceName, Model
from .stages import Stages, termination_interrupts


def quantize(
    model: Model,
    output: Annotated[
        str, typer.Option(help="The folder to write. A quantized checkpoint that InfiniOps wrote there is replaced.")
    ],
    config: Annotated[
        str | None,
        typer.Option(help=f"{CONFIG_HELP} A checkpoint that is quantized already needs none, and is converted."),
    ] = None,
    revision: Annotated[str | None, typer.Option(help="The branch, tag or commit of a model on the Hub.")] = None,
    subfolder: Annotated[str | None, typer.Option(help="Where the model is, inside its repository or folder.")] = None,
    device: DeviceName = None,
    portable: Annotated[bool, typer.Option(help="Refuse what transformers or vLLM cannot open.")] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace any model in the folder.")] = False,
) -> None:
    """Quantize a model and save it as compressed-tensors, with its tokenizer and processors."""
    from .. import hf
    from ..hf.architecture.meta_model import read_meta_model
    from ..hf.saving.output_folder import check_destination
    from ..hf.saving.portability import check_plan_portable

    folder = Path(expand_path("--output", output))
    files = hf.files.ModelFiles(model, revision=revision, subfolder=subfolder)
    files.refuse_adapter()
    # A file that cannot be fetched would otherwise stop the save, after the slow work.
    arriving = files.preprocessor_files()
    check_destination(folder, str(files.folder), overwrite, quantized=True, arriving=arriving)
    if config is None and not files.settings.quantizes_weights:
        raise ValueError(f"{model} is in floating point: say how to quantize it, such as with --config w4a16")
    if portable and config is not None and not files.settings.quantizes_weights:
        check_plan_portable(read_meta_model(files), QuantizationConfig.load(config))
    with Stages(model) as stages:
        quantized = hf.load(
            model,
            config,
            revision=files.commit,
            subfolder=subfolder,
            device=device,
            dtype="auto",
            progress=stages.quantizing,
        )
        stages.begin("Saving")
        with termination_interrupts():
            hf.save(quantized, folder, overwrite=overwrite, portable=portable)
    print(f"Saved {model} to {folder}")
