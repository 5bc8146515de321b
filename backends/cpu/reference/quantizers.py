"""The definition of the quantizers."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from infiniops.backend import (
    Call,
)
from infiniops.formats.block_scales import BLOCK, spread
from infiniops.formats.casts import LARGEST_CODE, SMALLEST_SCALE, saturate
from infiniops.ops.quantize import Quantize


def quantize(call: Call, operands: Quantize, q: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> None:
    x, (m, k) = operands.x.float(), q.shape
    if operands.scale is not None:
        scale.copy_(operands.scale.view_as(scale))
    else:
        groups = pad(x, (0, -k % BLOCK)).reshape(m, -1, BLOCK) if operands.block else pad(x, (0, 1))
        above, below = groups.amax(dim=-1).clamp(min=0), (-groups).amax(dim=-1).clamp(min=0)
        # A GPU divides by a number through its reciprocal, which rounds twice; by a tensor, it divides.
        steps = torch.full_like(scale, LARGEST_CODE[q.dtype] if zero_point is None else 255)
        found = torch.maximum(above, below) / steps if zero_point is None else above / steps + below / steps
        scale.copy_(found.clamp(min=SMALLEST_SCALE))
        if zero_point is not None:
            zero_point.copy_(saturate((below / scale).round() - 128, torch.int8))
    x_steps = x / (spread(scale, k) if operands.block else scale[:, None])
    q.copy_(saturate(x_steps if zero_point is None else x_steps.round() + zero_point[:, None], q.dtype))
    if operands.scale is not None and q.dtype == torch.int8:
        scale.masked_fill_(x.isnan().any(dim=1), torch.nan)
