"""Running a table of kernels on PyTorch's number of threads, with no Python between them.

Every thread goes through the steps in order. It claims a step's tasks one at a time, and then waits until all of them
are done. No thread waits for one that has not started, so the result is the same however many of them really run.
"""

import os
import sys
from contextlib import suppress
from ctypes import CFUNCTYPE, addressof, c_char, c_int64, memset
from functools import cache
from threading import Lock
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic

from .compiler import load
from .instructions import pause
from .numba_cache import keep_on_disk
from .targets import Target
from .vectors import I32, I64, Pointer, Value, Variable, builder, call, call_address, loop, repeat_while, when

_LINE = 8
"""The number of integers in a cache line. Each step's counters have one to themselves."""
_SPINS_BEFORE_YIELDING = 2000
"""A thread that has waited this long offers its core, which the awaited thread may need."""

compiler_lock = Lock()
_pool_lock = Lock()  # Numba's fallback thread pool aborts the process if two threads enter it.
_threads_are_lost = False


def run(worker: int, table: int, steps: int, scratch_bytes: int, parallel: bool) -> None:
    """Run the steps of the table at an address. Each thread gets `scratch_bytes`, which is a multiple of 64."""
    threads = torch.get_num_threads() if parallel and not _threads_are_lost else 1
    counter_bytes = 8 * _LINE * steps
    memory = c_char.from_buffer(np.empty(64 + counter_bytes + threads * scratch_bytes, np.uint8).data)
    counters = (addressof(memory) + 63) & -64
    memset(counters, 0, counter_bytes)
    if threads == 1:
        _WORKER(worker)(table, steps, counters, counters + counter_bytes)
        return
    with _pool_lock:
        if numba.get_num_threads() != (wanted := min(threads, numba.config.NUMBA_NUM_THREADS)):
            numba.set_num_threads(wanted)
        _on_threads(wanted, worker, table, steps, counters, counters + counter_bytes, scratch_bytes)
    if torch.get_num_threads() != threads:  # Starting Numba's pool resets the OpenMP runtime that PyTorch shares.
        torch.set_num_threads(threads)


_WORKER = CFUNCTYPE(None, *[c_int64] * 4)


@cache
def compiled_worker(target: Target) -> int:
    return load(_work, 4, target)


def _work(table_address: Value, steps: Value, counters: Value, scratch: Value) -> None:
    table = Pointer.at(table_address, I64)
    kernels = table + 3 * steps
    for step in loop(0, steps):
        first, end, tasks = (table[3 * step + field] for field in range(3))
        claimed = Pointer.at(counters, I64) + _LINE * step
        done, task, spins = claimed + 1, Variable(_increment(claimed)), Variable(0)
        with repeat_while(lambda: task.value < tasks):  # noqa: B023
            for index in loop(first, end):
                call_address(kernels[2 * index], (table + kernels[2 * index + 1]).address, task.value, tasks, scratch)
            _increment(done)
            task.value = _increment(claimed)
        with repeat_while(lambda: Value(builder().load_atomic(done.ir, "acquire", 8)) < tasks):  # noqa: B023
            pause()
            spins.value += 1
            with when(spins.value > _SPINS_BEFORE_YIELDING):
                if sys.platform != "win32":
                    call("sched_yield", I32)


def _increment(counter: Pointer) -> Value:
    """Return the count from before."""
    return Value(builder().atomic_rmw("add", counter.ir, I64(1), "acq_rel"))


@intrinsic
def _call_worker(typing: Any, worker: Any, table: Any, steps: Any, counters: Any, scratch: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [I64] * 4)
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])
        return context.get_dummy_value()

    return numba.none(*[numba.int64] * 5), emit


@keep_on_disk
@numba.njit(parallel=True, nogil=True)
def _on_threads(threads: int, worker: int, table: int, steps: int, counters: int, scratch: int, each: int) -> None:
    for thread in numba.prange(threads):
        _call_worker(worker, table, steps, counters, scratch + np.int64(thread) * each)


def _before_fork() -> None:
    """The locks are taken so that no child inherits half of another thread's compilation."""
    compiler_lock.acquire()
    _pool_lock.acquire()


def _after_fork() -> None:
    _pool_lock.release()
    compiler_lock.release()


def _after_fork_in_child() -> None:
    """Fall back to one thread, because Numba terminates a child that enters its parent's OpenMP pool."""
    global _threads_are_lost
    _after_fork()
    with suppress(ValueError):  # No pool has started.
        _threads_are_lost = numba.threading_layer() == "omp"


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
