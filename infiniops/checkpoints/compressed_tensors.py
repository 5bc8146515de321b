"""Reading compressed-tensors, the format of llm-compressor."""

import math
import re

import torch
from torch import Tensor

from ..config import QuantizationConfig
from ..config.patterns import check_patterns
from ..formats.block_scales import BLOCK, count_blocks
from ..formats.nibbles import unpack_nibbles
from ..formats.w4 import W4Weight
from ..nn import LinearFP8, LinearW4, LinearW8A8, QuantizedLinear
from ..utils.arithmetic import ceil_div
from ..utils.checks import FLOATS, FP8, INDICES, INTEGERS, Shape
from .compressed_scheme import CONFIG_KEY, Scheme, cache_format
from .format import Format, Keys, count_groups, names, require, require_group_size, setting
from .stored_layer import ONE_ELEMENT, WORDS, StoredLayer

_ATTENTION = re.compile(r"(attention|self_attn|\.attn)\$?$", re.IGNORECASE)


class CompressedTensors(Format):
    def __init__(self, keys: Keys) -> None:
        sparsity = setting(keys.get("sparsity_config") or {}, "format", default="dense")
        require("sparsity_config's format", sparsity, ["dense"])
        groups, layout = list((keys.get("config_groups") or {}).values()), setting(keys, "format", default="dense")
        groups = [group for group in groups if not _is_for_attention(group)]
        schemes = [Scheme.from_keys(group, layout) for group in groups]
        targets: dict[str, Scheme] = {}
        for group, scheme in zip(groups, schemes, strict=True):
            if group.get("targets") is None:
                raise ValueError("one of the config_groups has no targets")
            targets |= dict.fromkeys(names(group, "targets"), scheme)
        self._targets = {target: targets[target] for target in sorted(targets, key=lambda each: ("re:" in each, each))}
        self._ignore = names(keys, "ignore")
        check_patterns("targets", list(targets))
        check_patterns("ignore", self._ignore)
        kv_cache, made_by = cache_format(keys.get("kv_cache_scheme")), keys.get(CONFIG_KEY)
        self.config = QuantizationConfig(**made_by | {"kv_cache": kv_cache}) if made_by else self._as_config(kv_cache)

    def scheme_of(self, layer: StoredLayer) -> Scheme:
        """As in compressed-tensors: paths, then regular expressions, then classes, each in alphabetical order."""
        paths, classes = (layer.name, layer.module_name), (layer.class_name, "Linear", "Module")
        if not any(target in classes or _matches(target, paths) for target in self._ignore):
            for known_as in (paths, classes):
                for target, scheme in self._targets.items():
                    if _matches(target, known_as):
                        return scheme
        raise ValueError(f"{layer.name} is stored quantized, but `ignore` has it or no `targets` do")

    def read(self, layer: StoredLayer) -> QuantizedLinear:
        scheme = self.scheme_of(layer)
        return _read_4bit(layer, scheme) if scheme.name.startswith("w4") else _read_8bit(layer, scheme)

    def _as_config(self, kv_cache: str | None) -> QuantizationConfig:
        configs = {target: scheme.config for target, scheme in self._targets.items()}
        if not configs:
            return QuantizationConfig(kv_cache=kv_cache, ignore="*")
        usual = configs.pop("Linear", None) or max(configs.values(), key=list(configs.values()).count)
        # The first override wins, so a usual target stays if it comes before an expression that differs.
        differing = [index for index, target in enumerate(configs) if "re:" in target and configs[target] != usual]
        last = max(differing, default=0)
        overrides = {
            target: config for index, (target, config) in enumerate(configs.items()) if config != usual or index < last
        }
        return QuantizationConfig(usual.scheme, usual.group_size, usual.symmetric, kv_cache, self._ignore, overrides)


def _is_for_attention(group: Keys) -> bool:
    """Such a group has scales for queries, keys and values, which our attention does without."""
    return not group.get("weights") and all(map(_ATTENTION.search, names(group, "targets")))


def _matches(target: str, known_as: tuple[str, ...]) -> bool:
    if target.startswith("re:"):
        return any(re.match(target.removeprefix("re:"), name) for name in known_as)
    return target in known_as


def _scale_shapes(layer: StoredLayer, scheme: Scheme) -> tuple[Shape, ...]:
    n, k = layer.shape
    if scheme.strategy == "block":
        return ((count_blocks(n), count_blocks(k)),)
    return ONE_ELEMENT if scheme.strategy == "tensor" else ((n, count_groups(k, scheme.group_size)),)


def _read_8bit(layer: StoredLayer, scheme: Scheme) -> QuantizedLinear:
    require("input_activations' group_size", scheme.input_group, sorted({BLOCK, math.gcd(layer.shape[1], BLOCK)}))
    dtype, largest_code = (torch.int8, 128) if scheme.name == "w8a8" else (FP8, 448)
    codes = layer.take("weight", (dtype,), layer.shape)
    scale = layer.take_weight_scale("weight_scale", largest_code, *_scale_shapes(layer, scheme))
    _drop_zeros(layer, "weight_zero_point", tuple(scale.shape))
    input_scale, zero_point = layer.take_input_scale("input_scale") if scheme.static_input else None, None
    if scheme.static_input and not scheme.symmetric_input:
        zero_point = layer.take("input_zero_point", INTEGERS, *ONE_ELEMENT)
    layer.drop_input_scale()
    _drop_zeros(layer, "input_zero_point", *ONE_ELEMENT)
    if scheme.name != "w8a8":
        return LinearFP8.from_codes(codes, scale, input_scale=input_scale)
    return LinearW8A8.from_codes(
        codes, scale, input_scale=input_scale, input_zero_point=zero_point, symmetric_input=scheme.symmetric_input
    )


def _drop_zeros(layer: StoredLayer, part: str, *shapes: Shape) -> None:
    """Early writers kept the zero points of symmetric tensors."""
    if part in layer and layer.take(part, (*INTEGERS, *FLOATS, FP8), *shapes).float().any():
        raise ValueError(f"{layer.name}.{part} is not zero, but the config says symmetric")


def _read_4bit(layer: StoredLayer, scheme: Scheme) -> LinearW4:
    """Codes and zero points are signed, and have 8 added where they are packed."""
    n, k = layer.shape
    if layer.spelling("weight_packed", "weight") == "weight_packed":
        codes = unpack_nibbles(layer.take("weight_packed", WORDS, (n, ceil_div(k, 8))))[:, :k]
    else:
        codes = layer.take("weight", (torch.int8,), (n, k)) + 8
    if "weight_shape" in layer and (shape := layer.take("weight_shape", INDICES, (2,)).tolist()) != [n, k]:
        raise ValueError(f"{layer.name}.weight_shape holds {shape}, but the config says {[n, k]}")
    scales = torch.atleast_2d(layer.take_weight_scale("weight_scale", 15, *_scale_shapes(layer, scheme)))
    scales, zeros = (each.expand(n, -1) for each in (scales, _read_zeros(layer, scheme, scales)))
    group_size, g_idx = scheme.group_size, None
    if "weight_g_idx" in layer or scheme.act_order:
        g_idx = layer.take("weight_g_idx", INDICES, (k,))
    if g_idx is None or (g_idx == -1).any():  # That one was never set.
        (scales, zeros, group_size), g_idx = _merge_repeats(scales, zeros, group_size, k), None
    require_group_size(group_size)
    weight = W4Weight.from_codes(codes, scales, zeros, group_size=group_size, g_idx=g_idx)
    return LinearW4.from_weight(weight, activation="int8" if scheme.name == "w4a8" else None)


def _read_zeros(layer: StoredLayer, scheme: Scheme, scales: Tensor) -> Tensor:
    (rows, groups), part = scales.shape, "weight_zero_point"
    if scheme.symmetric and part not in layer:
        return torch.full_like(scales, 8, dtype=torch.uint8)
    if part in layer and layer.tensors[part].dtype == torch.int32:  # Packed along the outputs.
        zeros = unpack_nibbles(layer.take(part, WORDS, (ceil_div(rows, 8), groups)).T)[:, :rows].T
    else:
        zeros = layer.take(part, (torch.int8,), *_scale_shapes(layer, scheme)).view(rows, groups) + 8
    if scheme.symmetric and (zeros != 8).any():
        raise ValueError(f"{layer.name}.{part} is not zero, but the config says symmetric")
    return zeros


def _merge_repeats(scales: Tensor, zeros: Tensor, group_size: int, k: int) -> tuple[Tensor, Tensor, int]:
    """The format has no short last group, so such a layer is stored in narrower ones that repeat. This undoes that."""
    changed = ((scales[:, 1:] != scales[:, :-1]) | (zeros[:, 1:] != zeros[:, :-1])).any(dim=0)
    repeats = math.gcd(*(changed.nonzero()[:, 0] + 1).tolist())
    if not repeats and group_size % 16:
        return scales[:, :1], zeros[:, :1], -1
    if repeats and k % (repeats * group_size):
        return scales[:, ::repeats], zeros[:, ::repeats], repeats * group_size
    return scales, zeros, group_size
