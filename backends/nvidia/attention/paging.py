"""Addressing in a paged KV cache, or in its scales."""

import triton
import triton.language as tl


@triton.jit
def locate(tensor: tl.tensor, stride: tl.tuple, slots: tl.tuple) -> tl.tensor:
    """Return the pointers to the heads at `slots`, which is `(page, offset, kv_head)`."""
    page, offset, kv_head = slots
    return tensor + page * stride[0] + offset * stride[1] + kv_head * stride[2]
