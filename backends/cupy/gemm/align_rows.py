"""The launcher of align_rows.cu, which makes an aligned copy of an operand that TMA or cp.async cannot read."""

from math import gcd

from torch import Tensor

from infiniops.backend import Device, Plan
from infiniops.utils.arithmetic import ceil_div, strides

from ..jit.kernel import cached_kernel

_THREADS = 256


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether each row is contiguous and starts on a 16-byte boundary, as TMA requires."""
    return tensor.stride(-1) == 1 and _row_alignment(tensor) == 16


def with_aligned_rows(plan: Plan, device: Device, tensor: Tensor, buffer: Tensor | None = None) -> Tensor:
    """Return the tensor if its rows are aligned, or else plan an aligned copy and return that.

    The tensor is a matrix or a batch of matrices, and is not empty. The copy goes to `buffer`, or to a new workspace.
    """
    if has_aligned_rows(tensor):
        return tensor
    (matrices, rows, k), (*outer, inner), size = (1, *tensor.shape)[-3:], strides(tensor, 3), tensor.itemsize
    word_bytes = gcd(_row_alignment(tensor), k * size, 8) if inner == 1 else size
    vec_bytes = _vector_bytes(tensor)
    vectors = ceil_div(k * size, vec_bytes)
    copy = aligned_buffer(plan, tensor) if buffer is None else buffer[..., :rows, :]
    settings = {"THREADS": _THREADS, "TRANSPOSED": outer[1] == 1, "VEC_BYTES": vec_bytes}
    cached_kernel("gemm/align_rows", device, _THREADS, Word=f"u{8 * word_bytes}", **settings).plan(
        plan,
        ceil_div(matrices * rows * vectors, _THREADS),
        tensor,
        *(each * size // word_bytes for each in outer),
        inner,
        copy,
        *(matrices, rows, k * size // word_bytes, vectors),
    )
    return copy[..., :k]


def aligned_buffer(plan: Plan, tensor: Tensor) -> Tensor:
    """Declare a workspace for the aligned copy of this tensor, or of one like it with fewer rows."""
    vec_size = _vector_bytes(tensor) // tensor.itemsize
    return plan.workspace(tensor.new_empty((*tensor.shape[:-1], vec_size * ceil_div(tensor.shape[-1], vec_size))))


def _vector_bytes(tensor: Tensor) -> int:
    """In a transposed copy adjacent threads write to different rows, so each writes a whole 32-byte sector."""
    return 32 if tensor.stride(-2) == 1 else 16


def _row_alignment(tensor: Tensor) -> int:
    return gcd(16, tensor.data_ptr(), *(tensor.itemsize * each for each in tensor.stride()[:-1]))
