"""Loading a float checkpoint and quantizing it."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from ..config import ConfigLike, QuantizationConfig
from ..device import DeviceLike, resolve_device
from ..nn.convert import Progress, check_implemented, quantize_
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
        check_implemented(config := QuantizationConfig.load(config))
    source = os.path.expanduser(name_or_path)  # noqa: PTH111 (a Path would mangle a name on the Hub)
    model_config = _read_model_config(source)
    if getattr(model_config, "quantization_config", None) or any(Path(source).glob("quant*_config.json")):
        raise check.unsupported(f"reading an already quantized checkpoint, as {source} is,")
    model, report = AutoModelForCausalLM.from_pretrained(
        source,
        config=model_config,
        dtype=dtype or (torch.float32 if device.type == "cpu" else "auto"),
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"hf.load: {source} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    if config is not None:
        _turn_conv1d_into_linear(model)
        quantize_(model, config, device=device, progress=progress)
    return model.to(device).requires_grad_(False)


def _read_model_config(source: str) -> Any:
    if Path(source).is_dir() and not Path(source, "config.json").exists():
        raise FileNotFoundError(f"the folder {source} is not a model: it has no config.json")
    try:
        return AutoConfig.from_pretrained(source, trust_remote_code=False)
    except OSError as error:
        if Path(source).is_dir():
            raise
        raise FileNotFoundError(
            f"the model {source!r} is not a folder here, and could not be fetched from the Hugging Face Hub "
            "(check its name, your access to it and the network)"
        ) from error


def _turn_conv1d_into_linear(model: nn.Module) -> None:
    """GPT-2's `Conv1D` is a linear layer that stores its weight transposed."""
    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            linear = nn.Linear(module.nx, module.nf, device="meta").eval()
            linear.weight, linear.bias = nn.Parameter(module.weight.T), module.bias
            model.set_submodule(name, linear)
