"""The table of workloads. A workload is an operator in one configuration, and a case is a workload at one shape."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch

from ...device import DeviceLike, resolve_device
from ...formats.schemes import FORMATS
from ...utils.checks import FP8
from ...utils.messages import unknown
from ..problems.add_rms_norm_linear import AddRMSNormLinear
from ..problems.attention import CacheWrite, Decode, LatentDecode, Prefill
from ..problems.elementwise import AddRMSNorm, RotateAndCache, SiluMul
from ..problems.experts import ExpertsBlock, LinearRouter, Router
from ..problems.gemm_8bit import Gemm8Bit, GroupedGemm, Linear8Bit
from ..problems.gemm_w4 import GemmW4
from ..problems.linear import Linear
from ..problems.problem import Problem
from ..problems.quantize import Quantization
from ..problems.rotate_and_attend import RotateAndAttend

Size = int | str
"""The value of a dimension. That of `scheme` is a name, and every other is a number."""


class Workload(NamedTuple):
    operator: str
    dimensions: tuple[str, ...]
    make: Callable[..., Problem]
    """Takes the device, then a size for each dimension."""


def _linear_in(scheme: str) -> Callable[..., Problem]:
    return lambda device, *sizes: Linear(device, scheme, *sizes)


_DENSE, _GROUPED = ("m", "n", "k"), ("groups", "m", "n", "k")
_ROUTED = ("m", "experts", "top_k")
_BLOCK = (*_ROUTED, "hidden", "intermediate")
_DECODE = ("m", "context", "head_dim")
_SHAPED = (*_DECODE, "heads", "kv_heads", "page_size")
_PREFILL, _LATENT = ("m", "tokens", "context", "head_dim"), ("m", "context", "heads")

WORKLOADS = {
    "linear": Workload("linear", ("scheme", *_DENSE), Linear),
    "w4": Workload("linear_w4", _DENSE, GemmW4),
    "w4_fp16": Workload("linear_w4", _DENSE, partial(GemmW4, dtype=torch.float16)),
    "w4_bf16_scales": Workload("linear_w4", _DENSE, partial(GemmW4, scale_dtype=torch.bfloat16)),
    "w4_act_order": Workload("linear_w4", _DENSE, partial(GemmW4, act_order=True)),
    "w4a8": Workload("linear_w4", _DENSE, partial(GemmW4, activation="int8")),
    **{name: Workload("linear", _DENSE, _linear_in(name)) for name in ("w8a16", "fp8a16", "mxfp4", "nvfp4")},
    "int8": Workload("scaled_mm", _DENSE, partial(Gemm8Bit, scheme="w8a8")),
    "int8_zero_point": Workload("scaled_mm", _DENSE, partial(Gemm8Bit, scheme="w8a8", symmetric=False)),
    "fp8": Workload("scaled_mm", _DENSE, partial(Gemm8Bit, scheme="fp8", fast_accum=True)),
    "fp8_exact": Workload("scaled_mm", _DENSE, partial(Gemm8Bit, scheme="fp8")),
    "fp8_block": Workload("scaled_mm", _DENSE, partial(Gemm8Bit, scheme="fp8_block")),
    "linear_int8": Workload("linear_w8a8i8", _DENSE, partial(Linear8Bit, scheme="w8a8")),
    "linear_fp8": Workload("linear_fp8", _DENSE, partial(Linear8Bit, scheme="fp8", fast_accum=True)),
    "linear_fp8_block": Workload("linear_fp8", _DENSE, partial(Linear8Bit, scheme="fp8_block")),
    "grouped_int8": Workload("grouped_scaled_mm", _GROUPED, partial(GroupedGemm, scheme="w8a8")),
    "grouped_fp8": Workload("grouped_scaled_mm", _GROUPED, partial(GroupedGemm, scheme="fp8")),
    "grouped_fp8_block": Workload("grouped_scaled_mm", _GROUPED, partial(GroupedGemm, scheme="fp8_block")),
    "route": Workload("route", _ROUTED, Router),
    "linear_route": Workload("linear_route", (*_ROUTED, "hidden"), LinearRouter),
    "moe_w4a16": Workload("moe", _BLOCK, partial(ExpertsBlock, scheme="w4a16")),
    "moe_mxfp4": Workload("moe", _BLOCK, partial(ExpertsBlock, scheme="mxfp4", gating="gpt_oss")),
    "moe_fp8_block": Workload("moe", _BLOCK, partial(ExpertsBlock, scheme="fp8_block")),
    "quantize_int8": Workload("quantize_int8", ("m", "k"), partial(Quantization, scheme="w8a8")),
    "quantize_fp8": Workload("quantize_fp8", ("m", "k"), partial(Quantization, scheme="fp8")),
    "decode_bf16": Workload("attention_decode", _DECODE, Decode),
    "decode_fp8": Workload("attention_decode", _DECODE, partial(Decode, dtype=FP8)),
    "decode_int8": Workload("attention_decode", _DECODE, partial(Decode, dtype=torch.int8)),
    "decode_fp8_dynamic": Workload("attention_decode", _DECODE, partial(Decode, dtype=FP8, dynamic=True)),
    "decode_int8_dynamic": Workload("attention_decode", _DECODE, partial(Decode, dtype=torch.int8, dynamic=True)),
    "decode_bf16_4_tokens": Workload("attention_decode", _DECODE, partial(Decode, tokens=4)),
    "decode_fp8_4_tokens": Workload("attention_decode", _DECODE, partial(Decode, dtype=FP8, tokens=4)),
    "decode_bf16_skewed": Workload("attention_decode", _DECODE, partial(Decode, skewed=True)),
    "decode_fp8_skewed": Workload("attention_decode", _DECODE, partial(Decode, dtype=FP8, skewed=True)),
    "decode_bf16_window": Workload("attention_decode", _DECODE, partial(Decode, windowed=True)),
    "decode_fp8_window": Workload("attention_decode", _DECODE, partial(Decode, dtype=FP8, windowed=True)),
    "decode_bf16_shaped": Workload("attention_decode", _SHAPED, Decode),
    "decode_fp8_shaped": Workload("attention_decode", _SHAPED, partial(Decode, dtype=FP8)),
    "mla_bf16": Workload("attention_decode", _LATENT, LatentDecode),
    "mla_fp8": Workload("attention_decode", _LATENT, partial(LatentDecode, dtype=FP8)),
    "prefill_bf16": Workload("attention_prefill", _PREFILL, Prefill),
    "prefill_fp8": Workload("attention_prefill", _PREFILL, partial(Prefill, dtype=FP8)),
    "prefill_bf16_mixed": Workload("attention_prefill", _PREFILL, partial(Prefill, mixed=True)),
    "prefill_fp8_mixed": Workload("attention_prefill", _PREFILL, partial(Prefill, dtype=FP8, mixed=True)),
    "prefill_bf16_skewed": Workload("attention_prefill", _PREFILL, partial(Prefill, mixed=True, skewed=True)),
    "prefill_bf16_shaped": Workload("attention_prefill", (*_PREFILL, *_SHAPED[3:]), Prefill),
    "write_kv_cache": Workload("write_kv_cache", ("m", "head_dim"), CacheWrite),
    "add_rms_norm": Workload("add_rms_norm", ("m", "k"), AddRMSNorm),
    "add_rms_norm_linear": Workload("add_rms_norm_linear", ("scheme", *_DENSE), AddRMSNormLinear),
    "silu_mul": Workload("silu_mul", ("m", "k"), SiluMul),
    "rotate_and_cache": Workload("rotate_and_cache", ("m", "head_dim"), RotateAndCache),
    "rotate_and_attend": Workload("rotate_and_attend", _DECODE, RotateAndAttend),
}
DIMENSIONS = tuple(dict.fromkeys(name for workload in WORKLOADS.values() for name in workload.dimensions))


class Case(NamedTuple):
    """A workload at one shape."""

    workload: str
    shape: tuple[Size, ...]
    """The sizes, in the order of the workload's dimensions."""

    @classmethod
    def of(cls, workload: str, sizes: Mapping[str, Size]) -> "Case":
        """Make a case from those of `sizes` that are dimensions of the workload."""
        dimensions = find_workload(workload).dimensions
        if missing := [name for name in dimensions if name not in sizes]:
            raise ValueError(f"{workload} needs a size for {' and '.join(missing)}")
        return cls(workload, tuple(check_size(name, sizes[name]) for name in dimensions))

    @property
    def sizes(self) -> dict[str, Size]:
        return dict(zip(WORKLOADS[self.workload].dimensions, self.shape, strict=True))

    @property
    def label(self) -> str:
        """The shape as text, such as `16x4096x4096` or `w4a16 16x4096x4096`."""
        names = [size for size in self.shape if isinstance(size, str)]
        return " ".join([*names, "x".join(str(size) for size in self.shape if isinstance(size, int))])

    def make(self, device: DeviceLike | None = None) -> Problem:
        return WORKLOADS[self.workload].make(resolve_device(device), *self.shape)


def make_problem(workload: str, device: DeviceLike | None = None, **sizes: Size) -> Problem:
    """Make seeded operands, as in `make_problem("fp8", "cuda", m=16, n=4096, k=4096)`."""
    dimensions = find_workload(workload).dimensions
    for name in sizes:
        if name not in dimensions:
            raise ValueError(f"{workload}: {unknown('dimension', name, dimensions)}")
    return Case.of(workload, sizes).make(device)


def find_workload(name: object) -> Workload:
    if not isinstance(name, str) or name not in WORKLOADS:
        raise ValueError(unknown("workload", name, WORKLOADS))
    return WORKLOADS[name]


def check_size(dimension: str, size: object) -> Size:
    if dimension == "scheme":
        if not isinstance(size, str) or size not in FORMATS:
            raise ValueError(unknown("scheme", size, FORMATS))
        return size
    if type(size) is not int or size < 1:
        raise ValueError(f"{dimension} must be a whole number from 1 up, got {size!r}")
    return size
