"""PyTorch with no quantization or paging. Its operands are the problem's, dequantized, so the same reference holds."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import linear, scaled_dot_product_attention

from ..problems.attention import Decode, Prefill
from ..problems.gemm_8bit import Gemm8Bit, GroupedGemm
from ..problems.linear import Linear
from ..problems.problem import Entry

_FASTEST_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def enter(problem: Linear | Gemm8Bit | Decode | Prefill) -> Entry:
    if isinstance(problem, Prefill):
        return _prefill(problem)
    if isinstance(problem, Decode):
        return _decode(problem)
    if isinstance(problem, Linear):
        return Entry(partial(linear, problem.exact_tokens().bfloat16()), (problem.weight.dequantize(torch.bfloat16),))
    x, weight = problem.tokens.dequantize().bfloat16(), problem.quantized.dequantize(torch.bfloat16)
    if isinstance(problem, GroupedGemm):
        ends = problem.m_sizes.cumsum(dim=0).int()
        return Entry(lambda weights: torch._grouped_mm(x, weights.mT, ends), (weight,))
    return Entry(partial(linear, x), (weight,))


def _decode(problem: Decode) -> Entry:
    query = problem.query[:, 0, :, None]

    def attend(keys: Tensor, values: Tensor) -> Tensor:
        with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
            return scaled_dot_product_attention(query, keys, values, enable_gqa=True).transpose(1, 2)

    caches = (cache.bfloat16().contiguous() for cache in problem.dense(int(problem.seq_lens[0])))
    return Entry(attend, tuple(caches), note="dense cache")


def _prefill(problem: Prefill) -> Entry:
    batch, tokens, context = len(problem.counts), problem.counts[0], problem.lengths[0]
    mask = None if tokens == context else causal_lower_right(tokens, context)

    def attend(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
            return scaled_dot_product_attention(query, keys, values, mask, is_causal=mask is None, enable_gqa=True)

    query = problem.query.unflatten(0, (batch, tokens)).transpose(1, 2)
    caches = (torch.stack(each).bfloat16() for each in zip(*map(problem.dense, range(batch)), strict=True))
    return Entry(attend, (query, *caches), lambda result: result.transpose(1, 2).flatten(0, 1), "dense cache")
