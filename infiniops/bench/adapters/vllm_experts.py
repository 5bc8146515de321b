"""vLLM's experts block: its top-k kernel, then Marlin for 4-bit weights, or its Triton kernel for block fp8."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk
from vllm.model_executor.layers.quantization.utils.marlin_utils import (
    marlin_make_workspace_new,
    marlin_moe_permute_scales,
)
from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import prepare_moe_mxfp4_layer_for_marlin
from vllm.scalar_type import scalar_types

from ..problems.experts import ExpertsBlock
from ..problems.problem import Entry
from .marlin import bind

_Experts = tuple[Callable[..., Tensor], tuple[Tensor, ...]]
"""A function of the routing weights, the ids and the large operands, and those operands."""


def enter(problem: ExpertsBlock) -> Entry:
    experts, weights = {"w4a16": _w4a16, "mxfp4": _mxfp4, "fp8_block": _fp8_block}[problem.down.scheme](problem)

    def block(router: Tensor, *weights: Tensor) -> Tensor:
        logits = linear(problem.x, router, problem.router_bias)
        return experts(*fused_topk(problem.x, logits, problem.top_k, renormalize=True)[:2], *weights)

    note = "Triton" if problem.down.scheme == "fp8_block" else "Marlin"
    return Entry(block, (problem.router, *weights), note=note, bytes_read=problem.nbytes)


def _w4a16(problem: ExpertsBlock) -> _Experts:
    def convert(weight: Any) -> tuple[Tensor, Tensor]:
        experts, n, k = weight.shape
        if n % 128 or k % 128 or k == 128:
            raise NotImplementedError("serves sizes of two or more whole groups")
        repack = bind(ops.gptq_marlin_moe_repack, perm=weight.codes.new_empty(experts, 0))
        codes = repack(weight.codes.mT.contiguous(), size_k=k, size_n=n, num_bits=4)
        return codes, marlin_moe_permute_scales(weight.scales.mT.to(problem.x.dtype).contiguous(), k, n, 128)

    (w1, w1_scale), (w2, w2_scale) = convert(problem.gate_up), convert(problem.down)
    marlin = _marlin(problem, quant_type_id=scalar_types.uint4b8.id, bias1=None, bias2=None)
    return partial(marlin, problem.x), (w1, w2, w1_scale, w2_scale)


def gpt_oss_parameters(problem: ExpertsBlock, more_h: int, more_i: int) -> dict[str, Tensor]:
    """The experts as vLLM loads them and by its names, with gate and up interleaved, and zeros added to H and I."""
    assert problem.gate_up_bias is not None and problem.down_bias is not None

    def gate_up(rows: Tensor, *columns: int) -> Tensor:
        return pad(torch.stack(rows.chunk(2, dim=1), dim=2).flatten(1, 2), (*columns, 0, 2 * more_i))

    first, second = problem.gate_up.tensors, problem.down.tensors
    return {
        "w13_weight": gate_up(first["codes"], 0, more_h // 2),
        "w2_weight": pad(second["codes"], (0, more_i // 2, 0, more_h)),
        "w13_weight_scale": gate_up(first["scales"], 0, more_h // 32),
        "w2_weight_scale": pad(second["scales"], (0, more_i // 32, 0, more_h)),
        "w13_bias": gate_up(problem.gate_up_bias),
        "w2_bias": pad(problem.down_bias, (0, more_h)),
    }


def _mxfp4(problem: ExpertsBlock) -> _Experts:
    """As in vLLM, H is padded to a multiple of 256 and I to one of 128."""
    _, hidden, intermediate = problem.down.shape
    more_h = -hidden % 256
    parameters = gpt_oss_parameters(problem, more_h, -intermediate % 128)
    layer = SimpleNamespace(params_dtype=problem.x.dtype)
    *weights, bias1, bias2 = prepare_moe_mxfp4_layer_for_marlin(layer, *parameters.values())
    options = {"bias1": bias1, "bias2": bias2, "activation": MoEActivation.SWIGLUOAI}
    marlin = _marlin(problem, quant_type_id=scalar_types.float4_e2m1f.id, **options)
    return lambda *operands: marlin(pad(problem.x, (0, more_h)), *operands)[:, :hidden], tuple(weights)


def _marlin(problem: ExpertsBlock, **options: Any) -> Callable[..., Tensor]:
    def run(x: Tensor, weights: Tensor, ids: Tensor, w1: Tensor, w2: Tensor, first: Tensor, second: Tensor) -> Any:
        routed = {"topk_weights": weights, "topk_ids": ids}
        return fused_marlin_moe(x, w1, w2, w1_scale=first, w2_scale=second, workspace=locks, **routed, **options)

    locks = marlin_make_workspace_new(problem.x.device, 4)
    return run


def _fp8_block(problem: ExpertsBlock) -> _Experts:
    def run(weights: Tensor, ids: Tensor, w1: Tensor, w1_scale: Tensor, w2: Tensor, w2_scale: Tensor) -> Any:
        config = fp8_w8a8_moe_quant_config(w1_scale, w2_scale, block_shape=[128, 128])
        return fused_experts(problem.x, w1, w2, weights, ids, quant_config=config)

    return run, (*problem.gate_up.tensors.values(), *problem.down.tensors.values())
