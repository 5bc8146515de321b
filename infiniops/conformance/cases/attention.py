"""Cases for attention. An ordinary one has a model's shapes and plain operands, so that it reaches the fast paths."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formats.casts import saturate
from ...nn import functional
from ...utils.arithmetic import ceil_div
from ...utils.checks import FLOATS, FP8, INDICES
from ..case import Case
from ..draw import Draw
from ..generator import case_generator
from .exact_attention import expected_attention
from .kv_cache import draw_head_dim, draw_scale, place_cache


class _Heads(NamedTuple):
    ordinary: bool
    kv_heads: int
    ratio: int
    head_dim: int
    value_dim: int
    latent: bool = False


@case_generator(large=("key_cache", "value_cache", "query"))
def attention_decode(draw: Draw) -> Case:
    if draw.sometimes("ordinary", 0.15):
        heads = _model_heads(draw, draw.pick("D", 512, 576, 576), latent_ratios=(16, 16, 64, 128))
        batch, tokens = draw.pick("B", 1, 2, 4, 9), draw.pick("T", 1, 1, 1, 2)
    else:
        heads = _any_heads(draw)
        # The largest batch fills a GPU with thread blocks, so the kernels run it without split-KV.
        batch = draw.size("B", (1, 2, 4), (0, 3, 9, 300 // heads.kv_heads))
        tokens = draw.pick("T", 1, 2) if batch > 9 else draw.size("T", (1, 1, 1, 4), (1, 2, 3, 5, 9))
    lead = (batch, tokens) if tokens > 1 or draw.sometimes("query_4d", 0.15) else (batch,)
    starts = [tokens * b for b in range(batch + 1)]
    return _case(draw, functional.attention_decode, heads, lead, starts, draw_lengths(draw, batch, tokens))


@case_generator(large=("key_cache", "value_cache", "query"))
def attention_prefill(draw: Draw) -> Case:
    if draw.sometimes("ordinary", 0.45):
        heads = _model_heads(draw, draw.pick("D", 64, 128, 128, 128, 256, 512, 576), latent_ratios=(16,))
        longest = draw.pick("tokens", *((70, 150) if heads.latent else (128, 200, 333, 520)))
        context = draw.pick("context", 0, 100, 700)
    else:
        heads = _any_heads(draw)
        longest = draw.pick("tokens", 1, 5, 17, 40, max(900 // (heads.kv_heads * heads.ratio + 3), 20))
        context = draw.pick("context", 0, 3, 50, 300)
    batch = draw.pick("B", 1, 2, 4, 9) if heads.ordinary else draw.size("B", (1, 2, 4), (0, 3, 9, 40, 150))
    # One sequence is the longest. Of the others, many have one token or none, as in an engine's step.
    counts = draw.integers(0, ceil_div(longest, max(batch - 1, 1)), batch)
    counts = counts.where(draw.normal(batch) > 0, draw.integers(0, 3, batch).clamp(max=1))
    cached = draw.integers(0, context if batch < 10 else min(context, 20), batch)
    counts[:1], cached[:1] = longest, context
    if draw.sometimes("too_short", 0.1):  # The first tokens of such a sequence see no key.
        cached = cached.where(draw.normal(batch) > 0, -counts // 2)
    order = draw.permutation(batch)
    before, after = (draw.pick(name, *[0] * rarity, 1, 70) for name, rarity in (("before", 14), ("after", 4)))
    starts = list(accumulate(counts[order].tolist(), initial=before))
    return _case(draw, functional.attention_prefill, heads, (starts[-1] + after,), starts, (cached + counts)[order])


def _model_heads(draw: Draw, head_dim: int, latent_ratios: tuple[int, ...]) -> _Heads:
    if head_dim > 512:
        return _Heads(True, 1, draw.pick("ratio", *latent_ratios), head_dim, 512, draw.note("latent", True))
    kv_heads, ratio = draw.pick("Hkv_and_ratio", (2, 4), (2, 4), (1, 8), (1, 7), (3, 1), (2, 2))
    return _Heads(True, kv_heads, ratio, head_dim, head_dim)


def _any_heads(draw: Draw) -> _Heads:
    kv_heads, ratio = draw.pick("Hkv", 1, 2, 3, 4), draw.size("ratio", (1, 4, 8), (3, 6, 7, 16, 20))
    if not draw.sometimes("wide", 0.2):
        return _Heads(False, kv_heads, ratio, head_dim := draw_head_dim(draw), head_dim)
    head_dim, value_dim = draw.pick("D_and_Dv", (192, 128), (576, 512), (512, 512), (64, 128), (300, 260), (40, 33))
    return _Heads(False, kv_heads, ratio, head_dim, value_dim, value_dim <= head_dim and draw.sometimes("latent", 0.5))


def _case(
    draw: Draw, attention: Callable[..., Any], heads: _Heads, lead: tuple[int, ...], starts: list[int], lengths: Tensor
) -> Case:
    """Draw the operands of a query with the leading sizes `lead`. Each sequence's tokens begin at its `starts`."""
    ordinary, kv_heads, ratio, head_dim, value_dim, latent = heads
    dtype = draw.pick("dtype", *[torch.bfloat16] * 7, torch.float16) if ordinary else draw.dtype()
    stored = draw.pick("cache", dtype, dtype, FP8, dtype if ordinary else torch.int8)
    fp8_query = stored != dtype and not ordinary and draw.sometimes("fp8_query", 0.15)
    result = draw.note("result", torch.bfloat16) if fp8_query else dtype
    options = {} if ordinary and not draw.sometimes("options", 0.4) else draw_options(draw, kv_heads * ratio, head_dim)
    table, valid = draw_pages(draw, lengths, torch.tensor(starts).diff(), options.get("window", 2**40), ordinary)

    slots, size = (*valid.shape, kv_heads), 1 if stored == dtype else draw.pick("code_size", 3, 40, 100)
    # Key scales only shrink the logits, so that `spread` stays their bound.
    scales = [2 ** -(4 * draw.normal(*slots).abs()).clamp(max=12), 2 ** (3 * draw.normal(*slots)).clamp(-6, 6)]
    k_scale, v_scale = _scales(draw, scales[0] / size, scales[1] / size, valid, heads, stored)
    keys, values = (
        torch.full((*slots, width), torch.nan if stored.is_floating_point else 111.0) for width in (head_dim, value_dim)
    )
    keys[valid] = size * draw.normal(int(valid.sum()), kv_heads, head_dim)
    values[valid] = size * (draw.normal(int(valid.sum()), kv_heads, value_dim) + draw.normal(kv_heads, 1))
    keys, values = saturate(keys, stored), saturate(keys[..., :value_dim] if latent else values, stored)
    spread = draw.pick("logit_spread", 1.0, 3.0)
    query = spread / (size if k_scale is None else 1) * draw.normal(*lead, kv_heads * ratio, head_dim)
    query = query.to(FP8 if fp8_query else dtype)
    expected = expected_attention(
        query, keys, values, lengths, starts, table, result, spread, k_scale=k_scale, v_scale=v_scale, **options
    )

    index, odd = torch.int32 if ordinary else draw.pick("index", *INDICES), 0 if ordinary else 0.12
    shares_scale, return_lse = v_scale is k_scale, draw.sometimes("return_lse", 0.3)
    keys, values, k_scale, v_scale = place_cache(draw, keys, None if latent else values, k_scale, v_scale, ordinary)
    options |= {name: draw.place(name, options[name], 3 * odd) for name in ("sinks", "alibi_slopes") if name in options}
    options |= {"k_scale": k_scale, "v_scale": k_scale if shares_scale else v_scale, "return_lse": return_lse}
    operands = [draw.place("query", query, odd), keys, keys[..., :value_dim] if latent else values]
    indices = {"lengths": lengths, "starts": torch.tensor(starts), "table": table}
    if attention is functional.attention_decode:
        del indices["starts"]
    operands += [draw.place(name, each.to(index), odd) for name, each in indices.items() if each is not None]
    run = draw.into(lambda out: attention(*operands, **options, out=out), expected[0])
    return draw.case(run, *expected[: 1 + return_lse])


def _scales(
    draw: Draw, keys: Tensor, values: Tensor, valid: Tensor, heads: _Heads, stored: torch.dtype
) -> tuple[Any, Any]:
    """A model's scales are float32 and of one form, and only an 8-bit cache has them. A latent one has one for both."""
    if not heads.ordinary:
        return draw_scale(draw, "k_scale", keys, valid), draw_scale(draw, "v_scale", values, valid)
    if stored.itemsize > 1:
        return None, None
    form = draw.pick("scales", "float", "one", "slots")
    k_scale, v_scale = (
        {"float": float(each[0, 0, 0]), "one": each[0, 0, 0], "slots": each.where(valid[..., None], torch.nan)}[form]
        for each in (keys, values)
    )
    return k_scale, k_scale if heads.latent else v_scale


def draw_lengths(draw: Draw, batch: int, tokens: int) -> Tensor:
    choices = [5, 40 // tokens] if batch > 9 else [1, 17, 100, 500 // tokens, 2100 // tokens // max(batch, 1)]
    if ragged := batch > 2 and draw.sometimes("ragged", 0.4):
        choices = [(300 if batch > 9 else 2000) // tokens]
    longest = draw.pick("longest", *choices)
    lengths = draw.integers(-2, 5, batch).clamp(min=0) if ragged else draw.integers(0, longest, batch)
    lengths[:1] = longest
    return lengths[draw.permutation(batch)]


def draw_options(draw: Draw, heads: int, head_dim: int, alibi: bool = True) -> dict[str, Any]:
    options: dict[str, Any] = {"scale": 0.7 * head_dim**-0.5} if draw.sometimes("scale", 0.3) else {}
    if draw.sometimes("windowed", 0.3):
        options["window"] = draw.pick("window", 1, 2, 7, 16, 37, 128, 300, 2**40)
    if draw.sometimes("capped", 0.25):
        options["softcap"] = draw.pick("softcap", 0.5, 2.0, 50.0)
    if draw.sometimes("sinks", 0.25):
        sinks = (2 + 3 * draw.normal(heads)).where(draw.normal(heads) < 1, -torch.inf)
        options["sinks"] = sinks.to(draw.size("sinks_dtype", (torch.float32,), FLOATS))
    if alibi and draw.sometimes("alibi", 0.25):
        slopes = 2 ** (-8 * (1 + draw.permutation(heads)) / heads)
        options["alibi_slopes"] = slopes.to(draw.size("slopes_dtype", (torch.float32,), FLOATS))
    return options


def draw_pages(
    draw: Draw, lengths: Tensor, tokens: Tensor, window: int, ordinary: bool
) -> tuple[Tensor | None, Tensor]:
    """Draw a block table, with -1 for each page that no token sees, and a [pages, page_size] mask of the seen slots."""
    longest = max(lengths.tolist(), default=0)
    dense = draw.sometimes("dense", 0.1 if ordinary else 0.25)
    sizes = ((16, 64), (16, 64)) if ordinary else ((16, 32, 64), (1, 3, 4, 50, 128, 256))
    page_size = longest + 3 if dense else draw.size("page_size", *sizes)
    positions = torch.arange((1 if dense else ceil_div(longest, page_size) + 1) * page_size).view(-1, page_size)
    firsts = (lengths - tokens + 1 - window).where(tokens > 0, lengths)
    seen = (positions < lengths[:, None, None]) & (positions >= firsts[:, None, None])
    if dense:
        return None, seen[:, 0]
    used = seen.any(dim=2)
    table, valid = torch.full(used.shape, -1), torch.zeros(int(used.sum()) + 3, page_size, dtype=torch.bool)
    table[used] = draw.permutation(len(valid))[3:]
    valid[table[used]] = seen[used]
    return table, valid
