"""Reading the stacked parameters that each of vLLM's MoE methods loads, before any kernel has rearranged them.

vLLM names a parameter by its stack, `w13` for gate and up or `w2` for down, and by its field.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backend import PLAIN, QuantizedWeight
from ...formats.block_scales import BLOCK
from ...formats.fp4 import MXFP4Weight, NVFP4Weight
from ...formats.nibbles import unpack_words
from ...formats.schemes import FORMATS, INTEGER_FORMATS
from ...formats.w4 import W4Weight
from ..eligibility import groups_decline
from ..interfaces import has_unusual_fp4, refined_block_size


class Reader(NamedTuple):
    scheme: str
    fields: tuple[str, ...]
    """The parameters that `read` takes, and that the weight's tensors then replace. vLLM may lack the last one."""
    read: Callable[..., QuantizedWeight]


def find_reader(method: Any) -> Reader | str:
    """Return the method's reader, or the reason why it has none. A subclass may load anything, so it has none."""
    kind = type(method)
    if kind.__module__.startswith("vllm.model_executor.layers.quantization.") and kind.__name__ in _READERS:
        return _READERS[kind.__name__](method)
    return f"the experts of {kind.__name__} are in no format that we read"


def _awq(method: Any) -> Reader | str:
    def read(codes: Tensor, scales: Tensor, zeros: Tensor) -> QuantizedWeight:
        return W4Weight.stack(list(map(W4Weight.from_awq, codes.data, zeros.data, scales.data)))

    if not method.quant_config.zero_point:
        return "AWQ experts have no zero points"
    return _groups_decline(method, method.quant_config.group_size) or Reader("w4a16", _QWEIGHT, read)


def _gptq(method: Any) -> Reader | str:
    settings = method.quant_config
    if not settings.is_sym:
        return "GPTQ experts have zero points"
    return _integers(method, settings.weight_bits, settings.group_size, getattr(settings, "desc_act", False), _QWEIGHT)


def _compressed_integers(method: Any) -> Reader | str:
    settings = method.weight_quant
    act_order = getattr(settings.actorder, "value", settings.actorder) in ("group", "dynamic")
    fields = "weight_packed", "weight_scale", "zeros" if settings.symmetric else "weight_zero_point"
    return _integers(method, settings.num_bits, settings.group_size or -1, act_order, fields, not settings.symmetric)


def _integers(
    method: Any, bits: int, group_size: int, act_order: bool, fields: tuple[str, ...], zero_points: bool = False
) -> Reader | str:
    """Codes are packed along the inputs as in our plain layout, and zero points along the outputs."""

    def read(codes: Tensor, scales: Tensor, zeros: Tensor | None) -> QuantizedWeight:
        codes, scales = _by_output(codes), _by_output(scales).float()
        if zero_points and zeros is not None:
            zeros = unpack_words(_by_output(zeros).mT, bits).mT.contiguous()
        else:
            zeros = torch.full_like(scales, 2 ** (bits - 1), dtype=torch.uint8)
        shape = (*codes.shape[:2], codes.shape[2] * 32 // bits)
        return INTEGER_FORMATS[scheme](codes if bits == 4 else unpack_words(codes, 8), scales, zeros, shape, group_size)

    if (scheme := f"w{bits}a16") not in INTEGER_FORMATS:
        return f"the experts have {bits}-bit weights"
    if act_order:
        return "the experts have act-order"
    return _groups_decline(method, group_size) or Reader(scheme, fields, read)


def _fp8(method: Any) -> Reader | str:
    static = method.quant_config.activation_scheme != "dynamic"
    return _eight_bit("fp8", static, refined_block_size(method), method.weight_scale_name)


def _compressed_8_bits(scheme: str, method: Any) -> Reader | str:
    if not (method.weight_quant.symmetric and method.input_quant.symmetric):
        return "8-bit experts have zero points"
    return _eight_bit(scheme, method.static_input_scales, getattr(method, "weight_block_size", None), "weight_scale")


def _eight_bit(scheme: str, static: bool, block_size: list[int] | None, scale_name: str) -> Reader | str:
    def read(codes: Tensor, scales: Tensor) -> QuantizedWeight:
        scales = scales.data if block_size else _for_each_output(scales, codes)
        return FORMATS[scheme].from_fields(tuple(codes.shape), PLAIN, (codes.data, scales), ())

    if static:
        return "the experts have static activation scales"
    if block_size and list(block_size) != [BLOCK, BLOCK]:
        return f"the experts' fp8 blocks are not {BLOCK} x {BLOCK}"
    scheme = "fp8_block" if block_size else scheme
    return Reader(scheme, ("weight", scale_name), read)


def _mxfp4(codes_name: str, method: Any) -> Reader | str:
    def read(codes: Tensor, scales: Tensor) -> QuantizedWeight:
        return MXFP4Weight(codes.data, scales.data, _fp4_shape(codes))

    return _UNUSUAL_FP4 if has_unusual_fp4(method) else Reader("mxfp4", (codes_name, "weight_scale"), read)


def _compressed_mxfp4(method: Any) -> Reader | str:
    return _groups_decline(method, MXFP4Weight.block[1]) or _mxfp4("weight_packed", method)


def _nvfp4(codes_name: str, global_name: str, divides: bool, method: Any) -> Reader | str:
    """Gate and up keep their own global scales. The activations' scales go unused."""

    def read(codes: Tensor, scales: Tensor, global_scales: Tensor) -> QuantizedWeight:
        multipliers = _for_each_output(1 / global_scales if divides else global_scales, codes)
        return NVFP4Weight(codes.data, scales.data, multipliers, _fp4_shape(codes))

    if has_unusual_fp4(method) or getattr(method, "quant_config", method).group_size != NVFP4Weight.block[1]:
        return _UNUSUAL_FP4
    fields = codes_name, "weight_scale", global_name
    return _groups_decline(method, NVFP4Weight.block[1]) or Reader("nvfp4", fields, read)


def _groups_decline(method: Any, group_size: int) -> str | None:
    return groups_decline(group_size, method.moe.hidden_dim, method.moe.intermediate_size_per_partition)


def _by_output(parameter: Tensor) -> Tensor:
    return (parameter.data.mT if getattr(parameter, "is_transposed", False) else parameter.data).contiguous()


def _for_each_output(scales: Tensor, codes: Tensor) -> Tensor:
    """Spread scales that are per expert, per projection or per output over [E, N]."""
    scales = scales.data.float().reshape(len(codes), -1)
    return scales.repeat_interleave(codes.shape[1] // scales.shape[1], dim=1)


def _fp4_shape(codes: Tensor) -> tuple[int, ...]:
    return (*codes.shape[:2], 2 * codes.shape[2])


GPT_OSS_METHOD = "GptOssMxfp4MoEMethod"
_QWEIGHT = ("qweight", "scales", "qzeros")
_UNUSUAL_FP4 = "FP4 experts have their own encoding of scales, or a chosen format of activations"
_READERS: dict[str, Callable[[Any], Reader | str]] = {
    "AutoAWQMoEMethod": _awq,
    "AutoGPTQMoEMethod": _gptq,
    "CompressedTensorsWNA16MoEMethod": _compressed_integers,
    "CompressedTensorsWNA16MarlinMoEMethod": _compressed_integers,
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": partial(_compressed_8_bits, "fp8"),
    "CompressedTensorsW8A8Int8MoEMethod": partial(_compressed_8_bits, "w8a8"),
    GPT_OSS_METHOD: partial(_mxfp4, "weight"),
    "CompressedTensorsW4A4Mxfp4MoEMethod": _compressed_mxfp4,
    "PackedMxfp4MoEMethod": _compressed_mxfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": partial(_nvfp4, "weight_packed", "weight_global_scale", True),
    "ModelOptNvFp4FusedMoE": partial(_nvfp4, "weight", "weight_scale_2", False),
}
