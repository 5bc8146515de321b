"""The rotary position embedding (RoPE) of one head, with the optional QK norm before it."""

import triton
import triton.language as tl


@triton.jit
def load_head(head: tl.tensor, stride: tl.tensor, d: tl.tensor, head_dim: tl.tensor) -> tl.tensor:
    """Load the columns `d` as float32, with zeros past the head's end."""
    return tl.load(head + d * stride, mask=d < head_dim, other=0.0).to(tl.float32)


@triton.jit
def rotate(
    head: tl.tensor,
    stride: tl.tensor,
    norm: tl.tensor,
    norm_stride: tl.tensor,
    angles: tl.tuple,
    eps: tl.tensor,
    d: tl.tensor,
    head_dim: tl.tensor,
) -> tl.tensor:
    """Return the rotated head in its own dtype. `angles` are the token's cosines and sines.

    Each column pairs with the one half a head away. Loading that partner again is simpler than a shuffle.
    """
    half = head_dim // 2
    across = tl.where(d < half, d + half, tl.where(d < head_dim, d - half, d))
    x, partner = load_head(head, stride, d, head_dim), load_head(head, stride, across, head_dim)
    if norm is not None:
        inv_rms = tl.rsqrt(tl.sum(x * x) / head_dim + eps)
        x *= inv_rms * load_head(norm, norm_stride, d, head_dim)
        partner *= inv_rms * load_head(norm, norm_stride, across, head_dim)
    rotated = x * angles[0] + tl.where(d < half, -partner, partner) * angles[1]
    return tl.where(d < head_dim, rotated, 0.0).to(head.dtype.element_ty)
