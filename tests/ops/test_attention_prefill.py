"""Ragged prefill, wide heads and the latent cache: known values, changing lengths, and torch.compile."""

import math
from itertools import accumulate

import pytest
import torch
from support import COMPILED_TARGETS, DEFAULT_DISPATCH, FP8, GPU_TARGETS, on, relative_error, target

import infiniops
from infiniops import attention_decode, attention_prefill, write_kv_cache
from infiniops.nn import DecodeAttention, LatentKVCache, PagedKVCache, PrefillAttention


def ragged(counts, lengths, device):
    """`seq_lens` and `query_starts`."""
    return [torch.tensor(each, dtype=torch.int32, device=device) for each in (lengths, [0, *accumulate(counts)])]


def random_cache(slots, kv_heads, head_dim, value_dim, kv_cache, device, dtype=torch.bfloat16):
    """A full cache of 16-slot pages. It is a latent one if its keys are 576 wide."""
    kind = LatentKVCache if head_dim == 576 else PagedKVCache
    cache = kind(slots // 16, 16, kv_heads, head_dim, value_dim=value_dim, kv_cache=kv_cache, dtype=dtype).to(device)
    keys, values = (torch.randn(slots, kv_heads, width, device=device).to(dtype) for width in (head_dim, value_dim))
    cache.write(keys, None if kind is LatentKVCache else values, torch.arange(slots, device=device))
    return cache


def in_order(cache, batch):
    """A block table in which every sequence reads the cache from its start."""
    return torch.arange(len(cache.keys), dtype=torch.int32, device=cache.keys.device).repeat(batch, 1)


def exact(query, cache, counts, lengths):
    """PyTorch's attention in float32 on the dequantized cache, with zeros for the padding."""
    keys, values = (
        (codes.float() * (1 if scale is None else scale[..., None])).flatten(0, 1).transpose(0, 1)
        for codes, scale in ((cache.keys, cache.k_scale), (cache.values, cache.v_scale))
    )
    result = keys.new_zeros(*query.shape[:2], values.shape[2])
    for end, count, length in zip(accumulate(counts), counts, lengths, strict=True):
        if count:
            mask = keys.new_ones(count, length, dtype=torch.bool).tril(length - count)
            operands = query[end - count : end].float().transpose(0, 1), keys[:, :length], values[:, :length], mask
            own = torch.nn.functional.scaled_dot_product_attention(*operands, enable_gqa=True)
            result[end - count : end] = own.transpose(0, 1)
    return result


def test_a_ragged_batch_that_can_be_followed_by_hand(device):
    """The keys are zeros and the values count from 1, so a token gives the sum of its values over 1 + their number."""
    values = torch.arange(1, 9, device=device).half().view(1, 8, 1, 1).expand(3, -1, -1, -1)
    query, sinks = torch.ones(7, 1, 1, device=device).half(), torch.zeros(1, device=device)
    lengths, starts = torch.tensor([3, 5, 8], device=device), torch.tensor([1, 4, 4, 5], device=device)
    out, lse = attention_prefill(query, 0 * values, values, lengths, starts, window=2, sinks=sinks, return_lse=True)
    assert out.flatten().tolist() == pytest.approx([0, 1 / 2, 3 / 3, 5 / 3, 15 / 3, 0, 0], rel=0.001)
    assert lse.flatten().exp().tolist() == pytest.approx([0, 2, 3, 3, 3, 0, 0], rel=0.001)


@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (2, 0), (2, 3)])
def test_a_batch_with_no_new_tokens_gives_zeros(device, batch, tokens):
    cache, query = torch.zeros(0, 4, 1, 8, device=device).half(), torch.ones(tokens, 2, 8, device=device).half()
    table = torch.full((batch, 1), -1, device=device)
    out = attention_prefill(query, cache, cache, *ragged([0] * batch, [0] * batch, device), table)
    assert torch.equal(out, 0 * query)


@on(COMPILED_TARGETS)
@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (24, 4), (56, 8), (64, 4)])
def test_uncommon_head_ratios(device, heads, kv_heads):
    keys, query = (torch.randn(*shape, 64, device=device).bfloat16() for shape in ((2, 80, kv_heads), (71, heads)))
    values = torch.arange(kv_heads, device=device).bfloat16()[:, None].expand_as(keys).contiguous()
    expected = (torch.arange(heads, device=device) // (heads // kv_heads)).bfloat16()[:, None].expand_as(query)
    torch.testing.assert_close(attention_prefill(query, keys, values, *ragged([70, 1], [77, 9], device)), expected)


@pytest.mark.parametrize("stored", [torch.float16, FP8])
@pytest.mark.parametrize(("window", "live"), [(None, slice(0, 45)), (3, slice(6, 45))])
def test_stale_slots_and_pages_before_a_window_are_never_read(device, stored, window, live):
    keys, values = torch.full((2, 13, 4, 2, 64), torch.nan, device=device).to(stored)
    table = torch.cat([torch.randperm(12), torch.tensor([-1, 10**6])]).to(device)
    slots = (4 * table[:12, None] + torch.arange(4, device=device)).flatten()[live]
    ones = torch.ones(45, 2, 64, device=device).half()
    write_kv_cache(ones[live], ones[live], keys, values, slots)
    table[: live.start // 4] = -1
    assert (
        attention_prefill(ones[:37], keys, values, *ragged([37], [45], device), table[None], window=window) == 1
    ).all()


@on(COMPILED_TARGETS)
def test_a_cache_past_2_to_the_31_elements(device):
    """On a CPU, only the page that is touched takes memory."""
    cache, last_page = (
        torch.empty(131073, 16, 8, 128, dtype=FP8, device=device),
        torch.tensor([[131072]], device=device),
    )
    cache[-1] = 3
    query = torch.ones(16, 32, 128, device=device).bfloat16()
    assert (attention_prefill(query, cache, cache, *ragged([16], [16], device), last_page) == 3).all()


@on([target("cpu", "cpu"), *GPU_TARGETS])
@pytest.mark.parametrize("kv_cache", [None, "fp8"])
@pytest.mark.parametrize("shape", [(8, 2, 64, 64), (8, 2, 128, 128), (2, 1, 512, 512), (4, 1, 576, 512)], ids=str)
def test_one_graph_is_accurate_for_any_lengths(device, kv_cache, shape):
    attention = PrefillAttention(cache := random_cache(1024, *shape[1:], kv_cache, device))
    query, table = torch.randn(200, shape[0], shape[2], device=device).bfloat16(), in_order(cache, 4)
    graph = infiniops.capture(attention, query, *ragged([50] * 4, [50] * 4, device), table)
    for counts, lengths in [([0, 200, 0, 0], [9, 1024, 0, 0]), ([1, 130, 0, 2], [700, 130, 5, 2]), ([0] * 4, [3] * 4)]:
        inputs, expected = (query, *ragged(counts, lengths, device), table), exact(query, cache, counts, lengths)
        result = graph(*inputs)
        assert ((result - expected).norm(dim=(1, 2)) <= 0.006 * expected.norm(dim=(1, 2))).all()
        assert torch.equal(result, attention(*inputs))


@on([target("cpu", "cpu"), *GPU_TARGETS])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_more_tiles_of_queries_than_a_gpu_has_sms(device, head_dim):
    cache, counts, lengths = random_cache(704, 8, head_dim, head_dim, None, device), [600, 1, 99], [704, 300, 99]
    query = torch.randn(700, 32, head_dim, device=device).bfloat16()
    result = attention_prefill(query, cache.keys, cache.values, *ragged(counts, lengths, device), in_order(cache, 3))
    assert relative_error(result, exact(query, cache, counts, lengths)) < 0.006


@on(GPU_TARGETS)
def test_a_chunk_of_many_thousand_tokens(device):
    cache, counts, lengths = random_cache(2400, 8, 128, 128, None, device), [2100] * 4 + [1], [2400, 2100] * 2 + [777]
    query = torch.randn(8403, 32, 128, device=device).bfloat16()
    result = attention_prefill(query, cache.keys, cache.values, *ragged(counts, lengths, device), in_order(cache, 5))
    assert relative_error(result, exact(query, cache, counts, lengths)) < 0.006


@on([target("cpu", "cpu"), *GPU_TARGETS])
@pytest.mark.parametrize("page_size", [48, 528])
@pytest.mark.parametrize("shape", [(8, 2, 128, 128), (4, 1, 576, 512)], ids=str)
def test_pages_that_neither_divide_a_tile_of_keys_nor_hold_whole_ones(device, page_size, shape):
    """vLLM gives hybrid models such pages. Here they lie in memory in reverse order."""
    cache = random_cache(1056, *shape[1:], None, device)
    keys, values = (each.reshape(-1, page_size, *each.shape[2:]).flip(0) for each in (cache.keys, cache.values))
    values = keys[..., :512] if isinstance(cache, LatentKVCache) else values
    table = torch.arange(len(keys), dtype=torch.int32, device=device).flip(0).repeat(3, 1)
    query, lengths = torch.randn(200, shape[0], shape[2], device=device).bfloat16(), [1056, 700, 49]
    prefilled = attention_prefill(query, keys, values, *ragged([150, 1, 49], lengths, device), table)
    assert relative_error(prefilled, exact(query, cache, [150, 1, 49], lengths)) < 0.006
    decoded = attention_decode(query[:3], keys, values, ragged([1] * 3, lengths, device)[0], table)
    assert relative_error(decoded, exact(query[:3], cache, [1] * 3, lengths)) < 0.006


@pytest.mark.parametrize("page_size", [64, 128, 192])
def test_pages_that_hold_whole_tiles_of_keys(device, page_size):
    cache = random_cache(384, 1, 64, 64, None, device, torch.float16)
    keys, values = (each.reshape(-1, page_size, 1, 64).flip(0) for each in (cache.keys, cache.values))
    table = torch.arange(len(keys), dtype=torch.int32, device=device).flip(0)[None]
    query = torch.randn(5, 2, 64, device=device).half()
    result = attention_prefill(query, keys, values, *ragged([5], [380], device), table)
    assert relative_error(result, exact(query, cache, [5], [380])) < 0.002


@on(GPU_TARGETS)
@pytest.mark.parametrize("kv_cache", [None, "fp8"])
@pytest.mark.parametrize(
    ("heads", "tokens", "head_dim", "page_size"),
    [(16, 1, 576, 64), (12, 2, 576, 16), (128, 1, 576, 64), (20, 4, 576, 16), (24, 3, 128, 64), (20, 1, 80, 16)],
)
def test_decoding_with_many_rows_for_one_kv_head(device, kv_cache, heads, tokens, head_dim, page_size):
    """Triton has tiles of 16, 32 and 64 rows, and a long sequence alone takes more than 64 splits."""
    cache = random_cache(9216, 1, head_dim, min(head_dim, 512), kv_cache, device)
    keys, values, k_scale, v_scale = (
        None if each is None else each.unflatten(0, (-1, page_size // 16)).flatten(1, 2)
        for each in (cache.keys, cache.values, cache.k_scale, cache.v_scale)
    )
    for lengths in ([9216], [4, 64, 65, 3001, 130]):
        query = torch.randn(len(lengths), tokens, heads, head_dim, device=device).bfloat16()
        counts = [tokens] * len(lengths)
        table = torch.arange(len(keys), dtype=torch.int32, device=device).repeat(len(lengths), 1)
        seq_lens = ragged(counts, lengths, device)[0]
        result = attention_decode(query, keys, values, seq_lens, table, k_scale=k_scale, v_scale=v_scale)
        expected = exact(query.flatten(0, 1), cache, counts, lengths)
        assert ((result.flatten(0, 1) - expected).norm(dim=(1, 2)) <= 0.006 * expected.norm(dim=(1, 2))).all()


@pytest.mark.parametrize("kv_cache", [None, "fp8"])
def test_a_latent_cache_gives_what_a_copy_of_its_values_does(device, kv_cache):
    """The values of another tensor, with the same strides, must not be taken for the keys' columns."""
    cache, other = (random_cache(48, 1, 576, 512, kv_cache, device, torch.float16) for _ in range(2))
    query, (lengths, starts) = torch.randn(5, 4, 576, device=device).half(), ragged([5], [41], device)
    for attention, batch in [(attention_decode, [lengths]), (attention_prefill, [lengths, starts])]:
        tokens = query[None] if attention is attention_decode else query
        for source in (cache, other):
            settings = {"block_table": in_order(cache, 1), "k_scale": cache.k_scale, "v_scale": source.v_scale}
            copied = attention(tokens, cache.keys, source.values.contiguous(), *batch, **settings)
            assert relative_error(attention(tokens, cache.keys, source.values, *batch, **settings), copied) < 0.001
    result = DecodeAttention(cache)(query[None], lengths, in_order(cache, 1))
    assert relative_error(result[0], exact(query, cache, [5], [41])) < 0.001


@on(COMPILED_TARGETS)
@pytest.mark.parametrize("heads", [16, 32, 128])
@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_an_8_bit_latent_cache_takes_queries_far_outside_float16s_range(device, heads, size):
    """The query's last 64 columns are larger than the others, so that a kernel may give them another unit."""
    cache, lengths = random_cache(704, 1, 576, 512, "fp8", device), [704, 3, 130]
    query = torch.randn(3, heads, 576, device=device).bfloat16()
    query[..., 512:] *= 8
    batch = ragged([1] * 3, lengths, device)[0], in_order(cache, 3)
    scales = {"scale": 576**-0.5 / size, "k_scale": cache.k_scale, "v_scale": cache.v_scale}
    result = attention_decode(query * size, cache.keys, cache.values, *batch, **scales)
    assert relative_error(result, exact(query, cache, [1] * 3, lengths)) < 0.006


@pytest.mark.integration
@DEFAULT_DISPATCH
@pytest.mark.parametrize(
    ("head_dim", "value_dim", "kv_cache"),
    [(576, 512, "fp8"), (192, 128, None)],
)
def test_a_step_compiles_once_for_any_number_of_tokens(device, head_dim, value_dim, kv_cache):
    attention = PrefillAttention(cache := random_cache(64, 1, head_dim, value_dim, kv_cache, device))

    def step(query, key, value, slots, *batch):
        cache.write(key, None if isinstance(cache, LatentKVCache) else value, slots)
        return attention(query, *batch)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True)
    for tokens in (32, 33):
        shapes = (4, head_dim), (1, head_dim), (1, value_dim)
        new = [
            *(torch.randn(tokens, *shape, device=device).bfloat16() for shape in shapes),
            torch.arange(tokens).to(device),
        ]
        for each in new:
            torch._dynamo.mark_dynamic(each, 0)
        inputs = (*new, *ragged([tokens], [tokens], device), in_order(cache, 1))
        with torch.compiler.set_stance("default" if tokens == 32 else "fail_on_recompile"):
            result = compiled(*inputs)
        assert torch.equal(result, step(*inputs))


@pytest.mark.parametrize("given", ["value", "value_cache", "v_scale"])
def test_a_latent_write_ignores_no_argument(given):
    key, cache = torch.ones(1, 1, 8), torch.zeros(1, 4, 1, 8)
    arguments = {"value": None, "value_cache": None, given: {"value": key, "value_cache": cache, "v_scale": 2.0}[given]}
    with pytest.raises(TypeError, match="value, value_cache and v_scale must all be None"):
        write_kv_cache(key, key_cache=cache, slots=torch.tensor([0]), **arguments)
    assert not cache.any()


@on(GPU_TARGETS)
@pytest.mark.parametrize("kv_cache", [None, "fp8"])
def test_a_long_context_takes_no_more_scratch_and_gives_the_same_bits_every_time(device, kv_cache):
    query, scratch = torch.randn(300, 8, 128, device=device).bfloat16(), []
    for length in (1024, 2**16):
        attention = PrefillAttention(cache := random_cache(length, 2, 128, 128, kv_cache, device))
        inputs = (query, *ragged([299, 1], [length] * 2, device), in_order(cache, 2))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        result = attention(*inputs)
        scratch.append(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
        assert relative_error(result, exact(query, cache, [299, 1], [length] * 2)) <= 0.006
        assert all(torch.equal(attention(*inputs), result) for _ in range(100))
    assert scratch[0] >= scratch[1]


@on(GPU_TARGETS)
@pytest.mark.parametrize(
    ("starts", "defined"),
    [([-5, 2, 2**40, 2**40], [0, 1, 2, 3, 4, 5]), ([0, 4, 2, 6], [0, 1, 4, 5])],
    ids=["outside", "falling"],
)
def test_indices_out_of_range_stay_inside_the_tensors(device, starts, defined):
    """NaN surrounds the caches. A token that two sequences claim has no defined result, but must not read that."""
    room = torch.full((2, 6, 16, 2, 64), math.nan, device=device).half()
    room[:, 2:4] = 1
    lengths, table = [33, 2**40, 20], [[0, 1], [2, -1], [2**40, -(2**40)]]
    batch = (torch.tensor(each, device=device) for each in (lengths, starts, table))
    out = attention_prefill(torch.ones(6, 2, 64, device=device).half(), *room[:, 2:4], *batch)
    assert out.isfinite().all() and (out[defined] == 1).all()


@on(GPU_TARGETS)
@pytest.mark.parametrize("repeats", [20, 300])
def test_overlapping_sequences_leave_the_other_tokens_right(device, repeats):
    """So many sequences claim tokens 10 to 1009 that their tiles would overflow any list made for valid starts."""
    cache = random_cache(2048, 2, 64, 64, None, device)
    query, out = torch.randn(2, 1040, 8, 64, device=device).bfloat16()
    starts, lengths = [0, *[10, 1010] * repeats, 500, 1030], [10, *[1000] * 2 * repeats, 2048]
    batch = (torch.tensor(each, device=device) for each in (lengths, starts))
    attention_prefill(query, cache.keys, cache.values, *batch, in_order(cache, len(lengths)), out=out)
    expected = exact(query, cache, [10, 1000, 20], [10, 1000, 2048])
    assert all(relative_error(out[own], expected[own]) < 0.006 for own in (slice(0, 10), slice(1010, 1030)))
    assert not out[1030:].any()
