"""The online softmax. Logits are in base 2, which is the base of the GPU's exponential.

A row's state over some keys is `(acc, row_max, row_sum)`. `acc` and `row_sum` are the sums of the values and of 1, each
weighted by `2 ** (logit - row_max)`, and `row_max` is near the highest logit.
"""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(-3.4e38)
"""`row_max` starts finite, as a row that has seen no key subtracts it from itself, and -inf would give NaN."""


@triton.jit
def advance(
    logits: tl.tensor, unit: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, DTYPE: tl.constexpr
) -> tl.tuple:
    """Return a tile's weights, the factor by which `acc` decays, and the new `row_max` and `row_sum`.

    `logits` count in a positive `unit`, which costs nothing here: its product fuses with the subtraction.
    """
    tile_max = tl.max(logits, 1, keep_dims=True) * unit
    if tl.float16 == DTYPE:  # The weights go up to 2^7, which keeps more of them out of float16's subnormals.
        tile_max -= 7
    new_max = tl.maximum(row_max, tile_max)
    weights, decay = tl.exp2(logits * unit - new_max), tl.exp2(row_max - new_max)
    return weights, decay, new_max, row_sum * decay + tl.sum(weights, 1, keep_dims=True)


@triton.jit
def add_sink(state: tl.tuple, sink: tl.tensor) -> tl.tuple:
    acc, row_max, row_sum = state
    new_max = tl.maximum(row_max, sink)
    decay = tl.exp2(row_max - new_max)
    return acc * decay, new_max, row_sum * decay + tl.exp2(sink - new_max)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Compute tanh to about 6 digits, where the hardware instruction gives 3.

    Near 0 the quotient would lose digits to cancellation, so a Taylor series is used there.
    """
    square, decay = x * x, tl.exp(-2 * tl.abs(x))
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - 17 / 315 * square)))
    return tl.where(tl.abs(x) < 0.25, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))
