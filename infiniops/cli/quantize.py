"""`infiniops quantize`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ..config import QuantizationConfig
from ..quantization.calibration.calibrate import calibrate_
from ..quantization.calibration.divergence import held_out_rows, kl_divergence
from ..quantization.calibration.progress import progress_bar
from ..quantization.calibration.text_file import read_texts
from ..quantization.calibration.tokens import CalibrationLike, check_calibration, is_language_model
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
    calibrate: Annotated[
        bool,
        typer.Option("--calibrate", help="Choose 4-bit weights by GPTQ, on text that the model writes. Then measure."),
    ] = False,
    calibration_file: Annotated[
        str | None,
        typer.Option(help="Calibrate on this instead: plain text, or JSON Lines with a text or messages key."),
    ] = None,
    calibration_tokens: Annotated[
        int | None, typer.Option(min=1, help="How many tokens to sample, or the most to take from the file.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed of the calibration.")] = 0,
    measure: Annotated[bool, typer.Option("--measure", help="Print the KL divergence from the float model.")] = False,
    revision: Annotated[str | None, typer.Option(help="The branch, tag or commit of a model on the Hub.")] = None,
    subfolder: Annotated[str | None, typer.Option(help="Where the model is, inside its repository or folder.")] = None,
    device: DeviceName = None,
    portable: Annotated[bool, typer.Option(help="Refuse what transformers or vLLM cannot open.")] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace any model in the folder.")] = False,
) -> None:
    """Quantize a model and save it as compressed-tensors, with its tokenizer and processors."""
    from .. import hf
    from ..hf.architecture.meta_model import read_meta_model
    from ..hf.loading.load_model import load_with_originals, require_float_weights
    from ..hf.saving.output_folder import check_destination
    from ..hf.saving.portability import check_plan_portable
    from ..hf.tokenizer import load_tokenizer

    folder = Path(expand_path("--output", output))
    files = hf.files.ModelFiles(model, revision=revision, subfolder=subfolder)
    files.refuse_adapter()
    # A file that cannot be fetched would otherwise stop the save, after the slow work.
    arriving = files.preprocessor_files()
    check_destination(folder, str(files.folder), overwrite, quantized=True, arriving=arriving)
    if config is None and not files.settings.quantizes_weights:
        raise ValueError(f"{model} is in floating point: say how to quantize it, such as with --config w4a16")
    chosen, meta = None if config is None else QuantizationConfig.load(config), read_meta_model(files)
    if portable and chosen and not files.settings.quantizes_weights:
        check_plan_portable(meta, chosen)

    source: CalibrationLike | None = "self" if calibrate else None
    if calibration_file is not None:
        source = read_texts(Path(expand_path("--calibration-file", calibration_file)))
    if source or measure:
        require_float_weights("--calibrate" if source else "--measure", files)
    if measure and not is_language_model(meta.model):
        raise ValueError(f"--measure compares next-token distributions, which a {type(meta.model).__name__} lacks")
    get_tokenizer = partial(load_tokenizer, files, meta.model.config)
    request = check_calibration("quantize", source, calibration_tokens, seed, chosen, meta.model, get_tokenizer)

    with Stages(model) as stages:
        quantized, originals = load_with_originals(files, chosen, device, stages.quantizing)
    if request:
        calibrate_(quantized, originals, request)
    with progress_bar() as report, termination_interrupts():
        report("Saving", 0, None)
        hf.save(quantized, folder, overwrite=overwrite, portable=portable)
    print(f"Saved {model} to {folder}", flush=True)
    if (request or measure) and is_language_model(quantized):
        with progress_bar() as report:
            rows, text = held_out_rows(quantized, get_tokenizer, seed, report)
            divergence = kl_divergence(quantized, originals, rows, report)
        print(f"KL divergence from the float model: {divergence:.4f} nats a token, on {text}")
