"""`infiniops generate`."""

import time
import warnings
from functools import partial
from itertools import chain
from typing import Annotated, Any

import typer
from torch import Tensor

from ..config import QuantizationConfig
from .options import CONFIG_HELP, DeviceName, Model
from .ranks import Place, run_in_place
from .stages import Stages


def generate(
    model: Model,
    config: Annotated[
        str | None, typer.Option(help=f"{CONFIG_HELP} By default w8a8, unless the checkpoint is quantized already.")
    ] = None,
    prompt: Annotated[str, typer.Option(help="Sent as a chat message if the model has a chat template.")] = (
        "What is the capital of France?"
    ),
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    device: DeviceName = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from the likeliest tokens, up to this mass.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
) -> None:
    """Quantize a model and stream its answer to a prompt. Under torchrun, the model is sharded over the ranks."""
    if not temperature and (top_k or top_p):
        warnings.warn("--top-k and --top-p have no effect without a --temperature above 0", stacklevel=1)
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    run_in_place(device, partial(_answer, model, config, prompt, max_new_tokens, sampling))


def _answer(
    model: str, config: str | None, prompt: str, max_new_tokens: int, sampling: dict[str, Any], place: Place
) -> None:
    """All that can be refused without the weights is, before they are fetched."""
    from .. import hf  # First, as it says so if the extra is missing.

    # isort: split
    import transformers

    chosen = None if config is None else QuantizationConfig.load(config)
    hf.sampling.Sampler(**sampling, device=place.device)
    with Stages(model, quiet=not place.speaks) as stages:
        files = hf.files.ModelFiles(model)
        weightless = hf.skeleton.read_skeleton(files).model
        tokenizer = hf.tokenizer.load_tokenizer(files, weightless.config)
        input_ids = hf.tokenizer.encode_prompt(tokenizer, prompt)
        hf.support.check_model(weightless, input_ids.numel() + max_new_tokens)
        default = None if files.settings.quantizes_weights else "w8a8"
        quantized = hf.load(model, chosen or default, device=place.device, mesh=place.mesh, progress=stages.quantizing)
        stages.begin("Building kernels")
        hf.generate(quantized, input_ids, min(2, max_new_tokens))

    clock = _Clock(transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    hf.generate(quantized, input_ids, max_new_tokens, streamer=clock if place.speaks else None, **sampling)
    if place.speaks:
        before = weightless.num_parameters() * quantized.dtype.itemsize
        after = sum(tensor.nbytes for tensor in chain(quantized.parameters(), quantized.buffers()))
        sizes = f"{_size(before)} before, {_size(after)} after"
        share = "" if place.mesh is None else f" on rank 0 of {place.mesh.size()}"
        print(f"\n{clock.report()} on {quantized.device}; weights {sizes}{share}")


class _Clock:
    """A streamer that notes when each token arrives and passes it on."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer
        self._times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self._times.append(time.perf_counter())
        self._streamer.put(tokens)

    def end(self) -> None:
        if self._times:
            self._streamer.end()

    def report(self) -> str:
        """The decoding rate. Given enough tokens, it leaves out the first two: the prompt, and recording the step."""
        tokens = len(self._times) - 1
        timed = self._times[min(2, tokens - 1) :]
        return f"{tokens} token{'s' * (tokens > 1)} at {(len(timed) - 1) / (timed[-1] - timed[0]):.1f} tokens/s"


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
