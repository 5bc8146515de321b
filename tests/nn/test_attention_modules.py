import copy
import pickle

import pytest
import torch
from support import DEFAULT_DISPATCH, FP8, relative_error
from torch import nn

import infiniops
from infiniops import QuantizationConfig
from infiniops.nn import DecodeAttention, LatentKVCache, PagedKVCache


@DEFAULT_DISPATCH
def test_attention_over_a_cache_written_through_its_block_table(device):
    attention = DecodeAttention(PagedKVCache(6, 4, 2, 16, device=device), scale=0.3)
    table, lengths = torch.tensor([[4, 1, 3], [0, 5, 2]], device=device), torch.tensor([10, 7], device=device)
    positions = torch.arange(10, device=device) - (10 - lengths[:, None])
    (keys, values), query = torch.randn(2, 2, 10, 2, 16, device=device), torch.randn(2, 2, 16, device=device)
    attention.cache.write(keys.flatten(0, 1), values.flatten(0, 1), attention.cache.slots(table, positions).flatten())
    logits = 0.3 * torch.einsum("bhd,bthd->bth", query, keys).masked_fill(positions[..., None] < 0, -torch.inf)
    expected = torch.einsum("bth,bthd->bhd", logits.softmax(dim=1), values)
    assert relative_error(attention(query, lengths, table), expected) < 0.002
    assert not attention.state_dict()


@DEFAULT_DISPATCH
@pytest.mark.parametrize(("kv_cache", "code"), [("fp8", FP8), (QuantizationConfig(kv_cache="int8"), torch.int8)])
def test_casts_and_copies_keep_an_8_bit_cache(device, kv_cache, code):
    attention = DecodeAttention(PagedKVCache(1, 8, 2, 16, kv_cache=kv_cache, device=device, dtype=torch.float16))
    attention.cache.write(*torch.randn(2, 8, 2, 16, device=device), torch.arange(8, device=device))
    inputs = torch.randn(1, 2, 16, device=device), torch.tensor([8], device=device)
    expected = attention(*inputs)
    for other in (copy.deepcopy(attention), pickle.loads(pickle.dumps(attention)), attention.bfloat16()):
        assert [each.dtype for each in other.cache.buffers()] == [code, torch.float32] * 2
        assert torch.equal(other(*inputs), expected)
    assert not attention.state_dict()


def test_a_float_cache_follows_its_model_and_an_unknown_format_is_refused():
    cache = PagedKVCache(1, 8, 2, 16, kv_cache=QuantizationConfig()).half()
    assert [each.dtype for each in cache.buffers()] == [torch.float16] * 2
    with pytest.raises(ValueError, match=r"kv_cache.*int8"):
        PagedKVCache(1, 8, 2, 16, kv_cache="int4")


def test_decode_attention_passes_on_every_option():
    cache, query, lengths = PagedKVCache(2, 8, 2, 16), torch.randn(2, 3, 4, 16), torch.tensor([8, 5])
    options = {"scale": 0.5, "window": 4, "softcap": 2.0, "sinks": nn.Parameter(torch.randn(4))}
    attention = DecodeAttention(cache, **options, alibi_slopes=(slopes := torch.rand(4)))
    operands = (query, cache.keys.normal_(), cache.values.normal_(), lengths)
    expected = infiniops.attention_decode(*operands, **options, alibi_slopes=slopes, return_lse=True)
    assert all(map(torch.equal, attention(query, lengths, return_lse=True), expected))
    assert not attention.state_dict()
    assert attention.to("meta").sinks.is_meta


def test_a_cast_rounds_no_slope_or_sink_and_widens_no_fp8_cache():
    numbers = torch.rand(4)
    attention = DecodeAttention(PagedKVCache(2, 8, 2, 16), sinks=numbers, alibi_slopes=numbers).bfloat16()
    assert torch.equal(attention.sinks, numbers) and torch.equal(attention.alibi_slopes, numbers)
    assert attention.cache.keys.dtype == torch.bfloat16
    assert PagedKVCache(2, 8, 2, 16, dtype=FP8).half().keys.dtype == FP8


def test_a_latent_cache_stays_one_tensor_through_casts_and_copies():
    cache = LatentKVCache(2, 8, 1, 24, value_dim=16)
    for other in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache.half()):
        other.write(torch.arange(24).to(other.keys.dtype).view(1, 1, 24), None, torch.tensor([9]))
        assert other.values[1, 1, 0].tolist() == list(range(16))
        assert [name for name, _ in other.named_buffers()] == ["keys"]
    with pytest.raises(ValueError, match="value_dim must be from 1 to 24, got 25"):
        LatentKVCache(2, 8, 1, 24, value_dim=25)
