"""Cases for `rotate_and_attend`. Their norms and rotations round nothing, so the cache must hold exact codes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...formats.casts import saturate
from ...nn import functional
from ...utils.checks import FP8, INDICES
from ..case import Case, Expected
from ..draw import Draw
from ..generator import case_generator
from .attention import draw_lengths, draw_options, draw_pages
from .elementwise import place_joined
from .exact_attention import expected_attention
from .kv_cache import draw_scale, place_cache, written

_SPREAD = 3.0
"""The query and the keys have a variance of 1 at most, so this bounds the logits' standard deviation."""


@case_generator(large=("key_cache", "value_cache", "query", "key"))
def rotate_and_attend(draw: Draw) -> Case:
    dtype, head_dim = draw.dtype(), draw.size("D", (64, 128), (2, 8, 34, 80, 96, 256, 320))
    batch, kv_heads = draw.size("B", (1, 2, 4, 16), (0, 3, 9, 40, 70)), draw.pick("Hkv", 1, 2, 3, 4)
    heads, stored = kv_heads * draw.size("ratio", (1, 4, 8), (3, 7, 20)), draw.pick("cache", dtype, FP8, torch.int8)
    lengths, options = draw_lengths(draw, batch, 1), draw_options(draw, heads, head_dim, alibi=False)
    table, valid = draw_pages(draw, lengths, torch.ones(batch), options.get("window", 2**40), ordinary=False)
    slots = _last_slots(draw, lengths, table, valid.shape[1])

    turns = draw.integers(0, 3, batch, head_dim // 2).repeat(1, 2) * torch.pi / 2
    cos, sin = turns.cos().round().to(dtype), turns.sin().round().to(dtype)
    normed = "" if dtype == torch.float32 else draw.pick("normed", "", "", "qk", "qk", "q", "k")
    (query, rotated_query, q_norm), (key, rotated_key, k_norm) = (
        _heads(draw, count, cos, sin, name in normed) for name, count in (("q", heads), ("k", kv_heads))
    )
    value = draw.normal(*key.shape).to(dtype)

    before = [_filled_cache(draw, name, valid, key, stored) for name in ("k_scale", "v_scale")]
    after = [
        _write(new[slots >= 0], slots[slots >= 0], *old) for new, old in zip((rotated_key, value), before, strict=True)
    ]
    (keys, k_scale), (values, v_scale) = after
    attended, _ = expected_attention(
        *(rotated_query, keys, values, lengths, [*range(batch + 1)], table, dtype, _SPREAD),
        **{"k_scale": k_scale, "v_scale": v_scale} | options,
    )
    placed = place_cache(draw, before[0][0], before[1][0], before[0][1], before[1][1])
    contents = {"key_cache": keys, "value_cache": values, "k_scale": k_scale, "v_scale": v_scale}
    targets = {name: each for name, each in zip(contents, placed, strict=True) if _is_written(each)}
    saved = [each.clone() for each in targets.values()]

    index = draw.pick("index", *INDICES)
    indices = {"slots": slots, "lengths": lengths, "table": table}
    options |= {"q_norm": q_norm, "k_norm": k_norm}
    options |= {name: draw.place(name, each) for name, each in options.items() if isinstance(each, Tensor)}
    operator = partial(
        functional.rotate_and_attend,
        *place_joined(draw, 1, query=query, key=key, value=value),
        *place_joined(draw, 1, cos=cos, sin=sin),
        *placed[:2],
        *(draw.place(name, each.to(index)) for name, each in indices.items() if each is not None),
        k_scale=placed[2],
        v_scale=placed[3],
        **options,
    )

    def run() -> tuple[Tensor, ...]:
        for target, old in zip(targets.values(), saved, strict=True):
            target.copy_(old)
        return operator(), *targets.values()

    return draw.case(
        run, attended, *(Expected(name, contents[name].dtype, contents[name].double()) for name in targets)
    )


def _last_slots(draw: Draw, lengths: Tensor, table: Tensor | None, page_size: int) -> Tensor:
    last, sequences = (lengths - 1).clamp(min=0), torch.arange(len(lengths))
    pages = sequences if table is None else table[sequences, last // page_size]
    skipped = draw.normal(len(lengths)) > 0 if draw.sometimes("skipped", 0.2) else False
    return (pages * page_size + last % page_size).masked_fill((lengths == 0) | skipped, -1)


def _heads(draw: Draw, count: int, cos: Tensor, sin: Tensor, normed: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Draw heads, their rotated form and any norm's weight. A normed head has one magnitude, and becomes ±weight."""
    given = x = draw.normal(len(cos), count, cos.shape[1]).to(cos.dtype)
    weight = draw.normal(cos.shape[1]).to(cos.dtype) if normed else None
    if weight is not None:
        signs = torch.ones_like(x).copysign(x)
        given, x = signs * draw.integers(1, 9, len(cos), count, 1), signs * weight
    a, b = x.chunk(2, dim=-1)
    return given, x * cos[:, None] + torch.cat([-b, a], dim=-1) * sin[:, None], weight


def _filled_cache(draw: Draw, name: str, valid: Tensor, new: Tensor, stored: torch.dtype) -> tuple[Tensor, Any]:
    """Draw a cache for rows like `new`, and its scale. The slots that no token sees are poisoned."""
    shape, [slots] = (*valid.shape, *new.shape[1:]), valid.flatten().nonzero(as_tuple=True)
    scale = draw_scale(draw, name, draw.scales(1 if stored.itemsize > 1 else 0.05, *shape[:3]), valid)
    poisoned = saturate(torch.full(shape, torch.nan if stored.is_floating_point else 111.0), stored)
    return _write(draw.normal(len(slots), *shape[2:]).to(new.dtype), slots, poisoned, scale)


def _write(new: Tensor, slots: Tensor, cache: Tensor, scale: Any) -> tuple[Tensor, Any]:
    codes, *computed = written(new, slots, cache, scale)
    return codes.to(cache.dtype), computed[0] if computed else scale


def _is_written(operand: Any) -> bool:
    return isinstance(operand, Tensor) and operand.ndim >= 3
