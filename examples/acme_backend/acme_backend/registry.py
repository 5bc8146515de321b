"""One operator and one weight layout. Plain PyTorch stands in for a vendor's kernel, and is slower than `cpu`."""

import torch
from torch import Tensor

from infiniops import W4Weight
from infiniops.backend import ACT_ORDER, INT8_ACTIVATIONS, PLAIN, TUNED, Call, Implementation, Layout, Registry
from infiniops.ops.linear_w4 import LinearW4A16
from infiniops_backends.cpu.reference import quantize


def transpose(weight: W4Weight) -> tuple[Tensor, Tensor, Tensor]:
    """Pack the plain layout as codes [K / 8, N], with scales and zeros [groups, N]. Transposing again unpacks it."""
    return weight.codes.T, weight.scales.T, weight.zeros.T


K_MAJOR = Layout("acme_k_major", pack=transpose, unpack=transpose)


def linear_w4(call: Call, operands: LinearW4A16, out: Tensor) -> None:
    # `tokens` permutes the input for an act-order weight. For W4A8 it also quantizes it, here with the reference.
    (x, token_scales), weight = operands.tokens(call, quantize), operands.weight.stored
    words, scales, zeros = transpose(weight) if weight.layout == PLAIN else (weight.codes, weight.scales, weight.zeros)

    column = torch.arange(weight.shape[1], dtype=torch.int32, device=out.device)
    codes, group = words[column // 8] >> 4 * (column[:, None] % 8) & 15, column // weight.group_width
    sums = x.float() @ ((codes - zeros[group]) * scales[group])

    if token_scales is not None:
        sums *= token_scales[:, None]
    out.copy_(sums if operands.bias is None else sums + operands.bias)


LINEAR_W4 = Implementation(
    linear_w4,
    rank=lambda call: TUNED,
    layouts=(K_MAJOR.name, PLAIN),
    options=ACT_ORDER | INT8_ACTIVATIONS,  # A call with any other option goes to the next backend.
)
REGISTRY = Registry({"linear_w4": LINEAR_W4}, layouts=(K_MAJOR,))
