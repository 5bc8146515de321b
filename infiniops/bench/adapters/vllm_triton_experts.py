"""vLLM's default for gpt-oss on Hopper: the routing and the MXFP4 GEMMs of Triton's own kernel library."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn.functional import linear
from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
from vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe import triton_kernel_moe_forward
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import (
    Mxfp4MoeBackend,
    convert_gpt_oss_weight_to_mxfp4_moe_kernel_format,
)

from ..problems.experts import ExpertsBlock
from ..problems.problem import Entry
from .vllm_experts import gpt_oss_parameters


def enter(problem: ExpertsBlock) -> Entry:
    parameters = gpt_oss_parameters(problem, 0, -problem.down.shape[2] % 64)
    layer = SimpleNamespace(**parameters)  # The conversion deletes the layer's plain weights.
    *weights, bias1, bias2 = convert_gpt_oss_weight_to_mxfp4_moe_kernel_format(
        Mxfp4MoeBackend.TRITON, layer, **parameters
    )

    def block(router: Tensor, w1: Any, w2: Any, w1_scale: Any, w2_scale: Any) -> Any:
        logits = linear(problem.x, router, problem.router_bias)
        config = mxfp4_w4a16_moe_quant_config(w1_scale, w2_scale, bias1, bias2)
        return triton_kernel_moe_forward(problem.x, w1, w2, logits, problem.top_k, True, quant_config=config)

    return Entry(block, (problem.router, *weights), bytes_read=problem.nbytes)
