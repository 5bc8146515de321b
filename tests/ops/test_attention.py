"""Decode attention and its cache: inputs that have broken other libraries, long contexts, and changing lengths."""

import itertools
import math

import numpy as np
import pytest
import torch
from support import COMPILED_TARGETS, FP8, GPU_TARGETS, on, relative_error

import infiniops
from infiniops import attention_decode, write_kv_cache
from infiniops.nn import DecodeAttention, PagedKVCache

FORMATS = pytest.mark.parametrize("kv_cache", [None, "fp8", "int8"])
CODES = pytest.mark.parametrize("code", [FP8, torch.int8])


def filled(shape, value, dtype, device):
    return torch.full(shape, value, device=device).to(dtype)


def cached(keys, values, kv_cache):
    """A cache of 16-slot pages that holds [tokens, Hkv, D] in order."""
    cache = PagedKVCache(len(keys) // 16, 16, *keys.shape[1:], kv_cache=kv_cache, device=keys.device, dtype=keys.dtype)
    cache.write(keys, values, torch.arange(len(keys), device=keys.device))
    return cache


def contents(cache):
    """The dequantized keys and values, [slots, Hkv, D]."""
    pairs = ((cache.keys, cache.k_scale), (cache.values, cache.v_scale))
    return [
        (codes.float() if scale is None else codes.float() * scale[..., None]).flatten(0, 1) for codes, scale in pairs
    ]


def exact(query, keys, values):
    """Return the exact attention of one token's [H, D] over [keys, Hkv, D]."""
    query = query.double().unflatten(0, (keys.shape[1], -1)) / math.sqrt(query.shape[1])
    weights = torch.einsum("grd,kgd->grk", query, keys.double()).softmax(dim=2)
    return torch.einsum("grk,kgd->grd", weights, values.double()).flatten(0, 1)


def in_order(cache, batch):
    """A block table in which every sequence reads the cache from its start."""
    return torch.arange(len(cache.keys), device=cache.keys.device).expand(batch, -1)


def test_every_option_on_numbers_that_can_be_followed_by_hand(device):
    """Keys 0 to 3 have the scores 0, 2, 4, 6 and the values 1, 2, 4, 8. The two tokens see keys 1, 2 and 2, 3."""
    keys, values = torch.tensor([[0, 1, 2, 3], [2, 4, 8, 16]], dtype=torch.int8, device=device).view(2, 1, 4, 1, 1)
    query, one = torch.ones(1, 2, 1, 1, device=device), torch.ones(1, device=device)
    options = {"scale": np.float32(0.5), "k_scale": 4 * one, "v_scale": 0.5, "window": np.int32(2), "softcap": 5}
    length = torch.tensor([4], device=device)
    out, lse = attention_decode(
        query, keys, values, length, **options, sinks=3 * one, alibi_slopes=one, return_lse=True
    )
    for token, (score, value) in enumerate([(2, 2), (4, 4)]):
        older, newer = math.exp(5 * math.tanh(score / 5) - 1), math.exp(5 * math.tanh((score + 2) / 5))
        total = older + newer + math.exp(3)
        assert out[0, token].item() == pytest.approx((older + 2 * newer) * value / total, rel=0.002)
        assert lse[0, token].item() == pytest.approx(math.log(total), abs=0.002)


@pytest.mark.parametrize(
    ("softcap", "expected"), [(torch.finfo(torch.float32).max, 1.75), (1e300, 1.75), (1e-300, 1.5)]
)
def test_a_cap_at_the_ends_of_floating_point(device, softcap, expected):
    keys, values = torch.tensor([[0, 1], [1, 2]], dtype=torch.int8, device=device).view(2, 1, 2, 1, 1)
    query, length = torch.ones(1, 1, 1, device=device), torch.tensor([2], device=device)
    out = attention_decode(query, keys, values, length, scale=math.log(3), softcap=softcap)
    assert out.item() == pytest.approx(expected, rel=0.002)


@pytest.mark.parametrize("pages", [0, 1])
def test_a_token_that_sees_no_key_gives_zeros_and_its_sink(device, pages):
    cache, query = filled((pages, 4, 1, 8), torch.nan, torch.float16, device), torch.ones(1, 2, 8, device=device).half()
    length, table = torch.tensor([0], device=device), torch.tensor([[-1]], device=device)
    sinks = torch.tensor([2, -torch.inf], device=device)
    out, lse = attention_decode(query, cache, cache, length, table, sinks=sinks, return_lse=True)
    assert (out == 0).all()
    torch.testing.assert_close(lse[0], sinks)


@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (24, 4), (56, 8), (64, 4)])
@pytest.mark.parametrize("stored", [torch.float16, FP8])
def test_uncommon_head_ratios(device, heads, kv_heads, stored):
    keys = torch.randn(1, 40, kv_heads, 64, device=device).to(stored)
    values = torch.arange(kv_heads, device=device).float().to(stored)[:, None].expand_as(keys)
    query, length = torch.randn(1, heads, 64, device=device).half(), torch.tensor([37], device=device)
    expected = (torch.arange(heads, device=device) // (heads // kv_heads)).half()[None, :, None].expand_as(query)
    torch.testing.assert_close(attention_decode(query, keys, values, length), expected)


@on(COMPILED_TARGETS)
@pytest.mark.parametrize("kv_heads", [1, 2, 8])
@pytest.mark.parametrize("window", [None, 1000])
def test_fp8_with_small_heads(device, kv_heads, window):
    cache = cached(*torch.randn(2, 8192, kv_heads, 64, device=device).bfloat16(), "fp8")
    lengths, (keys, values) = [64, 1025, 8192], contents(cache)
    query, attention = torch.randn(3, 8, 64, device=device).bfloat16(), DecodeAttention(cache, window=window)
    result = attention(query, torch.tensor(lengths, device=device), in_order(cache, 3))
    for b, length in enumerate(lengths):
        seen = slice(max(length - (window or length), 0), length)
        assert relative_error(result[b], exact(query[b], keys[seen], values[seen])) <= 0.006


@pytest.mark.parametrize("stored", [torch.float16, FP8, torch.int8])
def test_stale_slots_are_never_read(device, stored):
    keys, values = filled((2, 8, 4, 2, 64), torch.nan, stored, device)
    scales = dict(zip(("k_scale", "v_scale"), filled((2, 8, 4, 2), torch.nan, torch.float32, device), strict=True))
    table = torch.tensor([[5, 2, 7, 0, -1, 10**6]], device=device)
    slots = (4 * table[0, :4, None] + torch.arange(4, device=device)).flatten()[:13]
    ones, length = filled((13, 2, 64), 1, torch.float16, device), torch.tensor([13], device=device)
    write_kv_cache(ones, ones, keys, values, slots)
    assert (attention_decode(ones[:1], keys, values, length, table) == 1).all()
    write_kv_cache(ones, ones, keys, values, slots, **scales)
    torch.testing.assert_close(attention_decode(ones[:1], keys, values, length, table, **scales), ones[:1])


def test_every_fp8_byte_in_a_cache_decodes_as_in_pytorch(device):
    """A lone value is the result, and the lse of a lone key is its dot product with the query."""
    values = torch.arange(256, dtype=torch.uint8, device=device).view(FP8).view(1, 1, 1, 256)
    keys, query = values.float().nan_to_num().to(FP8), torch.eye(256, device=device).half()[None]
    out, lse = attention_decode(query, keys, values, torch.tensor([1], device=device), scale=1, return_lse=True)
    torch.testing.assert_close(out[0, 0], values.half().flatten(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(lse[0], keys.float().flatten(), rtol=1e-5, atol=1e-5)


def test_a_nan_stays_in_its_sequence_and_head(device):
    keys, values = torch.randn(2, 3, 20, 2, 16, device=device).half()
    query, lengths = torch.randn(3, 4, 16, device=device).half(), torch.tensor([20] * 3, device=device)
    query[0, 1, 5] = keys[1, 7, 1, 0] = torch.nan
    spoiled = attention_decode(query, keys.to(FP8), values.to(FP8), lengths).isnan().sum(dim=2)
    assert spoiled.tolist() == [[0, 16, 0, 0], [0, 0, 16, 16], [0, 0, 0, 0]]


@on(COMPILED_TARGETS)
@CODES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_queries_far_outside_float16s_range(device, code, dtype):
    keys, values = (20 * torch.randn(2, 1, 100, 2, 64, device=device)).to(code)
    query, sizes = torch.randn(4, 64, device=device).to(dtype), torch.tensor([2.0**40, 2.0**-40], device=device)
    far = (query * sizes.repeat_interleave(2)[:, None]).to(dtype)[None]
    result = attention_decode(far, keys, values, torch.tensor([100], device=device), k_scale=1 / sizes / 16)
    assert relative_error(result[0], exact(query, keys[0].float() / 16, values[0].float())) <= 0.006


@pytest.mark.parametrize(("kv_cache", "rounding"), [("fp8", 0.06), ("int8", 0.015)])
def test_computed_scales_need_no_calibration(device, kv_cache, rounding):
    """Each sequence's values have a size of their own, and no one scale could serve them all."""
    keys, values = torch.randn(2, 3, 16, 2, 64, device=device)
    values *= torch.tensor([1e-9, 1, 1e9], device=device)[:, None, None, None]
    cache, query = cached(keys.flatten(0, 1), values.flatten(0, 1), kv_cache), torch.randn(3, 4, 64, device=device)
    result = DecodeAttention(cache)(query, torch.tensor([16] * 3, device=device))
    for b in range(3):
        assert relative_error(result[b], exact(query[b], keys[b], values[b])) <= rounding


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, FP8, torch.float8_e8m0fnu])
def test_computed_scales_of_any_dtype(device, dtype):
    """Rows whose scales are 2 and the smallest, and a skipped token."""
    rows = torch.tensor([[[254.0, -5, 7]], [[0, 0, 0]], [[9, 9, 9]]], device=device)
    (keys, values), scale = (
        filled((2, 1, 3, 1, 3), 1, torch.int8, device),
        filled((1, 3, 1), 4.0, dtype, "cpu").to(device),
    )
    write_kv_cache(rows, rows, keys, values, torch.tensor([2, 0, -1], device=device), k_scale=scale, v_scale=0.5)
    assert keys.view(3, 3).tolist() == [[0, 0, 0], [1, 1, 1], [127, -2, 4]]
    assert values.view(3, 3).tolist() == [[0, 0, 0], [1, 1, 1], [127, -10, 14]]
    assert scale.cpu().double().flatten().tolist() == [max(torch.finfo(dtype).tiny, 2.0**-126), 4, 2]


@on(COMPILED_TARGETS)
def test_autocast_changes_nothing(device):
    operands = (torch.randn(1, 2, 8, device=device), *torch.randn(2, 1, 9, 1, 8, device=device))
    expected = attention_decode(*operands, length := torch.tensor([9], device=device))
    with torch.autocast(device, dtype=torch.bfloat16):
        assert torch.equal(attention_decode(*operands, length), expected)


@on(COMPILED_TARGETS)
@pytest.mark.parametrize("stored", [FP8, torch.bfloat16])
def test_cache_past_2_to_the_31_elements(device, stored):
    """On a CPU, only the page that is touched takes memory."""
    cache = torch.empty(131073, 16, 8, 128, dtype=stored, device=device)
    three, last_page = filled((1, 8, 128), 3, torch.bfloat16, device), torch.tensor([131072], device=device)
    cache[-1].zero_()
    write_kv_cache(three, three, cache, cache, 16 * last_page)
    assert (cache[-1, 0].float() == 3).all()
    assert (attention_decode(three, cache, cache, last_page.sign(), last_page[None]) == 3).all()


@on(COMPILED_TARGETS)
@FORMATS
def test_one_graph_stays_right_as_the_lengths_change(device, kv_cache):
    cache = cached(*torch.randn(2, 2048, 2, 64, device=device).half(), kv_cache)
    attention, table, (keys, values) = DecodeAttention(cache), in_order(cache, 8), contents(cache)
    query, uniform = torch.randn(8, 8, 64, device=device).half(), torch.full((8,), 300, device=device)
    graph = infiniops.capture(attention, query, uniform, table)
    for lengths in ([300] * 8, [3, 0, 17, 2048, 0, 1, 64, 5], [0] * 8, [2048] * 8, [0] * 7 + [1]):
        inputs = (query, torch.tensor(lengths, device=device), table)
        expected = torch.stack([exact(query[b], keys[:length], values[:length]) for b, length in enumerate(lengths)])
        result = graph(*inputs)
        assert ((result - expected).norm(dim=(1, 2)) <= 0.002 * expected.norm(dim=(1, 2))).all()
        assert torch.equal(result, attention(*inputs))


@on(GPU_TARGETS)
@pytest.mark.parametrize("kv_cache", [None, "fp8"])
@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (128, 1)])
@pytest.mark.parametrize("batch", [1, 3, 20, 32, 33])
def test_a_few_sequences_of_very_different_lengths(device, kv_cache, heads, kv_heads, batch):
    """Up to 32 sequences get their own split-KV workers if there are enough, and otherwise use stream-K."""
    cache = cached(*torch.randn(2, 8192, kv_heads, 128, device=device).bfloat16(), kv_cache)
    query, (keys, values) = torch.randn(batch, heads, 128, device=device).bfloat16(), contents(cache)
    for longest, window in itertools.product([2, 100, 400, 2000, 8192], [None, 700]):
        lengths = (longest * torch.rand(batch) ** 2).long()
        lengths[batch // 2], lengths[-1] = 0, longest
        result = DecodeAttention(cache, window=window)(query, lengths.to(device), in_order(cache, batch))
        for b, length in enumerate(lengths.tolist()):
            seen = slice(max(length - (window or length), 0), length)
            expected = exact(query[b], keys[seen], values[seen])
            assert (result[b] - expected).norm() <= 0.006 * expected.norm(), (lengths, window, b)


@on(GPU_TARGETS)
@FORMATS
@pytest.mark.parametrize("lead", [0, 12, 16])
def test_error_at_128k_keys(device, kv_cache, lead):
    """The first key's logit may `lead`, so that the others' probabilities are below float16's normal numbers and yet
    add up. One sequence is split many ways, and 160 hardly at all."""
    keys, values = torch.randn(2, 2**17, 2, 128, device=device, dtype=torch.bfloat16)
    query = torch.randn(8, 128, device=device).bfloat16()
    if lead:
        query[:, 0], keys[0], keys[:, :, 0] = 4, 0, 0
        keys[0, :, 0] = lead * math.sqrt(128) / 4
        values[1:] += 1
    cache = cached(keys, values, kv_cache)
    expected = exact(query, *contents(cache))
    for batch in (1, 160):
        lengths = torch.full((batch,), 2**17, device=device)
        result = DecodeAttention(cache)(query.repeat(batch, 1, 1), lengths, in_order(cache, batch))
        assert relative_error(result, expected.expand_as(result)) <= 0.006


@on(GPU_TARGETS)
@FORMATS
def test_a_split_sequence_gives_the_same_bits_every_time(device, kv_cache):
    cache = cached(*torch.randn(2, 8192, 2, 128, device=device).bfloat16(), kv_cache)
    attention, lengths = DecodeAttention(cache), torch.tensor([8192, 5, 3001], device=device)
    inputs = (torch.randn(3, 2, 8, 128, device=device).bfloat16(), lengths, in_order(cache, 3))
    for results in zip(*[attention(*inputs, return_lse=True) for _ in range(100)], strict=True):
        assert (torch.stack(results) == results[0]).all()


@on(GPU_TARGETS)
@FORMATS
def test_the_workspace_does_not_grow_with_the_context(device, kv_cache):
    query = torch.randn(4, 8, 128, device=device).bfloat16()

    def workspace_bytes(length):
        cache = PagedKVCache(length // 16, 16, 2, 128, kv_cache=kv_cache, device=device, dtype=query.dtype)
        inputs = (query, torch.full((4,), length, device=device), in_order(cache, 4))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        DecodeAttention(cache)(*inputs)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    assert workspace_bytes(1024) >= workspace_bytes(2**17)


@on(GPU_TARGETS)
@pytest.mark.parametrize("stored", [torch.float16, FP8])
@pytest.mark.parametrize("window", [None, 20])
def test_indices_out_of_range_stay_inside_the_tensors(device, stored, window):
    room, scale_room = (torch.full((2, 6, 16, 2, *last), torch.nan, device=device) for last in ([64], []))
    room[:, 2:4] = scale_room[:, 2:4] = 1
    room = room.to(stored)
    scales = {"k_scale": scale_room[0, 2:4], "v_scale": scale_room[1, 2:4]} if stored == FP8 else {}
    token, slots = filled((4, 2, 64), 1, torch.float16, device), torch.tensor([32, 40, -7, 2**40], device=device)
    write_kv_cache(token, token, *room[:, 2:4], slots, **scales)
    for each in (room.float(), scale_room):
        assert each.isnan().sum() == each.numel() * 2 // 3
    lengths = torch.tensor([33, 2**40, 20, -5], device=device)
    table = torch.tensor([[0, 1], [2, -1], [2**40, -(2**40)], [0, 0]], device=device)
    result = attention_decode(token, *room[:, 2:4], lengths, table, window=window, **scales)
    assert result[:, 0, 0].tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_explaining_a_write_writes_nothing(dtype):
    new, cache, scales = (
        torch.ones(1, 1, 8),
        torch.zeros(1, 4, 1, 8, dtype=torch.int8),
        torch.zeros(1, 4, 1, dtype=dtype),
    )
    explanation = infiniops.explain(write_kv_cache, new, new, cache, cache, torch.tensor([0]), k_scale=scales)
    assert explanation.startswith("write_kv_cache on cpu") and not cache.any() and not scales.any()
