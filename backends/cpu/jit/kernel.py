"""Declaring a kernel, and adding its launch to a plan."""

from collections.abc import Callable, Iterator
from ctypes import c_float, c_int32
from functools import cache
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor

from infiniops.backend import Call, Plan

from . import amx
from .compiler import load
from .program import Invocation, Program
from .targets import TARGETS, Target
from .threads import compiled_worker, compiler_lock
from .vectors import F32, I8, I32, I64, Operand, Pointer, Value, loop
from .views import View, describe

_TASK_WORK = 2**14
"""A task handles at least this many elements. Fewer would not pay for handing them to another thread."""
_TASKS_PER_THREAD, _SHARED_TASK_WORK = 8, 2**20
"""A thread's share is split further into tasks this large, so that a delayed thread leaves some to the others."""


class Task:
    """One thread's part in a launch."""

    def __init__(self, index: Value, count: Value, scratch: Value, buffer_bytes: Value) -> None:
        self._index, self._count, self._buffer_bytes = index, count, buffer_bytes
        self._scratch, self.buffers = Pointer.at(scratch, I8), 0

    def bounds(self, units: Operand) -> tuple[Value, Value]:
        """The start and the end of this task's share of the launch's units of work."""
        return self._index * units // self._count, (self._index + 1) * units // self._count

    def share(self, units: Operand) -> Iterator[Value]:
        return loop(*self.bounds(units))

    def takes(self, unit: Value) -> Value:
        """Whether a unit is this task's, where the tasks take turns. That suits units of uneven sizes."""
        return (unit % self._count).equals(self._index)

    def buffer(self) -> Pointer:
        """Scratch memory for the launch's `buffer` floats, rounded up to whole vectors."""
        self.buffers += 1
        return (self._scratch + self._buffer_bytes * (self.buffers - 1)).view(F32)


class Kernel:
    """Decorates `function(task, *parameters, **constants)`, which is compiled once for each set of constants.

    A parameter that is annotated as a `View` takes a tensor or None. Any other takes an int or a float.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        parameters = [*signature(function).parameters.values()][1:]
        self._is_view = [each.annotation is View for each in parameters if each.kind is not Parameter.KEYWORD_ONLY]
        self._compiled = cache(self._compile)

    def __call__(
        self, plan: Plan, call: Call, *arguments: Any, units: int, work: int, buffer: int = 0, **constants: Any
    ) -> None:
        """Add a launch to the plan. Its `work`, in elements, can be split in up to `units` parts."""
        target, buffer_bytes = target_of(call), 64 * (buffer // 16 + 1)
        integers, tensors, pointers = [buffer_bytes], list[Tensor](), {}
        with compiler_lock:
            address, buffers = self._compiled(target, tuple(type(each) is float for each in arguments), **constants)
            worker = compiled_worker(target)
            for argument, is_view in zip(arguments, self._is_view, strict=True):
                if isinstance(argument, Tensor):
                    pointers[len(integers)] = len(tensors), 0
                    tensors.append(argument)
                integers += describe(argument, target) if is_view else [_as_integer(argument)]
        threads = torch.get_num_threads()
        shares = min(max(work // (threads * _SHARED_TASK_WORK), 1), _TASKS_PER_THREAD)
        tasks = max(min(units, work // _TASK_WORK, threads * shares if threads > 1 else 1), 1)
        plan.launch(tensors, Program([Invocation(address, integers, pointers, tasks, buffers * buffer_bytes)], worker))

    def _compile(self, target: Target, is_float: tuple[bool, ...], **constants: Any) -> tuple[int, int]:
        """Return the kernel's address, and the number of buffers that a task takes."""
        tasks = []

        def body(block: Value, index: Value, count: Value, scratch: Value) -> None:
            integers = (Pointer.at(block, I64)[place] for place in range(2**16))
            tasks.append(Task(index, count, scratch, next(integers)))
            arguments = [
                View(integers) if view else next(integers).to(I32).view(F32) if real else next(integers)
                for view, real in zip(self._is_view, is_float, strict=True)
            ]
            self._function(tasks[0], *arguments, **constants)

        return load(body, 4, target), tasks[0].buffers


def target_of(call: Call) -> Target:
    name = call.device.instruction_set
    return TARGETS["avx512_vnni" if name == "amx" and not amx.is_granted() else name]


def _as_integer(number: float) -> int:
    """A float travels as the bits of its float32."""
    return c_int32.from_buffer(c_float(number)).value if type(number) is float else int(number)
