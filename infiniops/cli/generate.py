"""`infiniops generate`."""

import time
from functools import partial
from itertools import chain
from typing import Annotated, Any

import typer
from torch import Tensor

from ..nn import QuantizedLinear
from .options import DeviceName, Model
from .ranks import Place, run_in_place
from .stages import Stages


def generate(
    model: Model,
    config: Annotated[
        str | None,
        typer.Option(
            help="A preset (w8a8, fp8, fp8_block, w4a16, w4a8), or a YAML or JSON file. "
            "By default w8a8, unless the checkpoint is quantized already."
        ),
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
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    run_in_place(device, partial(_answer, model, config, prompt, max_new_tokens, sampling))


def _answer(
    model: str, config: str | None, prompt: str, max_new_tokens: int, sampling: dict[str, Any], place: Place
) -> None:
    from .. import hf  # First, as it says so if the extra is missing.

    # isort: split
    import transformers

    with Stages(model, quiet=not place.speaks) as stages:
        if config is None and not hf.loading.is_quantized(model):
            config = "w8a8"
        quantized = hf.load(model, config, device=place.device, mesh=place.mesh, progress=stages.quantizing)
        with hf.skeleton.reading(f"the tokenizer of {model}"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                model, config=quantized.config, trust_remote_code=False
            )
        input_ids = _encode(tokenizer, prompt)
        stages.begin("Building kernels")
        hf.generate(quantized, input_ids, min(2, max_new_tokens))

    clock = _Clock(transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    hf.generate(quantized, input_ids, max_new_tokens, streamer=clock if place.speaks else None, **sampling)
    if place.speaks:
        before, after = _weight_bytes(quantized)
        weights = "weights" if place.mesh is None else f"rank 0 of {place.mesh.size()} has weights"
        print(f"\n{clock.report()} on {quantized.device}; {weights} {_size(before)} before, {_size(after)} after")


def _encode(tokenizer: Any, prompt: str) -> Tensor:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        encoded = tokenizer(prompt, return_tensors="pt")
    input_ids: Tensor = encoded["input_ids"]
    if not input_ids.numel():
        raise ValueError("the prompt has no tokens: it is empty, or the model comes without a tokenizer")
    return input_ids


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


def _weight_bytes(model: Any) -> tuple[int, int]:
    """The model's size had its layers stayed in its dtype, and its size now."""
    after = sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))
    saved = sum(
        layer.in_features * layer.out_features * model.dtype.itemsize - sum(part.nbytes for part in layer.buffers())
        for layer in model.modules()
        if isinstance(layer, QuantizedLinear)
    )
    return after + saved, after


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
