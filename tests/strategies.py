"""Hypothesis strategies: each operator's arguments as plain CPU tensors, and ways to lay a tensor out.

Values are small integers and scales are powers of two, so that no sum depends on its order or on an operand's rounding.
Hypothesis draws the sizes, dtypes and options; the values follow from one drawn seed.
"""

import torch
from hypothesis import assume
from hypothesis import strategies as st
from support import FP8

from infiniops import W4Weight
from infiniops.formats.block_scales import count_blocks
from infiniops.utils.arithmetic import ceil_div
from infiniops.utils.checks import ACTIVATIONS, FLOATS, INDICES

CODES = (torch.int8, FP8)


def size(most, least=0):
    """Draw any size, and often one at or beside a tile boundary."""
    edges = [edge + off for edge in (8, 16, 32, 64, 128, 256) for off in (0, 1, -1) if least <= edge + off <= most]
    return st.sampled_from(edges or [most]) | st.integers(least, most)


class Arguments:
    """A method that is named for an operator draws that operator's keyword arguments."""

    def __init__(self, draw):
        seed = draw(st.integers(0, 255))
        assume(seed)  # Hypothesis starts with the smallest example, which would waste one of a GPU's few.
        self.draw, self._generator = draw, torch.Generator().manual_seed(seed)

    def pick(self, *options):
        return options[self.draw(st.integers(0, len(options) - 1))]

    def some(self, **options):
        return {name: value for name, value in options.items() if self.draw(st.booleans())}

    def integers(self, shape, *dtypes, low=-3, high=3):
        return torch.randint(low, high + 1, shape, generator=self._generator).to(self.pick(*dtypes))

    def scales(self, *shapes, dtypes=FLOATS):
        return (2 ** self.integers(self.pick(*shapes), torch.float32, low=-2, high=0)).to(self.pick(*dtypes))

    def sizes(self):
        return self.draw(size(70)), self.draw(size(140)), self.draw(size(300))

    def tokens(self, m, k):
        return self.integers(self.pick((m, k), (1, m, k), (m, 2, k), (k,)), *ACTIVATIONS)

    def quantize_int8(self):
        x = self.tokens(*self.sizes()[::2])
        return {"x": x} | self.some(scale=self.scales((), (*x.shape[:-1], 1)))

    def quantize_fp8(self):
        arguments = self.quantize_int8()
        return arguments if "scale" in arguments else arguments | self.some(block=128)

    def scaled_mm(self):
        (m, n, k), code = self.sizes(), self.pick(*CODES)
        scales = {"scale_a": self.scales((m,), (m, 1), ()), "scale_b": self.scales((n,), (1, n), (1,))}
        if code == FP8 and self.pick(False, True):
            blocks = count_blocks(k)
            scales = {"scale_a": self.scales((m, blocks)), "scale_b": self.scales((blocks, count_blocks(n)))}
        options = {"fast_accum": True} if code == FP8 else {"zero_point_a": self.integers((m, 1), *INDICES)}
        options |= {"bias": self.integers((n,), *ACTIVATIONS), "out_dtype": self.pick(*ACTIVATIONS)}
        return {"a": self.integers((m, k), code), "b": self.integers((n, k), code).T, **scales, **self.some(**options)}

    def grouped_scaled_mm(self):
        (_, n, k), code, sizes = self.sizes(), self.pick(*CODES), self.draw(st.lists(size(33), max_size=4))
        m, groups, blocks = sum(sizes) + self.draw(size(9)), len(sizes), count_blocks(k)
        shapes = self.pick(((m,), (groups, n)), *[((m, blocks), (groups, blocks, count_blocks(n)))] * (code == FP8))
        return {
            "a": self.integers((m, k), code),
            "b": self.integers((groups, n, k), code).mT,
            "scale_a": self.scales(shapes[0]),
            "scale_b": self.scales(shapes[1]),
            "m_sizes": torch.tensor(sizes, dtype=self.pick(*INDICES)),
            "out_dtype": self.pick(*ACTIVATIONS),
        }

    def linear_w8a8i8(self, code=torch.int8):
        m, n, k = self.sizes()
        blocks = [(count_blocks(n), count_blocks(k))] * (code == FP8)
        return {
            "input": self.tokens(m, k),
            "weight_packed": self.integers((n, k), code),
            "weight_scale": self.scales((n,), (n, 1), (), *blocks),
            **self.some(bias=self.integers((n,), *ACTIVATIONS), input_scale=self.scales((1,))),
        }

    def linear_fp8(self):
        return self.linear_w8a8i8(FP8)

    def linear_w4(self):
        (m, n, k), group_size = self.sizes(), self.pick(128, 16, 32, 48, 64, -1)
        groups = 1 if group_size == -1 else ceil_div(k, group_size)
        parts = {"zeros": self.integers((n, groups), torch.uint8, *INDICES, low=0, high=15)}
        if group_size != -1:
            parts["g_idx"] = torch.randperm(k, generator=self._generator) // group_size
        codes, scales = self.integers((n, k), torch.uint8, *INDICES, low=0, high=15), self.scales((n, groups))
        weight = W4Weight.from_codes(codes, scales, group_size=group_size, **self.some(**parts))
        options = self.some(bias=self.integers((n,), *ACTIVATIONS), activation="int8")
        return {"input": self.tokens(m, k), "weight": weight, **options}

    def _cache(self, dtype, head_dim):
        shape = (self.draw(size(9, 1)), self.draw(size(33, 1)), self.draw(size(3, 1)), head_dim)
        stored, forms = self.pick(dtype, *CODES), ((), shape[2:3], shape[:3])
        scales = {name: self.pick(0.5, self.scales(*forms)) for name in ("k_scale", "v_scale")}
        caches = {name: self.integers(shape, stored) for name in ("key_cache", "value_cache")}
        return caches | self.some(**scales), shape

    def attention_decode(self):
        dtype = self.pick(*ACTIVATIONS)
        cache, (pages, page_size, kv_heads, head_dim) = self._cache(dtype, self.draw(size(256, 1)))
        batch, width, heads = self.draw(size(pages)), self.draw(size(7, 1)), kv_heads * self.draw(size(9, 1))
        table = self.some(block_table=self.integers((batch, width), *INDICES, low=0, high=pages - 1))
        options = self.some(
            window=self.draw(size(70, 1)),
            softcap=4.0,
            sinks=self.integers((heads,), *FLOATS),
            alibi_slopes=self.scales((heads,)) / 16,
            return_lse=True,
        )
        return {
            "query": self.integers((batch, *self.pick((), (1,), (3,)), heads, head_dim), dtype),
            "seq_lens": self.integers((batch,), *INDICES, low=0, high=page_size * (width if table else 1)),
            **cache | table | options,
        }

    def write_kv_cache(self, head_dim=None):
        dtype = self.pick(*ACTIVATIONS)
        cache, (pages, page_size, *head) = self._cache(dtype, head_dim or self.draw(size(256, 1)))
        slots = (torch.randperm(pages * page_size + 2, generator=self._generator) - 2)[: self.draw(size(17))]
        rows = {name: self.integers((len(slots), *head), dtype) for name in ("key", "value")}
        return {**rows, **cache, "slots": slots.to(self.pick(*INDICES))}

    def rotate_and_cache(self):
        write = self.write_kv_cache(2 * self.draw(size(128, 1)))
        (tokens, _, head_dim), dtype = write["key"].shape, write["key"].dtype
        cos, sin = self.integers((2, tokens, head_dim), *ACTIVATIONS, low=-1, high=1)
        query = self.integers((tokens, self.draw(size(9, 1)), head_dim), dtype)
        norm = self.some(q_norm=self.scales((head_dim,), dtypes=ACTIVATIONS))
        return {"query": query, "cos": cos, "sin": sin, **write, **norm}

    def add_rms_norm(self):
        residual = self.tokens(*self.sizes()[::2])
        addend = self.pick(None, self.integers(residual.shape, residual.dtype))
        return {"residual": residual, "addend": addend, "weight": self.integers(residual.shape[-1:], *ACTIVATIONS)}

    def silu_mul(self):
        gate = self.tokens(*self.sizes()[::2])
        return {"gate": gate, "up": self.integers(gate.shape, gate.dtype)}


def expanded(draw, tensor):
    """Return the tensor or, sometimes, one slice of it broadcast with a stride of 0."""
    if tensor.ndim == 0 or tensor.numel() == 0 or draw(st.integers(0, 5)) < 5:
        return tensor
    return tensor.narrow(draw(st.integers(0, tensor.ndim - 1)), 0, 1).expand_as(tensor)


def laid_out(draw, tensor, device):
    """Copy a tensor to the device, sometimes with permuted and padded strides and a misaligned start.

    The memory between its elements is poisoned, and an expanded tensor stays expanded.
    """
    if tensor.numel() and 0 in tensor.stride():
        once = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        return laid_out(draw, once.clone(memory_format=torch.contiguous_format), device).expand_as(tensor)
    if draw(st.booleans()):
        return tensor.to(device, copy=True)
    strides, span, start = [0] * tensor.ndim, draw(st.sampled_from([1, 1, 2, 3])), draw(st.sampled_from([0, 1, 4, 16]))
    for dim in draw(st.permutations(range(tensor.ndim)[::-1])):
        strides[dim], span = span, span * max(tensor.shape[dim], 1) + draw(st.sampled_from([0, 0, 1, 16]))
    storage = torch.full((start + span,), torch.nan if tensor.is_floating_point() else 111).to(device, tensor.dtype)
    return storage.as_strided(tensor.shape, strides, start).copy_(tensor)
