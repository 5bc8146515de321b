"""Writing to the KV cache, with or without the rotary embedding before it."""

from dataclasses import replace

import torch
from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.formats.casts import LARGEST_CODE, SMALLEST_SCALE
from infiniops.ops.rotate_and_cache import RotateAndCache
from infiniops.ops.write_kv_cache import WriteKVCache

from .jit.instructions import multiply_add
from .jit.kernel import Kernel, Task
from .jit.vectors import Value, Variable, clamp, loop, vectors_of, when, where
from .jit.views import View
from .rows import absmax, divide, rms_norm


def write_kv_cache(plan: Plan, call: Call, operands: WriteKVCache) -> None:
    _plan_store(plan, call, operands.key, operands.key_cache, operands.slots, operands.k_scale, operands.k_factor)
    _plan_store(plan, call, operands.value, operands.value_cache, operands.slots, operands.v_scale, operands.v_factor)


def rotate_and_cache(plan: Plan, call: Call, operands: RotateAndCache, out: Tensor) -> None:
    write = operands.write
    keys = plan.workspace(write.key.new_empty(write.key.shape))
    for heads, norm, rotated in ((operands.query, operands.q_norm, out), (write.key, operands.k_norm, keys)):
        tensors, (tokens, _, width) = (heads, operands.cos, operands.sin, norm, rotated), heads.shape
        _rotate(plan, call, *tensors, float(operands.eps), units=tokens, work=heads.numel(), buffer=width + 16)
    write_kv_cache(plan, call, replace(write, key=keys))


def _plan_store(
    plan: Plan, call: Call, new: Tensor, cache: Tensor, slots: Tensor, scale: Tensor | None, factor: float
) -> None:
    given, computed = (None, scale) if scale is not None and scale.ndim == 3 else (scale, None)
    limits = torch.finfo(torch.float32 if computed is None else computed.dtype)
    numbers = float(factor), LARGEST_CODE.get(cache.dtype, 0.0), max(limits.tiny, SMALLEST_SCALE), limits.max
    _, heads, width = new.shape
    _store(plan, call, new, cache, slots, given, computed, *numbers, units=heads, work=new.numel(), buffer=width)


@Kernel
def _rotate(task: Task, heads: View, cos: View, sin: View, norm: View, out: View, eps: Value) -> None:
    (tokens, count, width), half = heads.shape[-3:], heads.shape[-1] // 2
    row, rotated, cosines, sines, weights = (task.buffer() for _ in range(5))
    with when(norm.given):
        norm.read(weights, width, 0)
    for token in task.share(tokens):
        cos.read(cosines, width, token, 0)
        sin.read(sines, width, token, 0)
        for head in loop(0, count):
            heads.read(row, width, token, head, 0)
            with when(norm.given):
                rms_norm(row, width, weights, eps)
            # The first half's last vector may reach into the second half, which is therefore written after it.
            for own, across, sign in ((0, half, -1), (half, 0, 1)):
                for d in vectors_of(half):
                    turned = row.load(d + across) * sines.load(d + own) * sign
                    rotated[d + own] = multiply_add(row.load(d + own), cosines.load(d + own), turned)
            out.write(rotated, width, token, head, 0)


@Kernel
def _store(
    task: Task,
    new: View,
    cache: View,
    slots: View,
    given: View,
    computed: View,
    factor: Value,
    largest_code: Value,
    least_scale: Value,
    greatest_scale: Value,
) -> None:
    """Tasks split the heads and not the tokens, so that of two tokens with one slot the later always wins."""
    (tokens, heads, width), (pages, page_size), row = new.shape[-3:], cache.shape[:2], task.buffer()
    for token in loop(0, tokens):
        slot = slots.integer(token)
        with when((slot >= 0) & (slot < pages * page_size)):
            for head in task.share(heads):
                place, divisor = (
                    (slot // page_size, slot % page_size, head),
                    Variable(given.number(head, absent=factor)),
                )
                new.read(row, width, token, head, 0)
                with when(computed.given):
                    found = where(largest_code > 0, absmax(row, width) / largest_code, 1)  # Wider caches have none.
                    computed.set_number(clamp(found, least_scale, greatest_scale), *place)
                    divisor.value = computed.number(*place)
                with when(~divisor.value.equals(1)):
                    divide(row, width, divisor.value)
                cache.write(row, width, *place, 0)
