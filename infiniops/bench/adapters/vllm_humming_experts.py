"""vLLM's experts block on Humming's indexed GEMMs, for 4-bit weights. It needs the Humming that vLLM 0.26 pins."""

from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor
from torch.nn.functional import linear
from vllm.model_executor.layers.fused_moe.activation import MoEActivation, apply_moe_activation
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

from ..problems.experts import ExpertsBlock
from ..problems.problem import Entry
from .vllm_experts import gpt_oss_parameters


def enter(problem: ExpertsBlock) -> Entry:
    x, top_k, pairs = problem.x, problem.top_k, len(problem.x) * problem.top_k
    experts, _, intermediate = problem.down.shape
    activation = MoEActivation.SWIGLUOAI if problem.gating == "gpt_oss" else MoEActivation.SILU
    layers = _mxfp4(problem) if problem.down.scheme == "mxfp4" else _w4a16(problem)
    # Left to choose its tiles at the call, it would build a kernel for every range of M.
    first, second = (get_heuristics_config(each.humming_metas[""], pairs, gemm_type="indexed") for each in layers)
    rows = first["block_shape"][0]
    if rows != second["block_shape"][0]:
        raise NotImplementedError("its two GEMMs want the tokens sorted into blocks of different sizes")

    def block(router: Tensor, gate_up: Any, down: Any) -> Any:
        weights, ids, _ = fused_topk(x, linear(x, router, problem.router_bias), top_k, renormalize=True)
        order = moe_align_block_size(ids, rows, experts, ignore_invalid_experts=True)
        shared = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), order, strict=True))
        shared |= {"valid_shape_m": pairs, "compute_config": {"gemm_type": "indexed"}}
        projected = gate_up(x, x.new_empty(pairs, 2 * intermediate), top_k=top_k, tuning_config=first, **shared)
        gated = apply_moe_activation(activation, x.new_empty(pairs, intermediate), projected)
        terms = down(gated, x.new_empty(pairs, x.shape[1]), tuning_config=second, **shared)
        return moe_fused_mul_sum(terms.view(len(x), top_k, -1), weights, topk_ids=ids)

    return Entry(block, (problem.router, *layers), bytes_read=problem.nbytes)


def _w4a16(problem: ExpertsBlock) -> list[Any]:
    config = {"dtype": "uint4", "group_size": 128}
    stacks = problem.gate_up.tensors, problem.down.tensors
    return [_layer(config, weight=each["codes"], weight_scale=each["scales"]) for each in stacks]


def _mxfp4(problem: ExpertsBlock) -> list[Any]:
    config = {"dtype": "float4e2m1", "scale_dtype": "float8e8m0", "group_size": 32}
    parameters = gpt_oss_parameters(problem, 0, 0)
    return [
        _layer(
            config,
            weight=parameters[f"{stack}_weight"].view(torch.int32),
            weight_scale=parameters[f"{stack}_weight_scale"].view(torch.float8_e8m0fnu),
            bias=parameters[f"{stack}_bias"],
        )
        for stack in ("w13", "w2")
    ]


def _layer(config: dict[str, Any], **tensors: Tensor) -> Any:
    """The sizes are padded as vLLM pads them."""
    experts, n, words = tensors["weight"].shape
    sizes = {"num_experts": experts, "pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
    with tensors["weight"].device:
        layer = HummingLayer(n, 8 * words, config, has_bias="bias" in tensors, torch_dtype=torch.bfloat16, **sizes)
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer
