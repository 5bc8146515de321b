"""Attention over a paged KV cache, and the cache write, by default with Llama-3-8B's heads."""

from itertools import accumulate

import torch
from torch import Tensor

from ...formats.casts import LARGEST_CODE
from ...ops.attention_decode import attention_decode
from ...ops.attention_prefill import attention_prefill
from ...ops.write_kv_cache import write_kv_cache
from ...utils.arithmetic import ceil_div
from .problem import Entry, Problem

HEADS, KV_HEADS, PAGE_SIZE = 32, 8, 16
LATENT_DIM, ROPE_DIM, LATENT_PAGE_SIZE = 512, 64, 64
_TOKENS_AT_ONCE = 256


class Decode(Problem):
    """The last `tokens` of M sequences of `context` keys. Only the pages that they see exist, in a shuffled order.

    An 8-bit cache has one float for a scale or, if `dynamic`, one for each token and head. If `skewed`, all sequences
    but the first have 1/64 of the context. If `windowed`, a token sees 1/8 of it.
    """

    def __init__(
        self,
        device: torch.device,
        m: int,
        context: int,
        head_dim: int,
        heads: int = HEADS,
        kv_heads: int = KV_HEADS,
        page_size: int = PAGE_SIZE,
        *,
        dtype: torch.dtype = torch.bfloat16,
        dynamic: bool = False,
        tokens: int = 1,
        skewed: bool = False,
        windowed: bool = False,
    ) -> None:
        super().__init__(device)
        if heads % kv_heads:
            raise ValueError(f"heads must be a multiple of kv_heads, got {heads} and {kv_heads}")
        self.window = ceil_div(context, 8) if windowed else None
        self._visible_keys = context if self.window is None else self.window + tokens - 1
        lengths = [context] + [ceil_div(context, 64) if skewed else context] * (m - 1)
        self.seq_lens = torch.tensor(lengths, dtype=torch.int32, device=device)
        starts, ends = torch.arange(0, context, page_size, device=device), self.seq_lens[:, None]
        valid = (starts < ends) & (starts + page_size > ends - self._visible_keys)
        pages = int(valid.sum())
        self.block_table = self.seq_lens.new_zeros(valid.shape).masked_scatter(valid, self._shuffled(pages))
        self.query = self._normal(m, tokens, heads, head_dim)
        (self.key_cache, self.k_scale), (self.value_cache, self.v_scale) = (
            _quantize(self._normal(pages, page_size, kv_heads, head_dim), dtype, dynamic) for _ in range(2)
        )
        keys = sum(min(length, self._visible_keys) for length in lengths)
        self.flops = 4 * tokens * heads * keys * head_dim
        self.nbytes = 2 * (keys * kv_heads * (head_dim * dtype.itemsize + 4 * dynamic) + self.query.nbytes)

    def entry(self) -> Entry:
        def attend(keys: Tensor, values: Tensor, *slot_scales: Tensor) -> object:
            k_scale, v_scale = slot_scales or (self.k_scale, self.v_scale)
            batch = self.seq_lens, self.block_table
            return attention_decode(
                self.query, keys, values, *batch, k_scale=k_scale, v_scale=v_scale, window=self.window
            )

        slot_scales = (scale for scale in (self.k_scale, self.v_scale) if isinstance(scale, Tensor))
        return Entry(attend, (self.key_cache, self.value_cache, *slot_scales))

    def reference(self) -> Tensor:
        result, (_, tokens, _, head_dim) = self.query.float(), self.query.shape
        for length in self.seq_lens.unique().tolist():
            alike = self.seq_lens == length
            keys, values = self.dense(length)
            queries = result[alike].unflatten(2, (keys.shape[1], -1))
            logits = torch.einsum("bthrd,bhkd->bhrtk", queries, keys) / head_dim**0.5
            seen = keys.new_ones(tokens, keys.shape[2]).tril(keys.shape[2] - tokens)
            seen = seen.triu(keys.shape[2] - tokens - (self.window or length) + 1)
            weights = torch.softmax(logits + seen.log(), dim=-1).nan_to_num()
            result[alike] = torch.einsum("bhrtk,bhkd->bthrd", weights, values).flatten(2, 3)
        return result

    def dense(self, length: int) -> list[Tensor]:
        """Gather the keys and values that the sequences of this length see, as float32 [sequences, Hkv, keys, D]."""
        positions = torch.arange(max(length - self._visible_keys, 0), length, device=self.device)
        page_size = self.key_cache.shape[1]
        slots = self.block_table[self.seq_lens == length][:, positions // page_size], positions % page_size
        return [
            cache.float().mul_(scale[..., None] if isinstance(scale, Tensor) else scale)[slots].transpose(1, 2)
            for cache, scale in ((self.key_cache, self.k_scale), (self.value_cache, self.v_scale))
        ]


class Prefill(Problem):
    """The last `tokens` of M sequences of `context` keys, in shuffled pages. No context is shorter than its tokens.

    If `mixed`, only the first sequence is a prompt, of `tokens` keys, and each of the others decodes one token.
    If also `skewed`, all of those but the last have 1/64 of the context.
    """

    def __init__(
        self,
        device: torch.device,
        m: int,
        tokens: int,
        context: int,
        head_dim: int,
        heads: int = HEADS,
        kv_heads: int = KV_HEADS,
        page_size: int = PAGE_SIZE,
        *,
        dtype: torch.dtype = torch.bfloat16,
        mixed: bool = False,
        skewed: bool = False,
    ) -> None:
        super().__init__(device)
        if heads % kv_heads:
            raise ValueError(f"heads must be a multiple of kv_heads, got {heads} and {kv_heads}")
        self.counts = [tokens] + [1 if mixed else tokens] * (m - 1)
        self.lengths = [tokens] + [context] * (m - 1) if mixed else [max(context, tokens)] * m
        if skewed:
            self.lengths[1:-1] = [ceil_div(context, 64)] * (m - 2)
        self.seq_lens = torch.tensor(self.lengths, dtype=torch.int32, device=device)
        self.query_starts = self.seq_lens.new_tensor([0, *accumulate(self.counts)])
        valid = torch.arange(0, max(self.lengths), page_size, device=device) < self.seq_lens[:, None]
        pages = int(valid.sum())
        self.block_table = self.seq_lens.new_zeros(valid.shape).masked_scatter(valid, self._shuffled(pages))
        self.query = self._normal(sum(self.counts), heads, head_dim)
        (self.key_cache, self.k_scale), (self.value_cache, self.v_scale) = (
            _quantize(self._normal(pages, page_size, kv_heads, head_dim), dtype, False) for _ in range(2)
        )
        logits = sum(new * (2 * keys - new + 1) // 2 for new, keys in zip(self.counts, self.lengths, strict=True))
        self.flops = 4 * heads * logits * head_dim
        self.nbytes = 2 * (sum(self.lengths) * kv_heads * head_dim * dtype.itemsize + self.query.nbytes)

    def entry(self) -> Entry:
        def attend(query: Tensor, keys: Tensor, values: Tensor) -> object:
            batch = self.seq_lens, self.query_starts, self.block_table
            return attention_prefill(query, keys, values, *batch, k_scale=self.k_scale, v_scale=self.v_scale)

        return Entry(attend, (self.query, self.key_cache, self.value_cache))

    def reference(self) -> Tensor:
        results = []
        for sequence, query in enumerate(self.query.split(self.counts)):
            keys, values = self.dense(sequence)
            end = keys.shape[1] - len(query)
            for part in query.float().unflatten(1, (len(keys), -1)).split(_TOKENS_AT_ONCE):
                end += len(part)
                logits = torch.einsum("thrd,hkd->hrtk", part, keys[:, :end]) / part.shape[3] ** 0.5
                weights = torch.softmax(logits + keys.new_ones(len(part), end).tril(end - len(part)).log(), dim=-1)
                results.append(torch.einsum("hrtk,hkd->thrd", weights, values[:, :end]).flatten(1, 2))
        return torch.cat(results)

    def dense(self, sequence: int) -> list[Tensor]:
        """Gather a sequence's keys and values, as float32 [Hkv, keys, D]."""
        return [
            cache[self.block_table[sequence]].flatten(0, 1)[: self.lengths[sequence]].float().transpose(0, 1) * scale
            for cache, scale in ((self.key_cache, self.k_scale), (self.value_cache, self.v_scale))
        ]


class LatentDecode(Problem):
    """The last token of M sequences of `context` keys, over DeepSeek's latent cache (MLA) in shuffled pages."""

    def __init__(
        self, device: torch.device, m: int, context: int, heads: int, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        super().__init__(device)
        pages, width = m * ceil_div(context, LATENT_PAGE_SIZE), LATENT_DIM + ROPE_DIM
        self.seq_lens = torch.full((m,), context, dtype=torch.int32, device=device)
        self.block_table, self.query = self._shuffled(pages).view(m, -1), self._normal(m, 1, heads, width)
        self.cache, self.scale = _quantize(self._normal(pages, LATENT_PAGE_SIZE, 1, width), dtype, False)
        self.flops = 2 * m * heads * context * (width + LATENT_DIM)
        self.nbytes = m * (context * width * dtype.itemsize + heads * (width + LATENT_DIM) * self.query.itemsize)

    def entry(self) -> Entry:
        def attend(cache: Tensor) -> object:
            operands = self.query, cache, cache[..., :LATENT_DIM], self.seq_lens, self.block_table
            return attention_decode(*operands, k_scale=self.scale, v_scale=self.scale)

        return Entry(attend, (self.cache,))

    def reference(self) -> Tensor:
        keys = self.cache[self.block_table].flatten(1, 3)[:, : int(self.seq_lens[0])].float() * self.scale
        weights = torch.softmax(self.query[:, 0].float() @ keys.mT / keys.shape[2] ** 0.5, dim=-1)
        return (weights @ keys[..., :LATENT_DIM])[:, None]


def _quantize(cache: Tensor, dtype: torch.dtype, dynamic: bool) -> tuple[Tensor, Tensor | float]:
    if dtype == cache.dtype:
        return cache, 1.0
    largest = cache.abs().amax(dim=-1, keepdim=True) if dynamic else cache.abs().max()
    scale = largest.float() / LARGEST_CODE[dtype]
    steps = cache.float().div_(scale)
    return (steps.round_() if dtype == torch.int8 else steps).to(dtype), scale[..., 0] if dynamic else float(scale)


class CacheWrite(Problem):
    """The keys and values of M tokens, written to shuffled slots."""

    def __init__(self, device: torch.device, m: int, head_dim: int) -> None:
        super().__init__(device)
        self.pages = ceil_div(m, PAGE_SIZE)
        self.keys_and_values = self._normal(2, m, KV_HEADS, head_dim)
        self.slots = self._shuffled(self.pages * PAGE_SIZE)[:m]
        self.nbytes = 2 * self.keys_and_values.nbytes + self.slots.nbytes

    def entry(self) -> Entry:
        def write(new: Tensor, caches: Tensor) -> Tensor:
            write_kv_cache(new[0], new[1], caches[0], caches[1], self.slots)
            return caches

        # Each contender gets empty caches, or it would be credited with another's writes.
        empty = self.keys_and_values.new_zeros(2, self.pages, PAGE_SIZE, *self.keys_and_values.shape[2:])
        return Entry(write, (self.keys_and_values, empty), lambda caches: caches.flatten(1, 2)[:, self.slots])

    def reference(self) -> Tensor:
        return self.keys_and_values.float()
