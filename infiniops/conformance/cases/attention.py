"""Cases for decode attention and for writing the KV cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...formats.casts import LARGEST_CODE, SMALLEST_SCALE, saturate
from ...nn import functional
from ...ops.kv_cache.checks import CacheScale
from ...utils.arithmetic import ceil_div
from ...utils.checks import FLOATS, FP8, INDICES
from ..case import Case, Expected
from ..draw import Draw
from ..generator import case_generator
from .exact_attention import expected_attention


@case_generator(large=("key_cache", "value_cache", "query"))
def attention_decode(draw: Draw) -> Case:
    dtype, head_dim = draw.dtype(), _head_dim(draw)
    stored = draw.pick("cache", dtype, dtype, FP8, torch.int8)
    fp8_query = stored != dtype and draw.sometimes("fp8_query", 0.15)
    result = draw.note("result", torch.bfloat16) if fp8_query else dtype
    kv_heads, ratio = draw.pick("Hkv", 1, 2, 3, 4), draw.size("ratio", (1, 4, 8), (3, 6, 7, 16, 20))
    # The largest batch fills a GPU with thread blocks, so the kernels run it without split-KV.
    batch = draw.size("B", (1, 2, 4), (0, 3, 9, 300 // kv_heads))
    tokens = draw.pick("T", 1, 2) if batch > 9 else draw.size("T", (1, 1, 1, 4), (1, 2, 3, 5, 9))
    lengths = _lengths(draw, batch, tokens)
    options = _options(draw, kv_heads * ratio, head_dim)
    table, valid = _pages(draw, lengths, options.get("window", 2**40) + tokens - 1)

    slots, size = (*valid.shape, kv_heads), 1 if stored == dtype else draw.pick("code_size", 3, 40, 100)
    # Key scales only shrink the logits, so that `spread` stays their bound.
    options["k_scale"] = _scale(draw, "k_scale", 2 ** -(4 * draw.normal(*slots).abs()).clamp(max=12) / size, valid)
    options["v_scale"] = _scale(draw, "v_scale", 2 ** (3 * draw.normal(*slots)).clamp(-6, 6) / size, valid)
    keys, values = torch.full((2, *slots, head_dim), torch.nan if stored.is_floating_point else 111.0)
    keys[valid] = size * draw.normal(int(valid.sum()), kv_heads, head_dim)
    values[valid] = size * (draw.normal(int(valid.sum()), kv_heads, head_dim) + draw.normal(kv_heads, 1))
    keys, values = saturate(keys, stored), saturate(values, stored)
    spread = draw.pick("logit_spread", 1.0, 3.0)
    lead = (batch, tokens) if tokens > 1 or draw.sometimes("query_4d", 0.15) else (batch,)
    query = spread / (size if options["k_scale"] is None else 1) * draw.normal(*lead, kv_heads * ratio, head_dim)
    query = query.to(FP8 if fp8_query else dtype)
    expected = expected_attention(query, keys, values, lengths, table, result, spread, **options)

    index, return_lse = draw.pick("index", *INDICES), draw.sometimes("return_lse", 0.3)
    keys, values, options["k_scale"], options["v_scale"] = _place_cache(
        draw, keys, values, options["k_scale"], options["v_scale"]
    )
    options |= {name: draw.place(name, options[name], 0.3) for name in ("sinks", "alibi_slopes") if name in options}
    query, lengths = draw.place("query", query), draw.place("lengths", lengths.to(index))
    table = None if table is None else draw.place("table", table.to(index))

    def operator(out: Tensor | None) -> Any:
        operands = (query, keys, values, lengths, table)
        return functional.attention_decode(*operands, **options, return_lse=return_lse, out=out)

    return draw.case(draw.into(operator, expected[0]), *expected[: 1 + return_lse])


@case_generator(large=("key_cache", "value_cache", "key", "value"))
def write_kv_cache(draw: Draw) -> Case:
    def writer(key: Tensor, value: Tensor) -> Callable[..., object]:
        return partial(functional.write_kv_cache, draw.place("key", key), draw.place("value", value))

    return cache_write_case(draw, draw.dtype(), _head_dim(draw), writer)


def cache_write_case(
    draw: Draw,
    dtype: torch.dtype,
    head_dim: int,
    writer: Callable[[Tensor, Tensor], Callable[..., object]],
    nans: bool = True,
) -> Case:
    """Draw a case that writes the KV cache. The definition fixes every rounding, so codes and scales must be exact.

    `writer(key, value)` returns the function that stores them, which takes the other arguments of `write_kv_cache`.
    """
    kv_heads = draw.pick("Hkv", 1, 3, 8)
    stored = draw.pick("cache", dtype, FP8, torch.int8)
    tokens = draw.size("tokens", (1, 4, 16), (0, 3, 50))
    page_size = draw.size("page_size", (16, 64), (1, 3, 50))
    shape = (ceil_div(tokens, page_size) + 2, page_size, kv_heads)
    new = draw.activations(dtype, 2 * tokens * kv_heads, head_dim).view(2, tokens, kv_heads, head_dim)
    new = new if nans else new.nan_to_num()
    given = draw.scales(4 / LARGEST_CODE.get(stored, 4), 2, *shape)
    if draw.sometimes("ties", 0.2):  # The quotients are exact, and often halfway between two codes or out of range.
        new, given = (draw.integers(-1000, 1000, *new.shape) / 8).to(dtype), torch.full_like(given, 0.25)
    elif dtype != torch.float16 and draw.sometimes("far", 0.15):  # Values and scales leave float16's range.
        new = new * draw.pick("by", 2.0**-30, 2.0**30)
    slots = draw_slots(draw, tokens, shape[0] * page_size)

    caches = saturate(9 * draw.normal(2, *shape, head_dim), stored)
    scales = [_scale(draw, "k_scale", given[0]), _scale(draw, "v_scale", given[1])]
    placed: tuple[Any, ...] = _place_cache(draw, caches[0], caches[1], *scales)
    expected: list[Expected] = []
    targets: list[Tensor] = []
    for i, name in enumerate(("key", "value")):
        after = _written(new[i, slots >= 0], slots[slots >= 0], caches[i], scales[i])
        expected += [Expected(f"{name}_cache", stored, after[0].double())]
        expected += [Expected(f"{name[0]}_scale", each.dtype, each.double()) for each in after[1:]]
        targets += placed[i::2][: len(after)]
    write, before = writer(new[0], new[1]), [each.clone() for each in targets]
    slots = draw.place("slots", slots.to(draw.pick("index", *INDICES)))

    def run() -> tuple[Tensor, ...]:
        for target, contents in zip(targets, before, strict=True):
            target.copy_(contents)
        write(placed[0], placed[1], slots, k_scale=placed[2], v_scale=placed[3])
        return tuple(targets)

    return draw.case(run, *expected)


def draw_slots(draw: Draw, tokens: int, capacity: int) -> Tensor:
    slots = draw.permutation(capacity)[:tokens]
    if draw.sometimes("skipped", 0.4):
        slots = slots.where(draw.normal(tokens) > 0, draw.integers(-3, -1, tokens))
    return slots


def _head_dim(draw: Draw) -> int:
    return draw.size("D", (64, 128), (1, 8, 33, 80, 96, 100, 192, 256))


def _lengths(draw: Draw, batch: int, tokens: int) -> Tensor:
    choices = [5, 40 // tokens] if batch > 9 else [1, 17, 100, 500 // tokens, 2100 // tokens // max(batch, 1)]
    if ragged := batch > 2 and draw.sometimes("ragged", 0.4):
        choices = [(300 if batch > 9 else 2000) // tokens]
    longest = draw.pick("longest", *choices)
    lengths = draw.integers(-2, 5, batch).clamp(min=0) if ragged else draw.integers(0, longest, batch)
    lengths[:1] = longest
    return lengths[draw.permutation(batch)]


def _options(draw: Draw, heads: int, head_dim: int) -> dict[str, Any]:
    options: dict[str, Any] = {"scale": 0.7 * head_dim**-0.5} if draw.sometimes("scale", 0.3) else {}
    if draw.sometimes("windowed", 0.3):
        options["window"] = draw.pick("window", 1, 2, 7, 16, 37, 128, 300, 2**40)
    if draw.sometimes("capped", 0.25):
        options["softcap"] = draw.pick("softcap", 0.5, 2.0, 50.0)
    if draw.sometimes("sinks", 0.25):
        sinks = (2 + 3 * draw.normal(heads)).where(draw.normal(heads) < 1, -torch.inf)
        options["sinks"] = sinks.to(draw.size("sinks_dtype", (torch.float32,), FLOATS))
    if draw.sometimes("alibi", 0.25):
        slopes = 2 ** (-8 * (1 + draw.permutation(heads)) / heads)
        options["alibi_slopes"] = slopes.to(draw.size("slopes_dtype", (torch.float32,), FLOATS))
    return options


def _pages(draw: Draw, lengths: Tensor, visible_keys: int) -> tuple[Tensor | None, Tensor]:
    """Draw a block table, with -1 for each page that no token sees, and a [pages, page_size] mask of the seen slots."""
    longest = max(lengths.tolist(), default=0)
    dense = draw.sometimes("dense", 0.25)
    page_size = longest + 3 if dense else draw.size("page_size", (16, 32, 64), (1, 3, 4, 50, 256))
    positions = torch.arange((1 if dense else ceil_div(longest, page_size) + 1) * page_size).view(-1, page_size)
    seen = (positions < lengths[:, None, None]) & (positions >= lengths[:, None, None] - visible_keys)
    if dense:
        return None, seen[:, 0]
    used = seen.any(dim=2)
    table, valid = torch.full(used.shape, -1), torch.zeros(int(used.sum()) + 3, page_size, dtype=torch.bool)
    table[used] = draw.permutation(len(valid))[3:]
    valid[table[used]] = seen[used]
    return table, valid


def _scale(draw: Draw, name: str, scales: Tensor, valid: Tensor | None = None) -> CacheScale:
    """Draw a form of cache scale from `scales` [pages, page_size, Hkv]. The per-slot form is NaN where not `valid`."""
    form = draw.pick(name, None, None, "float", "one", "heads", "slots", "slots") if scales.numel() else None
    if form in (None, "float"):
        return None if form is None else float(scales[0, 0, 0])
    scales = scales.to(draw.size(f"{name}_dtype", (torch.float32,), FLOATS))
    if form == "slots":
        return scales if valid is None else scales.where(valid[..., None], torch.nan)
    return scales[0, 0] if form == "heads" else scales[0, 0, 0].view(draw.pick(f"{name}_shape", (), (1,), (1, 1)))


def _place_cache(draw: Draw, keys: Tensor, values: Tensor, *scales: CacheScale) -> tuple[Any, ...]:
    head_major = draw.sometimes("head_major", 0.2)

    def place(name: str, each: CacheScale, chance: float) -> CacheScale:
        if not isinstance(each, Tensor):
            return each
        if head_major and each.ndim > 2:
            each = each.transpose(1, 2).contiguous().transpose(1, 2)
        return draw.place(name, each, chance)

    names = ("key_cache", "value_cache", "k_scale_view", "v_scale_view")
    return tuple(map(place, names, (keys, values, *scales), (0.08, 0.08, 0.2, 0.2)))


def _written(new: Tensor, slots: Tensor, cache: Tensor, scale: CacheScale) -> list[Tensor]:
    """The cache after a write, and any computed scales. Rounding a float64 quotient to float32 divides exactly."""
    after = [cache.double()]
    divisor = scale if isinstance(scale, Tensor) else torch.tensor(scale or 1, dtype=torch.float32)
    if divisor.ndim == 3:
        found = torch.ones(new.shape[:2])
        if cache.dtype in LARGEST_CODE:
            limits, found = torch.finfo(divisor.dtype), new.double().abs().amax(dim=2) / LARGEST_CODE[cache.dtype]
            found = found.clamp(max(limits.tiny, SMALLEST_SCALE), limits.max).float()
        after.append(divisor.clone(memory_format=torch.contiguous_format))
        after[1].flatten(0, 1)[slots] = divisor = found.to(divisor.dtype)
    quotients = (new.double() / divisor.float().double()[..., None]).float()
    after[0].flatten(0, 1)[slots] = saturate(quotients, cache.dtype).double()
    return after
