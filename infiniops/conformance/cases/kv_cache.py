"""Cases for writing the KV cache, and the forms of a cache that attention's cases share."""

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


@case_generator(large=("key_cache", "value_cache", "key", "value"))
def write_kv_cache(draw: Draw) -> Case:
    def writer(key: Tensor, value: Tensor) -> Callable[..., object]:
        new = draw.place("key", key), draw.place("value", value) if value.shape[2] else None
        return partial(functional.write_kv_cache, *new)

    if draw.sometimes("wide", 0.25):
        head_dim, value_dim = draw.pick("D_and_Dv", (576, 0), (576, 0), (33, 0), (192, 128), (64, 128), (512, 512))
        return cache_write_case(draw, draw.dtype(), head_dim, writer, value_dim=value_dim)
    return cache_write_case(draw, draw.dtype(), draw_head_dim(draw), writer)


def cache_write_case(
    draw: Draw,
    dtype: torch.dtype,
    head_dim: int,
    writer: Callable[[Tensor, Tensor], Callable[..., object]],
    nans: bool = True,
    value_dim: int | None = None,
) -> Case:
    """Draw a case that writes the KV cache. The definition fixes every rounding, so codes and scales must be exact.

    `writer(key, value)` returns the function that stores them, which takes the other arguments of `write_kv_cache`.
    A `value_dim` of 0 stands for a latent cache.
    """
    widths = head_dim, head_dim if value_dim is None else value_dim
    kv_heads = draw.pick("Hkv", 1, 3, 8)
    stored = draw.pick("cache", dtype, FP8, torch.int8)
    tokens = draw.size("tokens", (1, 4, 16), (0, 3, 50))
    page_size = draw.size("page_size", (16, 64), (1, 3, 50))
    shape = (ceil_div(tokens, page_size) + 2, page_size, kv_heads)
    new = draw.activations(dtype, 2 * tokens * kv_heads, max(widths)).view(2, tokens, kv_heads, max(widths))
    new = new if nans else new.nan_to_num()
    given = draw.scales(4 / LARGEST_CODE.get(stored, 4), 2, *shape)
    if draw.sometimes("ties", 0.2):  # The quotients are exact, and often halfway between two codes or out of range.
        new, given = (draw.integers(-1000, 1000, *new.shape) / 8).to(dtype), torch.full_like(given, 0.25)
    elif dtype != torch.float16 and draw.sometimes("far", 0.15):  # Values and scales leave float16's range.
        new = new * draw.pick("by", 2.0**-30, 2.0**30)
    slots = draw_slots(draw, tokens, shape[0] * page_size)

    rows = [each[..., :width] for each, width in zip(new, widths, strict=True)]
    caches = [saturate(9 * draw.normal(*shape, width), stored) for width in widths]
    scales = [draw_scale(draw, "k_scale", given[0]), draw_scale(draw, "v_scale", given[1]) if widths[1] else None]
    placed: tuple[Any, ...] = place_cache(draw, caches[0], caches[1] if widths[1] else None, scales[0], scales[1])
    expected: list[Expected] = []
    targets: list[Tensor] = []
    for i, name in enumerate(("key", "value") if widths[1] else ("key",)):
        after = written(rows[i][slots >= 0], slots[slots >= 0], caches[i], scales[i])
        expected += [Expected(f"{name}_cache", stored, after[0].double())]
        expected += [Expected(f"{name[0]}_scale", each.dtype, each.double()) for each in after[1:]]
        targets += placed[i::2][: len(after)]
    write, before = writer(rows[0], rows[1]), [each.clone() for each in targets]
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


def draw_head_dim(draw: Draw) -> int:
    return draw.size("D", (64, 128), (1, 8, 33, 80, 96, 100, 192, 256))


def draw_scale(draw: Draw, name: str, scales: Tensor, valid: Tensor | None = None) -> CacheScale:
    """Draw a form of cache scale from `scales` [pages, page_size, Hkv]. The per-slot form is NaN where not `valid`."""
    form = draw.pick(name, None, None, "float", "one", "heads", "slots", "slots") if scales.numel() else None
    if form in (None, "float"):
        return None if form is None else float(scales[0, 0, 0])
    scales = scales.to(draw.size(f"{name}_dtype", (torch.float32,), FLOATS))
    if form == "slots":
        return scales if valid is None else scales.where(valid[..., None], torch.nan)
    return scales[0, 0] if form == "heads" else scales[0, 0, 0].view(draw.pick(f"{name}_shape", (), (1,), (1, 1)))


def place_cache(
    draw: Draw, keys: Tensor, values: Tensor | None, k_scale: CacheScale, v_scale: CacheScale, plain: bool = False
) -> tuple[Any, ...]:
    head_major = draw.sometimes("head_major", 0.2)

    def place(name: str, each: CacheScale, chance: float) -> CacheScale:
        if not isinstance(each, Tensor):
            return each
        if head_major and each.ndim > 2:
            each = each.transpose(1, 2).contiguous().transpose(1, 2)
        return draw.place(name, each, 0 if plain else chance)

    names = ("key_cache", "value_cache", "k_scale_view", "v_scale_view")
    return tuple(map(place, names, (keys, values, k_scale, v_scale), (0.08, 0.08, 0.2, 0.2)))


def written(new: Tensor, slots: Tensor, cache: Tensor, scale: CacheScale) -> list[Tensor]:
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
