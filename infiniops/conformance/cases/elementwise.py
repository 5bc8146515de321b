"""Cases for the fused operators between a decoder layer's GEMMs: RMSNorm, the SiLU gate and the rotary embedding."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...nn import functional
from ...utils.arithmetic import ceil_div
from ...utils.checks import ACTIVATIONS, INDICES
from ..case import Case, Expected
from ..draw import Draw
from ..generator import case_generator
from .kv_cache import cache_write_case, draw_slots

_FLOAT32_STEPS = 2.0**-19
"""The relative error of a short chain of float32 steps, with the hardware's own `exp` and `rsqrt`."""


@case_generator(large=("residual", "addend"))
def add_rms_norm(draw: Draw) -> Case:
    dtype, m = draw.dtype(), _tokens(draw)
    k = draw.size("K", (576, 2048, 4096, 8192), (0, 1, 33, 3420, 20001))
    lead, eps = draw.pick("lead", (m,), (m,), (1, m)), draw.pick("eps", 1e-6, 1e-5, 0.3)
    total = draw.activations(dtype, m, k).view(*lead, k)
    residual, addend = draw.place("residual", total), None
    if not draw.sometimes("no_addend", 0.25):
        addend = draw.normal(*lead, k).to(dtype)
        total, addend = total + addend, draw.place("addend", addend)
    weight = draw.normal(k).to(parameter_dtype(draw, "weight", dtype))
    exact, placed = exact_norm(total.double(), weight, eps), draw.place("weight", weight)
    return draw.case(
        lambda: functional.add_rms_norm(residual, addend, placed, eps=eps),
        Expected.rounded(dtype, exact, _FLOAT32_STEPS * exact.abs()),
        Expected("total", dtype, total.double()),
    )


@case_generator(large=("gate", "up"))
def silu_mul(draw: Draw) -> Case:
    dtype, m, n = draw.dtype(), _tokens(draw), draw.size("N", (128, 1536, 14336), (0, 1, 33, 3420))
    lead = draw.pick("lead", (m,), (m,), (1, m))
    gate = (draw.pick("gate_spread", 1, 1, 30) * draw.activations(dtype, m, n)).view(*lead, n)
    up = draw.normal(*lead, n).to(dtype)
    expected = expected_silu_mul(gate.double(), up.double(), dtype)
    gate, up = place_joined(draw, -1, gate=gate, up=up)
    return draw.case(draw.into(lambda out: functional.silu_mul(gate, up, out), expected), expected)


def expected_silu_mul(gate: Tensor, up: Tensor, dtype: torch.dtype, slack: Tensor | float = 0) -> Expected:
    """An error in exp's argument grows with the gate. Far below zero, float32's exp overflows and the result is 0."""
    exact = gate * gate.sigmoid() * up
    return Expected.rounded(dtype, exact, _FLOAT32_STEPS * exact.abs() * (1 + gate.abs() / 8) + 2.0**-110 + slack)


@case_generator(large=("key_cache", "value_cache", "query", "key"))
def rotate_and_cache(draw: Draw) -> Case:
    dtype, head_dim = draw.dtype(), draw.size("D", (64, 128), (2, 8, 34, 80, 96, 256, 520))
    if draw.sometimes("quarter_turn", 0.45):
        return cache_write_case(draw, dtype, head_dim, partial(_quarter_turn, draw), nans=False)
    tokens, kv_heads, ratio = _tokens(draw), draw.pick("Hkv", 1, 3, 8), draw.pick("ratio", 1, 4, 7)
    query, key, value = (
        draw.activations(dtype, tokens * heads, head_dim).view(tokens, heads, head_dim)
        for heads in (kv_heads * ratio, kv_heads, kv_heads)
    )
    angles, rotary_dtype = 3 * draw.normal(tokens, head_dim), parameter_dtype(draw, "cos", dtype)
    cos, sin = angles.cos().to(rotary_dtype), angles.sin().to(rotary_dtype)
    normed, eps = draw.pick("normed", "", "", "qk", "qk", "q", "k"), draw.pick("eps", 1e-6, 0.3)
    q_norm, k_norm = (
        draw.normal(head_dim).to(parameter_dtype(draw, f"{each}_norm", dtype)) if each in normed else None
        for each in "qk"
    )
    rotated_query = Expected.rounded(dtype, *_rotate(query, q_norm, eps, cos, sin))
    rotated_key = Expected.rounded(dtype, *_rotate(key, k_norm, eps, cos, sin))

    page_size = draw.size("page_size", (16, 64), (1, 3, 50))
    pages = ceil_div(tokens, page_size) + 2
    before = draw.normal(2, pages, page_size, kv_heads, head_dim).to(dtype)
    slots = draw_slots(draw, tokens, pages * page_size)
    after, allowed, kept = before.double(), torch.zeros(before.shape[1:], dtype=torch.float64), slots >= 0
    after.flatten(1, 2)[:, slots[kept]] = torch.stack([rotated_key.exact, value.double()])[:, kept]
    allowed.flatten(0, 1)[slots[kept]] = torch.as_tensor(rotated_key.allowed)[kept]

    query, key, value = place_joined(draw, 1, query=query, key=key, value=value)
    cos, sin = place_joined(draw, 1, cos=cos, sin=sin)
    caches = draw.place("key_cache", before[0]), draw.place("value_cache", before[1])
    slots, before = draw.place("slots", slots.to(draw.pick("index", *INDICES))), before.to(draw.device)
    q_norm, k_norm = (None if each is None else draw.place("norm", each) for each in (q_norm, k_norm))
    operator = partial(functional.rotate_and_cache, query, key, value, cos, sin, q_norm=q_norm, k_norm=k_norm, eps=eps)

    def run() -> tuple[Tensor, ...]:
        return operator(caches[0].copy_(before[0]), caches[1].copy_(before[1]), slots), *caches

    stored = Expected("key_cache", dtype, after[0], allowed), Expected("value_cache", dtype, after[1])
    return draw.case(run, rotated_query, *stored)


def _quarter_turn(draw: Draw, key: Tensor, value: Tensor) -> Callable[..., Tensor]:
    """Rotate by 90 degrees, which rounds nothing, so that the cache must hold the exact codes of `write_kv_cache`."""
    first, second = key.chunk(2, dim=-1)
    query, key, value = place_joined(draw, 1, query=value, key=torch.cat([second, -first], dim=-1), value=value)
    cos = key.new_zeros(len(key), key.shape[2], device=draw.device)
    return partial(functional.rotate_and_cache, query, key, value, cos, cos + 1)


def _tokens(draw: Draw) -> int:
    return draw.size("M", (1, 2, 16), (0, 3, 37))


def parameter_dtype(draw: Draw, name: str, usual: torch.dtype) -> torch.dtype:
    return draw.pick(f"{name}_dtype", *ACTIVATIONS) if draw.sometimes(f"own_{name}_dtype", 0.2) else usual


def place_joined(draw: Draw, dim: int, **parts: Tensor) -> tuple[Tensor, ...]:
    """Put tensors on the device, usually as slices of one, as a fused QKV or gate-up GEMM leaves them."""
    if draw.sometimes(f"{'_'.join(parts)}_apart", 0.4):
        return tuple(draw.place(name, part, chance=0.3) for name, part in parts.items())
    joined = torch.cat([*parts.values()], dim).to(draw.device)
    return tuple(joined.split_with_sizes([part.shape[dim] for part in parts.values()], dim))


def exact_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x / (x.square().mean(dim=-1, keepdim=True) + eps).sqrt() * weight


def _rotate(heads: Tensor, norm: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Apply the rotary embedding in float64, and return that with the error that float32 may have."""
    x, half = heads.double() if norm is None else exact_norm(heads.double(), norm, eps), heads.shape[-1] // 2
    straight, across = x * cos[:, None], x.roll(half, dims=-1) * sin[:, None]
    across[..., :half] *= -1
    return straight + across, _FLOAT32_STEPS * (straight.abs() + across.abs())
