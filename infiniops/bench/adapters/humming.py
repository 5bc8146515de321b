"""Humming's kernels, which it builds with NVRTC."""

import json
from functools import partial
from typing import Any

import torch
from humming.forward import humming_forward
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor
from torch.nn.functional import pad

from ..problems.gemm_8bit import Gemm8Bit, GroupedGemm, Linear8Bit
from ..problems.gemm_w4 import GemmW4
from ..problems.problem import Entry


def enter(problem: GemmW4 | Gemm8Bit) -> list[Entry]:
    if isinstance(problem, GemmW4):
        weight = problem.weight
        tensors = {"weight": weight.codes, "weight_scale": weight.scales}
        weight_config = {"dtype": "uint4", "group_size": weight.group_size}
        return _entries(_layer(problem, tensors, weight_config, {}), problem.x)

    # Its integer codes are unsigned, with 128 for zero.
    dtype, offset = ("int8", 128) if problem.scheme == "w8a8" else ("float8e4m3", 0)
    words = (problem.weight.view(torch.uint8) ^ offset).view(torch.int32)
    tensors = {"weight": words, "weight_scale": problem.weight_scale[..., None]}
    layer = _layer(problem, tensors, {"dtype": dtype}, {"dtype": dtype})
    if isinstance(problem, Linear8Bit):
        return _entries(layer, problem.x)
    a, scale_a, _ = problem.tokens
    if isinstance(problem, GroupedGemm):
        starts = pad(problem.m_sizes.cumsum(dim=0), (1, 0))
        return _entries(layer, a, "grouped_contiguous", input_scale=scale_a, expert_layout=starts)
    return _entries(layer, a, input_scale=scale_a)


def _layer(
    problem: GemmW4 | Gemm8Bit,
    tensors: dict[str, Tensor],
    weight_config: dict[str, Any],
    input_config: dict[str, Any],
) -> Any:
    experts = len(problem.sizes) if isinstance(problem, GroupedGemm) else None
    with problem.device:
        layer = HummingLayer(
            problem.n, problem.k, weight_config, input_config, num_experts=experts, torch_dtype=torch.bfloat16
        )
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer


def _entries(layer: Any, inputs: Tensor, kind: str = "dense", **arguments: Tensor) -> list[Entry]:
    # Left to choose its tiles at the call, it would build a kernel for every range of M.
    tiles = get_heuristics_config(layer.humming_config, len(inputs), gemm_type=kind, device=inputs.device)
    forward = partial(
        humming_forward,
        layer.humming_config,
        inputs,
        weight_scale_2=getattr(layer, "weight_scale_2", None),
        locks=layer.locks,
        compute_config=json.dumps({"gemm_type": kind}),
        **arguments,
    )
    # On Hopper, its heuristics leave programmatic dependent launch off.
    with_pdl = partial(forward, tuning_config=json.dumps(tiles | {"use_pdl": True}), use_pdl=True)
    operands = layer.weight.data, layer.weight_scale.data
    return [Entry(partial(forward, tuning_config=json.dumps(tiles)), operands), Entry(with_pdl, operands, note="PDL")]
