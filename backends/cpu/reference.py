"""The definition of each operator, in plain PyTorch. It runs on any device and never waits for one.

Products are written with `out=`, which autocast leaves in float32.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from infiniops.backend import BASELINE, Call, Implementation, Registry
from infiniops.ops.attention_decode import AttentionDecode
from infiniops.ops.linear_w4 import LinearW4A16
from infiniops.ops.linear_w8a8i8 import quantize_then_multiply
from infiniops.ops.quantize import LARGEST_CODE, SMALLEST_SCALE, Quantize
from infiniops.ops.scaled_mm import ScaledMM
from infiniops.ops.write_kv_cache import WriteKVCache


def quantize(call: Call, operands: Quantize, q: Tensor, scale: Tensor) -> None:
    x, largest = operands.x.float(), LARGEST_CODE[q.dtype]
    if operands.scale is None:
        absmax = x.abs().amax(dim=1) if x.shape[1] else torch.zeros_like(scale)
        # A GPU divides by a number through its reciprocal, which rounds twice; by a tensor, it divides.
        scale.copy_((absmax / torch.full_like(absmax, largest)).clamp(min=SMALLEST_SCALE))
    else:
        scale.copy_(operands.scale)
    x = x / scale[:, None]
    q.copy_(x.round().nan_to_num().clamp(-128, 127) if q.dtype == torch.int8 else x.clamp(-largest, largest))


def scaled_mm(call: Call, operands: ScaledMM, out: Tensor) -> None:
    sums = _matmul(operands.a, operands.b)
    out.copy_(_biased(sums * operands.scale_a[:, None] * operands.scale_b, operands.bias))


def linear_w4(call: Call, operands: LinearW4A16, out: Tensor) -> None:
    out.copy_(_biased(_matmul(operands.input, operands.weight.dequantize().T), operands.bias))


def attention_decode(call: Call, operands: AttentionDecode, out: Tensor) -> None:
    if operands.capacity == 0:
        out.zero_()
        return
    batch, (pages, _, kv_heads, _) = len(out), operands.key_cache.shape
    table = torch.arange(batch, device=out.device)[:, None] if operands.block_table is None else operands.block_table
    live = torch.arange(operands.capacity, device=out.device) < operands.seq_lens[:, None]

    def gather(cache: Tensor) -> Tensor:
        """[B, Hkv, keys, D], with zeros past each sequence's end, where the cache may hold NaN."""
        return cache[table.clamp(0, pages - 1)].flatten(1, 2).where(live[:, :, None, None], 0).transpose(1, 2)

    logits = operands.scale * _matmul(operands.query.unflatten(1, (kv_heads, -1)), gather(operands.key_cache).mT)
    visible = live[:, None, None, :]
    weights = logits.where(visible, -torch.inf).softmax(dim=-1).where(visible, 0)
    out.copy_(_matmul(weights, gather(operands.value_cache)).flatten(1, 2))


def write_kv_cache(call: Call, operands: WriteKVCache) -> None:
    operands.write_by_indexing()


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a.float(), b.float(), out=a.new_empty(0, dtype=torch.float32))


def _biased(result: Tensor, bias: Tensor | None) -> Tensor:
    return result if bias is None else result + bias


_DEFINITIONS: dict[str, Callable[..., None]] = {
    "quantize_int8": quantize,
    "quantize_fp8": quantize,
    "scaled_mm": scaled_mm,
    "linear_w8a8i8": quantize_then_multiply(quantize, scaled_mm),
    "linear_w4": linear_w4,
    "attention_decode": attention_decode,
    "write_kv_cache": write_kv_cache,
}
REGISTRY = Registry({name: Implementation(run, rank=lambda call: BASELINE) for name, run in _DEFINITIONS.items()})
