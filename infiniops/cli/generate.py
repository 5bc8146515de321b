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

from .options import Adapter, DefaultedConfig, DeviceName, Model
from .ranks import Rank, run_on_rank
from .stages import Stages

_EXAMPLE = "What is the capital of France?"


def generate(
    model: Model,
    config: DefaultedConfig = None,
    adapter: Adapter = None,
    prompt: Annotated[
        str | None,
        typer.Option(help="The prompt, or else the standard input. The model's chat template is applied to it."),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    device: DeviceName = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 decodes greedily, as does a call with no sampling option.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from the likeliest tokens, up to this mass.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    expert_parallel: Annotated[
        bool, typer.Option("--expert-parallel", help="Under torchrun, give each rank whole experts.")
    ] = False,
) -> None:
    """Quantize a model and stream its answer to a prompt. Under torchrun, the model is sharded over the ranks."""
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    sampling = {name: value for name, value in options.items() if value is not None}
    run_on_rank(device, partial(_answer, model, config, adapter, prompt, max_new_tokens, sampling, expert_parallel))


def _answer(
    model: str,
    config: str | None,
    adapter: str | None,
    prompt: str | None,
    max_new_tokens: int,
    sampling: dict[str, Any],
    expert_parallel: bool,
    rank: Rank,
) -> None:
    """Load the model and generate. Every check that needs no weights comes before they are downloaded."""
    from .. import hf  # This comes first, because its error names the missing extra.

    # isort: split
    import transformers

    from ..generation.arguments import checked_seed, checked_settings
    from ..hf.text_model import TextModel
    from ..hf.tokenizer import encode_prompt
    from ..models.context_length import check_length

    if expert_parallel and rank.mesh is None:
        raise ValueError("--expert-parallel divides the experts among ranks, so run the command under torchrun")
    checked_settings(max_new_tokens, sampling)
    checked_seed(sampling.get("seed"))
    with Stages(model, quiet=not rank.is_first) as stages:
        source = TextModel(model, config, adapter)
        weightless, tokenizer = source.weightless, source.tokenizer
        input_ids = encode_prompt(tokenizer, _piped_prompt(rank) if prompt is None else prompt)
        check_length(weightless, input_ids.numel() + max_new_tokens)
        quantized = source.load(
            device=rank.device, mesh=rank.mesh, expert_parallel=expert_parallel, progress=stages.quantizing
        )
        stages.begin("Building kernels")
        run = partial(hf.generate, quantized, input_ids, tokenizer=tokenizer, num_return_sequences=1)
        run(min(2, max_new_tokens))

    if not rank.is_first:
        run(max_new_tokens, **sampling)
        return
    streamer = _TimedStreamer(transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    with _logged(hf.__name__) as which_loop:
        if (quantized.generation_config.num_beams or 1) == 1:
            run(max_new_tokens, streamer=streamer, **sampling)
        else:  # The best beam is known only at the end.
            streamer.put(input_ids)
            streamer.put(
                run(max_new_tokens, **sampling)[0, 1 if quantized.config.is_encoder_decoder else input_ids.numel() :]
            )
            streamer.end()
    before = weightless.num_parameters() * quantized.dtype.itemsize
    after = sum(tensor.nbytes for tensor in chain(quantized.parameters(), quantized.buffers()))
    sizes = f"{_size(before)} before, {_size(after)} after"
    share = "" if rank.mesh is None else f" on rank 0 of {rank.mesh.size()}"
    print(f"\n{which_loop.getvalue()}{streamer.report()} on {quantized.device}; weights {sizes}{share}")


def _piped_prompt(rank: Rank) -> str:
    """Read the prompt from the standard input, or use the example. The ranks share that input, so rank 0 reads it."""
    text = [""]
    if rank.is_first and sys.stdin and not sys.stdin.isatty():
        with suppress(OSError):  # nohup leaves a standard input that cannot be read.
            text[0] = sys.stdin.read()
    if rank.mesh is not None:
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


class _TimedStreamer:
    """A streamer that notes when tokens arrive and passes them on."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer
        self._marks: list[tuple[float, int]] = []
        """Each mark is a time and the count of new tokens by then. The first mark is the prompt's."""

    def put(self, tokens: Tensor) -> None:
        self._marks.append((time.perf_counter(), self._marks[-1][1] + tokens.numel() if self._marks else 0))
        self._streamer.put(tokens)

    def end(self) -> None:
        if self._marks:
            self._streamer.end()

    def report(self) -> str:
        """Report the decoding rate. Given enough tokens, skip the first two, which include prefill and capture."""
        (start, untimed), (end, tokens) = self._marks[min(2, len(self._marks) - 2)], self._marks[-1]
        return f"{tokens} token{'s' * (tokens > 1)} at {(tokens - untimed) / (end - start):.1f} tokens/s"


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
