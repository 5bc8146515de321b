"""How the small-batch kernels share their work among SMs."""

from infiniops.backend import Call, Device, Gemm
from infiniops.utils.arithmetic import ceil_div


def tiles_per_sm(call: Call[Gemm]) -> int:
    """Return how many tiles of 16 outputs each SM has to compute.

    Every block reads all of its tokens from L2. With one or two tokens that is cheap, and many small blocks balance
    best. With more, one block should take all of its SM's outputs.
    """
    return ceil_div(call.problem.n, 16 * call.device.sm_count)


def alone_on_sm(device: Device, shared_bytes: int) -> int:
    """Pad a block's shared memory to more than half of an SM's, which keeps a second block away.

    Under programmatic dependent launch some SMs would otherwise get two blocks of one kernel, and take twice as long.
    """
    return max(shared_bytes, device.shared_memory // 2 + 1024)
