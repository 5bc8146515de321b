"""`hf.load`, which finds a model's files and class, and calls `from_pretrained` with our quantizer."""

import os
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import GenerationConfig

from ...checkpoints.stored_layer import is_quantized_part
from ...config import ConfigLike, QuantizationConfig
from ...device import DeviceLike, resolve_device
from ...models.sharding import checked_parallelism, device_in
from ...quantization.calibration.calibrate import calibrate_
from ...quantization.calibration.originals import Originals
from ...quantization.calibration.tokens import CalibrationLike, check_calibration
from ...quantization.convert import Progress
from ...utils.checks import ACTIVATIONS, Checks
from ...utils.settings_file import read_json_object
from ..architecture.meta_model import BUILD_LOCK, MetaModel, read_meta_model
from ..architecture.model_classes import outside_language_model, text_only_class
from ..errors import errors_from_reading
from ..files import ModelFiles
from ..files.adapter_files import Adapters, find_adapters
from ..tokenizer import load_tokenizer
from .loader import Loader
from .lora import apply_adapters
from .placement import Placement
from .quantizer import ConfigWithLoader


def load(
    name_or_path: str | os.PathLike[str],
    config: ConfigLike | None = None,
    *,
    revision: str | None = None,
    subfolder: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    adapter: Adapters | None = None,
    calibration: CalibrationLike | None = None,
    calibration_tokens: int | None = None,
    seed: int = 0,
    device: DeviceLike | None = None,
    dtype: torch.dtype | Literal["auto"] | None = None,
    mesh: DeviceMesh | None = None,
    expert_parallel: bool = False,
    progress: Progress | None = None,
) -> Any:
    """Load the `transformers` model that a checkpoint names, with our linear layers in its language model.

    The checkpoint is memory-mapped and goes to the device a layer at a time, so neither the device nor the host holds
    the float model of a quantized one. Weights come only from safetensors, and a model's own code is never run.

    Args:
        name_or_path: a model on the Hugging Face Hub, or a folder.
        config: a `QuantizationConfig`, a preset's name or a file, by which a float checkpoint is quantized. Vision
            and audio towers stay in floating point. A quantized checkpoint keeps its layers, so its config may change
            only `kv_cache`.
        revision: a branch, tag or commit on the Hub. Every file comes from the commit that it names at the start.
        subfolder: where the model is, inside the repository or folder.
        token: for a private or gated model; by default, the one from `hf auth login`. It is not kept.
        adapter: a PEFT LoRA adapter's folder or name on the Hub, or a dict of several by name. The result is then a
            `PeftModel`, whose first adapter is active.
        calibration: for 4-bit schemes, the text on which GPTQ chooses the weights: "self" for text that the model
            samples, a list of texts or conversations, or token ids [B, T].
        calibration_tokens: how many tokens to sample, or the most to take from those given.
        seed: of the sampling, and of the choice among too many tokens.
        device: by default, the mesh's kind of device, or else the GPU where there is one.
        dtype: of the activations; by default, the checkpoint's ("auto") on a GPU and float32 on a CPU.
        mesh: the ranks to split the layers among, in one dimension. Each of them makes this call.
        expert_parallel: give each rank of the mesh whole experts, in place of a slice of every expert.
        progress: called after each quantized layer. Calibration follows, with a progress bar of its own.
    """
    check = Checks("hf.load")
    if adapter is not None and mesh is not None:
        raise NotImplementedError("hf.load: an adapter cannot be sharded over a mesh; merge it into the float model")
    if calibration is not None and mesh is not None:
        raise NotImplementedError("hf.load: calibration runs on one device; save its result, and load that with a mesh")
    parallelism = checked_parallelism(mesh, expert_parallel)
    device = resolve_device(device) if mesh is None else device_in(mesh, device)
    dtype = dtype or (torch.float32 if device.type == "cpu" else "auto")
    if dtype not in (*ACTIVATIONS, "auto"):
        raise TypeError(check.wrong("dtype", f"{', '.join(map(str, ACTIVATIONS))} or 'auto'", repr(dtype)))
    config = None if config is None else QuantizationConfig.load(config)
    files = ModelFiles(name_or_path, revision=revision, subfolder=subfolder, token=token)
    adapters = find_adapters(files, adapter, token)
    loader = Loader(config, files, Placement({"": device}), parallelism, progress)
    meta = read_meta_model(files)
    if calibration is not None:
        require_float_weights("hf.load: calibration", files)
    get_tokenizer = partial(load_tokenizer, files, meta.model.config)
    request = check_calibration("hf.load", calibration, calibration_tokens, seed, config, meta.model, get_tokenizer)
    originals: Originals = {}
    loader.originals = originals if request else None
    model = _from_pretrained(meta, loader, None if dtype == "auto" else dtype)
    if request:
        calibrate_(model, originals, request)
    with BUILD_LOCK:
        return apply_adapters(model, adapters)


def load_with_originals(
    files: ModelFiles, config: QuantizationConfig | None, device: DeviceLike | None, progress: Progress
) -> tuple[Any, Originals]:
    """Load a model in its own dtype, and keep the float weights of the layers that are rounded."""
    originals: Originals = {}
    loader = Loader(config, files, Placement({"": resolve_device(device)}), progress=progress, originals=originals)
    return _from_pretrained(read_meta_model(files), loader, None), originals


def require_float_weights(what: str, files: ModelFiles) -> None:
    if files.settings.quantizes_weights:
        raise ValueError(f"{what} needs the float model, but {files.source} is already quantized")


def _from_pretrained(meta: MetaModel, loader: Loader, dtype: torch.dtype | None) -> Any:
    """`transformers` gets the tensors and configs from us, so that it fetches nothing from another commit."""
    files, tensors = loader.files, loader.files.tensors()  # Other threads need not wait for the download.
    if (kind := text_only_class(meta.model.config)) and _lacks_towers(meta, tensors):
        meta = MetaModel.build(meta.config, kind)
    path, what = files.find("generation_config.json"), f"the model {files.source}"
    keys = read_json_object(path) if path else dict(files.settings.model_config)  # Older models use config.json.
    with errors_from_reading(what):
        read = GenerationConfig.from_dict if path else GenerationConfig.from_model_config
        generation = read(keys) if meta.model.can_generate() else None
    try:
        with BUILD_LOCK:
            return type(meta.model).from_pretrained(
                None,
                config=meta.model.config,
                state_dict=tensors,
                dtype=dtype or _stored_dtype(meta.config, tensors),
                generation_config=generation,
                quantization_config=ConfigWithLoader(loader),
                ignore_mismatched_sizes=True,  # The loader's own error names them.
            )
    except Exception:
        with nullcontext() if loader.is_running else errors_from_reading(what):
            raise


def _lacks_towers(meta: MetaModel, tensors: dict[str, Tensor]) -> bool:
    """Some checkpoints were stripped to their text layers, and still name the multimodal class."""
    towers = outside_language_model(meta.model)
    wanted = {name for name in meta.state if name.rpartition(".")[0] in towers}
    return bool(wanted) and not any(meta.model_key(key)[0] in wanted for key in tensors)


def _stored_dtype(config: Any, tensors: dict[str, Tensor]) -> torch.dtype:
    stated = config.dtype or config.get_text_config(decoder=True).dtype
    floats = [
        tensor
        for key, tensor in tensors.items()
        if tensor.dtype in ACTIVATIONS and not is_quantized_part(key.rpartition(".")[2], tensor)
    ]
    by_tensors = max(floats, key=Tensor.numel).dtype if floats else torch.float32
    return stated if stated in ACTIVATIONS else by_tensors
