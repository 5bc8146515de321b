"""Launches gather_columns.cu."""

from functools import cache

from torch import Tensor

from infiniops.backend import Call, Device, Plan
from infiniops.utils.arithmetic import ceil_div

from ..jit.arguments import copy_bytes, view
from ..jit.kernel import Kernel

_THREADS = 512
_STAGED_BYTES = 64 * 1024


def gather_columns(plan: Plan, call: Call, x: Tensor, order: Tensor) -> Tensor:
    """`x[:, order]`, with zeros for an index out of range."""
    (m, k), size, columns = x.shape, x.element_size(), len(order)
    runs = ceil_div(columns * size, 16)
    out = plan.workspace(x.new_empty((m, 16 * runs // size)))
    staged = copy_bytes(x) == 16 and 0 < k * size <= _STAGED_BYTES
    # A few rows are bound by latency, so each thread takes one run. Many are bound by memory, and share their indices.
    held = 1 if call.rows <= 64 else min(ceil_div(runs, _THREADS), 4)
    rows = min(call.rows // 512 or 1, 4, _STAGED_BYTES // (k * size)) if staged else 1
    if runs:
        kernel = _kernel(call.device, size, rows, held, copy_bytes(order) == 16, rows * k * size * staged)
        parts = ceil_div(runs, held * _THREADS)
        kernel.plan(plan, ceil_div(m, rows) * parts, *view(x), order, out, m, k, columns, parts)
    return out[:, :columns]


@cache
def _kernel(device: Device, size: int, rows: int, held: int, aligned: bool, staged_bytes: int) -> Kernel:
    sizes = {"ROWS": rows, "VECS_PER_THREAD": held, "INDICES": 4 if aligned else 1, "THREADS": _THREADS}
    return Kernel(
        "elementwise/gather_columns",
        device,
        _THREADS,
        staged_bytes,
        Element=f"u{8 * size}",
        STAGED=int(staged_bytes > 0),
        **sizes,
    )
