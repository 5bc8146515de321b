"""Triton's interpreter refuses the calls that it would get wrong."""

import pytest
import torch
from support import FP8, HAS_GPU, on, target

import infiniops

pytestmark = [on([target("nvidia", "cpu")]), pytest.mark.skipif(HAS_GPU, reason="Triton compiles where there is a GPU")]


@pytest.mark.parametrize("scheme", ["w4a16", "w8a16", "mxfp4"])
def test_a_weight_only_gemm_refuses_bfloat16(device, scheme):
    weight = infiniops.quantize_weight(torch.randn(32, 128), scheme)
    with pytest.raises(NotImplementedError, match="interpreter cannot multiply bfloat16"):
        infiniops.linear(torch.randn(2, 128).bfloat16(), weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_attention_refuses_a_query_that_it_multiplies_in_bfloat16(device, dtype):
    query, cache = torch.randn(1, 2, 32).to(dtype), torch.randn(1, 8, 1, 32).to(dtype)
    with pytest.raises(NotImplementedError, match="interpreter cannot multiply bfloat16"):
        infiniops.attention_decode(query, cache, cache, torch.tensor([8]))
