"""`infiniops generate`."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import StringIO
from itertools import chain
from typing import Annotated, Any

import torch.distributed as dist
import typer
from torch import Tensor

from ..config import QuantizationConfig
from .options import CONFIG_HELP, DeviceName, Model
from .ranks import Place, run_in_place
from .stages import Stages

_EXAMPLE = "What is the capital of France?"


def generate(
    model: Model,
    config: Annotated[
        str | None, typer.Option(help=f"{CONFIG_HELP} By default w8a8, unless the checkpoint is quantized already.")
    ] = None,
    prompt: Annotated[
        str | None,
        typer.Option(help="Sent as a chat message if the model has a chat template. By default, what is piped in."),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    device: DeviceName = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 is greedy, as is a call with no sampling option.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from the likeliest tokens, up to this mass.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
) -> None:
    """Quantize a model and stream its answer to a prompt. Under torchrun, the model is sharded over the ranks."""
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    sampling = {name: value for name, value in options.items() if value is not None}
    run_in_place(device, partial(_answer, model, config, prompt, max_new_tokens, sampling))


def _answer(
    model: str, config: str | None, prompt: str | None, max_new_tokens: int, sampling: dict[str, Any], place: Place
) -> None:
    """All that can be refused without the weights is, before they are fetched."""
    from .. import hf  # First, as it says so if the extra is missing.

    # isort: split
    import transformers

    from ..generation.arguments import checked_seed, checked_settings
    from ..models.context_length import check_length

    chosen = None if config is None else QuantizationConfig.load(config)
    checked_settings(max_new_tokens, sampling)
    checked_seed(sampling.get("seed"))
    with Stages(model, quiet=not place.speaks) as stages:
        files = hf.files.ModelFiles(model)
        weightless = hf.architecture.meta_model.read_meta_model(files).model
        if not weightless.can_generate():
            raise ValueError(f"{model} is a {type(weightless).__name__}, which does not generate text")
        tokenizer = hf.tokenizer.load_tokenizer(files, weightless.config)
        input_ids = hf.tokenizer.encode_prompt(tokenizer, _piped_prompt(place) if prompt is None else prompt)
        check_length(weightless, input_ids.numel() + max_new_tokens)
        default = None if files.settings.quantizes_weights else "w8a8"
        quantized = hf.load(
            model,
            chosen or default,
            revision=files.commit,
            device=place.device,
            mesh=place.mesh,
            progress=stages.quantizing,
        )
        stages.begin("Building kernels")
        run = partial(hf.generate, quantized, input_ids, tokenizer=tokenizer, num_return_sequences=1)
        run(min(2, max_new_tokens))

    if not place.speaks:
        run(max_new_tokens, **sampling)
        return
    clock = _Clock(transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    with _logged(hf.__name__) as which_loop:
        if (quantized.generation_config.num_beams or 1) == 1:
            run(max_new_tokens, streamer=clock, **sampling)
        else:  # The best beam is known only at the end.
            clock.put(input_ids)
            clock.put(
                run(max_new_tokens, **sampling)[0, 1 if quantized.config.is_encoder_decoder else input_ids.numel() :]
            )
            clock.end()
    before = weightless.num_parameters() * quantized.dtype.itemsize
    after = sum(tensor.nbytes for tensor in chain(quantized.parameters(), quantized.buffers()))
    sizes = f"{_size(before)} before, {_size(after)} after"
    share = "" if place.mesh is None else f" on rank 0 of {place.mesh.size()}"
    print(f"\n{which_loop.getvalue()}{clock.report()} on {quantized.device}; weights {sizes}{share}")


def _piped_prompt(place: Place) -> str:
    """Or the example, if there is none. The ranks share one standard input, so only the first reads it."""
    text = [""]
    if place.speaks and sys.stdin and not sys.stdin.isatty():
        with suppress(OSError):  # nohup leaves one that cannot be read.
            text[0] = sys.stdin.read()
    if place.mesh is not None:
        dist.broadcast_object_list(text, src=0)
    prompt = (text[0] or _EXAMPLE).removeprefix("\ufeff").replace("\r\n", "\n").rstrip("\n")
    if not prompt.strip():
        raise ValueError("the prompt that was piped in is blank")
    return prompt


@contextmanager
def _logged(name: str) -> Iterator[StringIO]:
    logger, handler = logging.getLogger(name), logging.StreamHandler(lines := StringIO())
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


class _Clock:
    """A streamer that notes when tokens arrive and passes them on."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer
        self._marks: list[tuple[float, int]] = []
        """The time, and the count of new tokens by then. The first is the prompt's."""

    def put(self, tokens: Tensor) -> None:
        self._marks.append((time.perf_counter(), self._marks[-1][1] + tokens.numel() if self._marks else 0))
        self._streamer.put(tokens)

    def end(self) -> None:
        if self._marks:
            self._streamer.end()

    def report(self) -> str:
        """The decoding rate. Given enough tokens, it leaves out the first two: the prompt, and recording the step."""
        (start, untimed), (end, tokens) = self._marks[min(2, len(self._marks) - 2)], self._marks[-1]
        return f"{tokens} token{'s' * (tokens > 1)} at {(tokens - untimed) / (end - start):.1f} tokens/s"


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
