"""The measure of a weight's size by which the small-batch kernels choose their tilings."""

from infiniops.backend import Call, Gemm
from infiniops.utils.arithmetic import ceil_div


def tiles_per_sm(call: Call[Gemm]) -> int:
    """Return how many tiles of 16 outputs each SM has to compute.

    Every block reads all of its tokens from L2. With one or two tokens that is cheap, and many small blocks balance
    best. With more, one block should take all of its SM's outputs.
    """
    return ceil_div(call.problem.n, 16 * call.device.sm_count)
