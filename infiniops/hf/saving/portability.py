"""Refuses to save a checkpoint that `transformers` or vLLM would refuse or load wrongly."""

import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from ...checkpoints.compressed_tensors_writer import planned_scheme, share_global_scale
from ...checkpoints.stored_experts import GATE_UP
from ...config import LayerScheme, QuantizationConfig
from ..architecture.linear_layers import layer_configs
from ..architecture.meta_model import MetaModel
from .experts import fits_gpt_oss_format

_VLLM_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("c_fc_0", "c_fc_1"),
)
"""vLLM fuses each group into one layer, which has one scheme."""


def check_portable(meta: MetaModel, schemes: Mapping[str, LayerScheme], layers: Collection[str]) -> None:
    """`layers` are all the linear ones in the checkpoint, and `schemes` are those of the quantized ones."""
    if schemes and (reason := next(_incompatibilities(meta, schemes, layers), None)):
        raise NotImplementedError(f"hf.save: {reason}; portable=False (--no-portable) writes it for InfiniOps to read")


def check_plan_portable(meta: MetaModel, config: QuantizationConfig) -> None:
    """Check what `check_portable` would after the model was quantized by `config`, without needing the weights."""
    configs, schemes = {name: each for name, each in layer_configs(meta.model, config).items() if each}, {}
    for name, layer_config in configs.items():
        if form := meta.experts.get(name):  # One matrix stands for them all.
            schemes[f"{name}.0.down_proj"] = planned_scheme(name, layer_config, form.intermediate_size)
        else:
            schemes[name] = planned_scheme(name, layer_config, meta.linears[name][1])
    if not fits_gpt_oss_format(meta, {name: each.scheme for name, each in configs.items()}):
        check_portable(meta, schemes, meta.linears)


def fused_with(name: str) -> list[str]:
    """Return the names of the layers that vLLM would fuse with this one, whether or not the model has them."""
    last = name.rpartition(".")[2]
    return [name.removesuffix(last) + each for group in _VLLM_FUSED if last in group for each in group if each != last]


def share_global_scales(tensors: Mapping[str, Tensor], schemes: Mapping[str, LayerScheme]) -> None:
    """Give the written NVFP4 layers that vLLM fuses one global scale, in place, as it keeps only one."""
    layers = {name for name, scheme in schemes.items() if scheme.name == "nvfp4"}
    unshared = []
    for group in sorted({tuple(sorted(layers & {name, *fused_with(name)})) for name in layers}):
        scales = [(tensors[f"{name}.weight_scale"], tensors[f"{name}.weight_global_scale"]) for name in group]
        if not share_global_scale(scales):
            unshared.append(" and ".join(group))
    if unshared:
        warnings.warn(
            f"hf.save: {unshared[0]} keep the different global scales that they came with. InfiniOps and transformers "
            "read those, but vLLM would apply one of them to all",
            stacklevel=3,
        )


def portable_dtype(model: Any, schemes: Iterable[LayerScheme]) -> torch.dtype:
    """compressed-tensors decodes FP4 to bfloat16 whatever the config says, so it says that if no value would change."""
    has_fp4 = any(scheme.name.endswith("fp4") for scheme in schemes)
    fits = has_fp4 and all(torch.equal(each, each.bfloat16().to(each.dtype)) for each in model.parameters())
    return torch.bfloat16 if fits else model.dtype


def would_misread_experts(meta: MetaModel, schemes: Mapping[str, LayerScheme]) -> bool:
    """`transformers` drops the global scale of NVFP4 experts, and decodes all of a model's experts by one scheme."""
    found = {scheme for name, scheme in schemes.items() if name.rsplit(".", 2)[0] in meta.experts}
    return len(found) > 1 or any(scheme.name == "nvfp4" for scheme in found)


def _incompatibilities(meta: MetaModel, schemes: Mapping[str, LayerScheme], layers: Collection[str]) -> Iterator[str]:
    modules = dict(meta.model.named_modules())
    for name, scheme in schemes.items():
        if scheme.act_order:
            yield f"{name} is in act-order (g_idx), which compressed-tensors reads only up to version 0.18"
        if scheme.name.endswith("fp4") and (k := meta.linears.get(name, (0, 0))[1]) % (scheme.group_size or 1):
            yield f"{name} has {k} inputs, and compressed-tensors has no short last block of {scheme.group_size}"
        if isinstance(modules.get(name), Conv1D):
            yield f"{name} is a Conv1D in its architecture, which compressed-tensors cannot quantize"
        for other in fused_with(name):
            if other in layers and schemes.get(other) != scheme:
                yield f"vLLM joins {name} with {other}, but {_difference(scheme, schemes.get(other))}"
    if converted := meta.first_converted(meta.linears.keys() & schemes):
        yield f"{converted} is published joined or split, and can be written only as the model holds it"
    yield from _incompatible_experts(meta, schemes)


def _incompatible_experts(meta: MetaModel, schemes: Mapping[str, LayerScheme]) -> Iterator[str]:
    firsts: dict[str, LayerScheme] = {}
    for name, scheme in schemes.items():
        if not (form := meta.experts.get(module := name.rsplit(".", 2)[0])):
            continue
        if form.has_bias:
            yield (
                f"{module} has biases, and transformers and vLLM read such experts only as gpt-oss is published, with "
                "sizes that are multiples of 32, mxfp4 experts, and every other layer in mxfp4 or in floating point"
            )
        if not meta.stacks_experts():
            yield f"transformers reads {module} only as float stacks, and would give it random weights"
        if (first := firsts.setdefault(module, scheme)) != scheme:
            yield f"vLLM joins the experts of {module}, but {_difference(first, scheme)}"
        if name.endswith(GATE_UP):
            yield f"{module} has block scales that span its gate and up"
        if scheme.name.endswith("fp4") and math.gcd(form.hidden_size, form.intermediate_size) % (
            scheme.group_size or 1
        ):
            yield f"{module} has a short last block, and compressed-tensors has none below {scheme.group_size}"
    for name, tensor in meta.state.items():
        if ".experts." in name and tensor.ndim == 3 and name.rpartition(".")[0] not in firsts:
            yield f"{name} holds experts in floating point, where transformers expects quantized ones"


def _difference(first: LayerScheme, second: LayerScheme | None) -> str:
    if second is None or first.name != second.name:
        return f"the first is {first.name} and the second {second.name if second else 'in floating point'}"
    key, value = next((key, value) for key, value in asdict(first).items() if value != getattr(second, key))
    return f"the first has {key} {value} and the second {getattr(second, key)}"
