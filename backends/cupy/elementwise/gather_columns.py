"""The launcher of gather_columns.cu: the column gather for act-order weights."""

from functools import cache

from torch import Tensor

from infiniops.backend import Call, Device, Plan
from infiniops.utils.arithmetic import ceil_div

from ..jit.arguments import copy_bytes, view
from ..jit.kernel import Kernel

_THREADS = 512
_STAGED_BYTES = 64 * 1024


def gather_columns(plan: Plan, call: Call, x: Tensor, order: Tensor) -> Tensor:
    """Plan `x[:, order]`, with zeros for an index out of range, and return the workspace that will hold it."""
    (m, k), size, columns = x.shape, x.element_size(), len(order)
    vectors = ceil_div(columns * size, 16)
    out = plan.workspace(x.new_empty((m, 16 * vectors // size)))
    staged = copy_bytes(x) == 16 and 0 < k * size <= _STAGED_BYTES
    # A few rows are latency-bound, so each thread takes one vector. Many rows are memory-bound, so a block takes
    # several and reads their indices once.
    vecs_per_thread = 1 if call.rows <= 64 else min(ceil_div(vectors, _THREADS), 4)
    rows = min(call.rows // 512 or 1, 4, _STAGED_BYTES // (k * size)) if staged else 1
    if vectors:
        kernel = _kernel(call.device, size, rows, vecs_per_thread, copy_bytes(order) == 16, rows * k * size * staged)
        column_blocks = ceil_div(vectors, vecs_per_thread * _THREADS)
        kernel.plan(plan, ceil_div(m, rows) * column_blocks, *view(x), order, out, m, k, columns, column_blocks)
    return out[:, :columns]


@cache
def _kernel(device: Device, size: int, rows: int, vecs_per_thread: int, aligned: bool, staged_bytes: int) -> Kernel:
    sizes = {"ROWS": rows, "VECS_PER_THREAD": vecs_per_thread, "INDICES": 4 if aligned else 1, "THREADS": _THREADS}
    return Kernel(
        "elementwise/gather_columns",
        device,
        _THREADS,
        staged_bytes,
        Element=f"u{8 * size}",
        STAGED=int(staged_bytes > 0),
        **sizes,
    )
