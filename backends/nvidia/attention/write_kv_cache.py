"""The paged KV cache write, alone or fused with the rotary embedding before it.

A program quantizes and stores one head of one token's key and value, or else rotates one head of its query.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.formats.casts import LARGEST_CODE
from infiniops.ops.rotate_and_cache import RotateAndCache
from infiniops.ops.write_kv_cache import WriteKVCache
from infiniops.utils.arithmetic import next_power_of_two, strides
from infiniops.utils.checks import FP8

from ..codes import abs_bits, round_to_fp8, round_to_int8
from ..kernel import Kernel, dependent_launch, wait_for_previous
from .paging import locate
from .rotary import load_head, rotate


def write_kv_cache(plan: Plan, call: Call, operands: WriteKVCache) -> None:
    _plan_write(plan, call, operands, None, None)


def rotate_and_cache(plan: Plan, call: Call, operands: RotateAndCache, out: Tensor) -> None:
    _plan_write(plan, call, operands.write, operands, out)


def _plan_write(
    plan: Plan, call: Call, operands: WriteKVCache, rotation: RotateAndCache | None, out: Tensor | None
) -> None:
    rotary: list[Tensor | None] = [None] * 5
    heads, eps = 0, 0.0
    if rotation is not None:
        rotary = [rotation.query, rotation.cos, rotation.sin, rotation.q_norm, rotation.k_norm]
        heads, eps = rotation.query.shape[1], rotation.eps
    (tokens, kv_heads, head_dim), dtype = operands.key.shape, operands.key_cache.dtype
    caches = (each.view(torch.uint8) if dtype == FP8 else each for each in (operands.key_cache, operands.value_cache))
    tensors, scales = (operands.key, operands.value, *caches), (operands.k_scale, operands.v_scale)
    _write_kv_cache.plan(
        plan,
        tokens * (kv_heads + heads),
        *(*tensors, *scales, operands.slots),
        *(each.stride() for each in tensors),
        *(None if each is None else strides(each, 3) for each in scales),
        *(*map(_bounds, scales), operands.k_factor, operands.v_factor, operands.slots.stride(0)),
        *(operands.key_cache.shape[1], operands.capacity, kv_heads, head_dim),
        *(*rotary, out, *(None if each is None else each.stride() for each in rotary[:3])),
        *(*(0 if each is None else each.stride(0) for each in rotary[3:]), heads, eps),
        LARGEST_CODE=LARGEST_CODE.get(dtype),
        PADDED_DIM=next_power_of_two(head_dim),
        num_warps=1,
        **dependent_launch(call.device),
    )


def _bounds(scale: Tensor | None) -> tuple[float, float] | None:
    """Return the range to clamp a scale to if the kernel computes it, or None if the scale is given."""
    if scale is None or scale.ndim == 1:
        return None
    return torch.finfo(scale.dtype).tiny, torch.finfo(scale.dtype).max


@Kernel
@triton.jit(
    do_not_specialize=["slot_stride", "page_size", "capacity", "kv_heads", "heads"],
    do_not_specialize_on_alignment=["k_scales", "v_scales", "slots"],
)
def _write_kv_cache(
    key: tl.tensor,
    value: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    k_scales: tl.tensor,
    v_scales: tl.tensor,
    slots: tl.tensor,
    key_stride: tl.tuple,
    value_stride: tl.tuple,
    key_cache_stride: tl.tuple,
    value_cache_stride: tl.tuple,
    k_scale_stride: tl.tuple,
    v_scale_stride: tl.tuple,
    k_bounds: tl.tuple,
    v_bounds: tl.tuple,
    k_factor: tl.tensor,
    v_factor: tl.tensor,
    slot_stride: tl.tensor,
    page_size: tl.tensor,
    capacity: tl.tensor,
    kv_heads: tl.tensor,
    head_dim: tl.tensor,
    # The rotation's operands, whose tensors are None in a write alone.
    query: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    out: tl.tensor,
    query_stride: tl.tuple,
    cos_stride: tl.tuple,
    sin_stride: tl.tuple,
    q_norm_stride: tl.tensor,
    k_norm_stride: tl.tensor,
    heads: tl.tensor,
    eps: tl.tensor,
    LARGEST_CODE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous(PDL)
    program, tasks, d = tl.program_id(0), kv_heads + heads, tl.arange(0, PADDED_DIM).to(tl.int64)
    token, head, mask = (program // tasks).to(tl.int64), (program % tasks).to(tl.int64), d < head_dim
    if query is not None:
        angles = (
            load_head(cos + token * cos_stride[0], cos_stride[1], d, head_dim),
            load_head(sin + token * sin_stride[0], sin_stride[1], d, head_dim),
        )
        if head >= kv_heads:
            source = query + token * query_stride[0] + (head - kv_heads) * query_stride[1]
            q = rotate(source, query_stride[2], q_norm, q_norm_stride, angles, eps, d, head_dim)
            tl.store(out + (token * heads + head - kv_heads) * head_dim + d, q, mask=mask)
            return
    slot = tl.load(slots + token * slot_stride).to(tl.int64)
    key += token * key_stride[0] + head * key_stride[1]
    if query is None:
        k = load_head(key, key_stride[2], d, head_dim)
    else:
        k = rotate(key, key_stride[2], k_norm, k_norm_stride, angles, eps, d, head_dim).to(tl.float32)
    v = load_head(value + token * value_stride[0] + head * value_stride[1], value_stride[2], d, head_dim)
    if (slot >= 0) & (slot < capacity):
        location = (slot // page_size, slot % page_size, head)
        k_scaled = _divide(k, k_scales, k_scale_stride, location, k_bounds, k_factor, LARGEST_CODE)
        v_scaled = _divide(v, v_scales, v_scale_stride, location, v_bounds, v_factor, LARGEST_CODE)
        _store(locate(key_cache, key_cache_stride, location) + d * key_cache_stride[3], k_scaled, mask)
        _store(locate(value_cache, value_cache_stride, location) + d * value_cache_stride[3], v_scaled, mask)


@triton.jit
def _divide(
    row: tl.tensor,
    scales: tl.tensor,
    stride: tl.tuple,
    location: tl.tuple,
    bounds: tl.tuple,
    factor: tl.tensor,
    LARGEST_CODE: tl.constexpr,
) -> tl.tensor:
    """Divide a row by its scale. If there are `bounds`, first compute the scale from the amax and store it."""
    if scales is None:
        scale = tl.full((), factor, tl.float32)
    elif bounds is None:
        scale = tl.load(locate(scales, stride, location))
    else:
        scale = tl.full((), 1.0, tl.float32)
        if LARGEST_CODE is not None:
            scale = tl.div_rn(tl.max(abs_bits(row)).to(tl.float32, bitcast=True), LARGEST_CODE)
            lowest, highest = tl.full((), bounds[0], tl.float32), tl.full((), bounds[1], tl.float32)
            scale = tl.where(scale < lowest, lowest, tl.where(scale > highest, highest, scale))
        scale = scale.to(scales.dtype.element_ty)
        tl.store(locate(scales, stride, location), scale)
    return tl.div_rn(row, scale.to(tl.float32))


@triton.jit
def _store(pointers: tl.tensor, scaled: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.uint8:
        scaled = round_to_fp8(scaled)
    elif pointers.dtype.element_ty == tl.int8:
        scaled = round_to_int8(scaled, 0)
    tl.store(pointers, scaled.to(pointers.dtype.element_ty), mask=mask)
