"""Finding a token's head in a paged cache, or its scale."""

import triton
import triton.language as tl


@triton.jit
def locate(tensor: tl.tensor, stride: tl.tuple, slots: tl.tuple) -> tl.tensor:
    page, offset, kv_head = slots
    return tensor + page * stride[0] + offset * stride[1] + kv_head * stride[2]
