"""Loading a float checkpoint and quantizing it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from textwrap import shorten
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from ..config import ConfigLike, QuantizationConfig
from ..device import DeviceLike, resolve_device
from ..nn import QuantizedLinear
from ..nn.convert import Progress, quantize_
from ..ops.checks import ACTIVATIONS, Checks


def load(
    name_or_path: str | os.PathLike[str],
    config: ConfigLike | None = None,
    *,
    device: DeviceLike | None = None,
    dtype: torch.dtype | None = None,
    mesh: object = None,
    progress: Progress | None = None,
) -> Any:
    """An ordinary `transformers` causal language model whose linear layers are quantized by `config`.

    The checkpoint is read on the CPU and each layer is quantized as it moves, so the device never holds the float
    model. Weights come only from safetensors, and a model's own code is never run.

    Args:
        name_or_path: a model on the Hugging Face Hub, or a folder.
        config: a `QuantizationConfig`, a preset's name or a file. Without it the model stays in floating point.
        device: by default, the GPU where there is one.
        dtype: of the activations; by default, the checkpoint's on a GPU and float32 on a CPU.
        mesh: not implemented yet.
        progress: called after each layer is quantized.
    """
    check = Checks("hf.load")
    check.absent(mesh=mesh)
    if dtype is not None:
        check.dtype("dtype", dtype, ACTIVATIONS)
    device = resolve_device(device)
    if config is not None:
        config = QuantizationConfig.load(config)
    source = os.path.expanduser(name_or_path)  # noqa: PTH111 (a Path would mangle a name on the Hub)
    model = _read_model(source, dtype or (torch.float32 if device.type == "cpu" else "auto"))
    model.infiniops_kv_cache = None
    if config is not None:
        _turn_conv1d_into_linear(model)
        quantize_(model, config, device=device, progress=progress)
        if isinstance(model.get_output_embeddings(), QuantizedLinear):
            model.config.tie_word_embeddings = False
        model.save_pretrained = _refuse_to_save
    return model.to(device).requires_grad_(False)


@contextmanager
def reading(what: str) -> Iterator[None]:
    """`transformers` and its parsers raise many types, at great length. Keep one type, and the first sentences."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot read {what}: {shorten(f'{type(error).__name__}: {error}', 250)}") from error


def _read_model(source: str, dtype: torch.dtype | str) -> Any:
    model_config = _read_model_config(source)
    already_quantized = Checks("hf.load").unsupported(f"reading an already quantized checkpoint, as {source} is,")
    if getattr(model_config, "quantization_config", None) or any(Path(source).glob("*quant*_config.json")):
        raise already_quantized
    with reading(f"the model {source}"):
        model, report = AutoModelForCausalLM.from_pretrained(
            source,
            config=model_config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # So that they can be named below.
        )
    linears = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    if any(key.rpartition(".")[0] in linears and "scale" in key for key in report["unexpected_keys"]):
        raise already_quantized
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"hf.load: {source} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(f"hf.load: {name} in {source} is {list(stored)}, but its config says {list(wanted)}")
    return model


def _read_model_config(source: str) -> Any:
    if Path(source).is_dir():
        if not Path(source, "config.json").exists():
            raise FileNotFoundError(f"the folder {source} is not a model: it has no config.json")
    else:
        try:
            cached_file(source, "config.json")
        except (OSError, ValueError) as error:
            raise FileNotFoundError(
                f"the model {source!r} is not a folder here, and could not be fetched from the Hugging Face Hub "
                "(check its name, your access to it and the network)"
            ) from error
    with reading(f"the config of {source}"):
        return AutoConfig.from_pretrained(source, trust_remote_code=False)


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    """`transformers` would write a folder that it then loads, without an error, into random weights."""
    raise NotImplementedError("saving a quantized model as a checkpoint is not implemented yet; save its state_dict()")


def _turn_conv1d_into_linear(model: nn.Module) -> None:
    """GPT-2's `Conv1D` is a linear layer that stores its weight transposed."""
    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            linear = nn.Linear(module.nx, module.nf, device="meta").eval()
            linear.weight, linear.bias = nn.Parameter(module.weight.T), module.bias
            model.set_submodule(name, linear)
