"""Launches gather_columns.cu."""

from functools import cache

from torch import Tensor

from infiniops.backend import Call
from infiniops.device import Device
from infiniops.planning import ceil_div

from .kernel import Kernel, copy_bytes, view

_THREADS = 256
_STAGED_BYTES = 64 * 1024


def gather_columns(call: Call, x: Tensor, order: Tensor) -> Tensor:
    """`x[:, order]`, with zeros for an index out of range."""
    (m, k), size, columns = x.shape, x.element_size(), len(order)
    runs = ceil_div(columns * size, 16)
    out = x.new_empty((m, 16 * runs // size))
    # A few rows are bound by latency, so each thread takes one run. Many are bound by memory, and share their indices.
    few = call.rows <= 32
    parts = ceil_div(runs, _THREADS) if few else 1
    staged = not few and copy_bytes(x) == 16 and 0 < k * size <= _STAGED_BYTES
    rows = min(4, _STAGED_BYTES // (k * size)) if staged and call.rows >= 1024 else 1
    if runs:
        kernel = _kernel(call.device, size, rows, rows * k * size if staged else 0)
        kernel.launch(ceil_div(m, rows) * parts, *view(x), order.data_ptr(), out.data_ptr(), m, k, columns, parts)
    return out[:, :columns]


@cache
def _kernel(device: Device, size: int, rows: int, shared_bytes: int) -> Kernel:
    settings = {"ROWS": rows, "THREADS": _THREADS, "STAGED": int(shared_bytes > 0)}
    return Kernel("gather_columns", device, _THREADS, shared_bytes, Element=f"u{8 * size}", **settings)
