"""Cases for decode attention and for writing its cache."""

import torch
from torch import Tensor

from ..nn import functional
from ..ops.checks import INDICES
from ..planning import ceil_div
from .case import OPERAND_ROUNDING, Case, Expected
from .draw import Draw


def attention_decode(draw: Draw) -> Case:
    dtype, head_dim = draw.dtype(), _head_dim(draw)
    kv_heads, ratio = draw.pick("Hkv", 1, 2, 3, 4), draw.size("ratio", (1, 4, 8), (3, 6, 7, 16, 20))
    # Past a GPU's worth of blocks, sequences are no longer split.
    batch = draw.size("B", (1, 2, 4), (0, 3, 9, 300 // kv_heads))
    longest = draw.pick("longest", *((5, 40) if batch > 9 else (1, 17, 100, 500, 2100 // max(batch, 1))))
    lengths = draw.integers(0, longest, batch)
    lengths[:1] = longest
    dense = draw.sometimes("dense", 0.25)
    page_size = longest + 3 if dense else draw.size("page_size", (16, 32, 64), (1, 3, 4, 50, 256))
    width = 1 if dense else ceil_div(longest, page_size) + 1
    table = (torch.arange(batch) if dense else draw.permutation(batch * width)).view(batch, width)
    spread = draw.pick("logit_spread", 1.0, 3.0)
    scale = 0.7 * head_dim**-0.5 if draw.sometimes("scale", 0.3) else None

    query = (spread * draw.normal(batch, kv_heads * ratio, head_dim)).to(dtype)
    keys, values = torch.full((2, batch * width, page_size, kv_heads, head_dim), torch.nan, dtype=dtype)
    exact, terms = torch.zeros((2, *query.shape), dtype=torch.float64)
    for b, length in enumerate(lengths.tolist()):
        k = draw.normal(length, kv_heads, head_dim).to(dtype)
        v = (draw.normal(length, kv_heads, head_dim) + draw.normal(kv_heads, 1)).to(dtype)
        place = (table[b, torch.arange(length) // page_size], torch.arange(length) % page_size)
        keys[place], values[place] = k, v
        table[b, ceil_div(length, page_size) :] = -1
        exact[b], terms[b] = _attend(query[b].double(), k.double(), v.double(), scale or head_dim**-0.5)
    # tf32 also rounds the queries and keys, which shifts a logit in proportion to the logits' spread.
    rounding = OPERAND_ROUNDING[dtype] * (spread if dtype == torch.float32 else 1)
    expected = Expected.rounded(dtype, exact, 3 * rounding * terms)

    index = draw.pick("index", *INDICES)
    operands = (
        draw.place("query", query),
        *_place_caches(draw, keys, values),
        draw.place("lengths", lengths.to(index)),
    )
    placed_table = None if dense else draw.place("table", table.to(index))

    def operator(out: Tensor | None) -> Tensor:
        return functional.attention_decode(*operands, placed_table, scale=scale, out=out)

    return draw.case(draw.into(operator, expected), expected)


def write_kv_cache(draw: Draw) -> Case:
    dtype, head_dim, kv_heads = draw.dtype(), _head_dim(draw), draw.pick("Hkv", 1, 3, 8)
    tokens = draw.size("tokens", (1, 4, 16), (0, 3, 50))
    page_size = draw.size("page_size", (16, 64), (1, 3, 50))
    pages = ceil_div(tokens, page_size) + 2
    new = draw.normal(2, tokens, kv_heads, head_dim).to(dtype)
    before = draw.normal(2, pages, page_size, kv_heads, head_dim).to(dtype)
    slots = draw.permutation(pages * page_size)[:tokens]
    if draw.sometimes("skipped", 0.4):
        slots = slots.where(draw.normal(tokens) > 0, draw.integers(-3, -1, tokens))
    after = before.double()
    after.flatten(1, 2)[:, slots[slots >= 0]] = new[:, slots >= 0].double()

    key, value, caches = draw.place("key", new[0]), draw.place("value", new[1]), _place_caches(draw, *before)
    slots, before = draw.place("slots", slots.to(draw.pick("index", *INDICES))), before.to(draw.device)

    def run() -> tuple[Tensor, ...]:
        functional.write_kv_cache(key, value, caches[0].copy_(before[0]), caches[1].copy_(before[1]), slots)
        return caches

    return draw.case(run, Expected("key_cache", dtype, after[0]), Expected("value_cache", dtype, after[1]))


def _head_dim(draw: Draw) -> int:
    return draw.size("D", (64, 128), (1, 8, 33, 80, 96, 100, 192, 256))


def _place_caches(draw: Draw, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    if draw.sometimes("head_major", 0.2):
        keys, values = (cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in (keys, values))
    return draw.place("key_cache", keys, chance=0.08), draw.place("value_cache", values, chance=0.08)


def _attend(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """One sequence's result [H, D], and the size of the terms that an error in the weights acts on."""
    keys, values = (each.repeat_interleave(len(query) // each.shape[1], dim=1) for each in (keys, values))
    weights = (scale * torch.einsum("hd,khd->kh", query, keys)).softmax(dim=0)[..., None]
    result = (weights * values).sum(dim=0)
    return result, (weights.square() * (values.square() + result.square())).sum(dim=0).sqrt()
