"""The paged KV cache write. A program quantizes and stores one head of one token's key and value."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.formats.casts import LARGEST_CODE
from infiniops.ops.write_kv_cache import WriteKVCache
from infiniops.utils.arithmetic import next_power_of_two, strides
from infiniops.utils.checks import FP8

from ..codes import abs_bits, round_to_fp8, round_to_int8
from ..kernel import Kernel
from .paging import locate


def write_kv_cache(plan: Plan, call: Call, operands: WriteKVCache) -> None:
    (tokens, kv_heads, head_dim), dtype = operands.key.shape, operands.key_cache.dtype
    caches = (each.view(torch.uint8) if dtype == FP8 else each for each in (operands.key_cache, operands.value_cache))
    tensors, scales = (operands.key, operands.value, *caches), (operands.k_scale, operands.v_scale)
    _write_kv_cache.plan(
        plan,
        tokens * kv_heads,
        *(*tensors, *scales, operands.slots),
        *(each.stride() for each in tensors),
        *(None if each is None else strides(each, 3) for each in scales),
        *(*map(_bounds, scales), operands.k_factor, operands.v_factor, operands.slots.stride(0)),
        *(operands.key_cache.shape[1], operands.capacity, kv_heads, head_dim),
        LARGEST_CODE=LARGEST_CODE.get(dtype),
        PADDED_DIM=next_power_of_two(head_dim),
        num_warps=1,
    )


def _bounds(scale: Tensor | None) -> tuple[float, float] | None:
    """Return the range to clamp a scale to if the kernel computes it, or None if the scale is given."""
    if scale is None or scale.ndim == 1:
        return None
    return torch.finfo(scale.dtype).tiny, torch.finfo(scale.dtype).max


@Kernel
@triton.jit(
    do_not_specialize=["slot_stride", "page_size", "capacity", "kv_heads"],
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
    LARGEST_CODE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    program, d = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_DIM).to(tl.int64)
    token, head, mask = program // kv_heads, program % kv_heads, d < head_dim
    slot = tl.load(slots + token * slot_stride).to(tl.int64)
    k = tl.load(key + token * key_stride[0] + head * key_stride[1] + d * key_stride[2], mask=mask, other=0.0)
    v = tl.load(value + token * value_stride[0] + head * value_stride[1] + d * value_stride[2], mask=mask, other=0.0)
    if (slot >= 0) & (slot < capacity):
        location = (slot // page_size, slot % page_size, head)
        k_scaled = _divide(k.to(tl.float32), k_scales, k_scale_stride, location, k_bounds, k_factor, LARGEST_CODE)
        v_scaled = _divide(v.to(tl.float32), v_scales, v_scale_stride, location, v_bounds, v_factor, LARGEST_CODE)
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
