"""Declaring an operator, and the path from its custom op to a backend."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backend import PLAIN, Call, Implementation, Plan
from ..backend.plan import without_plan_cache
from ..device import describe_device
from ..utils.arithmetic import next_power_of_two
from ..utils.torch_internals import current_gpu
from .catalog import OPERATORS as OPERATORS
from .dispatch import choose, forced_backend, is_served
from .library import define, forbid_backward
from .operands import FusedOperands, Operands
from .plan_cache import Parameters, Result, with_plan_cache
from .planner import Uncacheable, plan_in_progress

_operators: dict[Any, "Operator"] = {}
_describing: ContextVar[bool] = ContextVar("describing", default=False)


def operator(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Declare a public operator: it joins `OPERATORS`, and gets a plan cache.

    The function checks its arguments and calls an `Operator`. It may make views and copies, but whatever it writes with
    PyTorch's own operators must go through `to_be_written`, or a cached plan would leave the write out.
    """
    OPERATORS[function.__name__] = declared = with_plan_cache(function)
    return declared


class Operator:
    """Registers `torch.ops.infiniops.<name>` and, where there is one result, its `.out` overload.

    The `optional` parameters have defaults and come last, after `out` too, so adding one breaks no caller.
    """

    def __init__(
        self, name: str, operands: Callable[..., Operands], parameters: str, results: int = 1, optional: str = ""
    ) -> None:
        self.name, self._operands = name.partition(".")[0], operands
        returns, optional = ", ".join(["Tensor"] * results), optional and f", {optional}"
        self._out_place = parameters.count(",") + 1
        # The custom ops have plan caches of their own, for compiled graphs and for calls that convert an argument.
        self._default = define(f"{name}({parameters}{optional}) -> ({returns})", with_plan_cache(self._run), self._fake)
        _operators[self._default] = self
        if "!" in parameters:  # PyTorch takes no backward for one that mutates, so it is called under `no_grad`.
            return
        forbid_backward(self._default, self.name)
        if results == 1:
            schema = f"{name}.out({parameters}, Tensor(a!) out{optional}) -> ()"
            self._out = define(schema, with_plan_cache(self._run_into), lambda *args: None)

    def __call__(self, *args: Any) -> Any:
        return self._default(*args)

    def result(self, *args: Any, shape: tuple[int, ...], flat: tuple[int, ...], out: Tensor | None) -> Tensor:
        """Run an operator whose result backends see with the shape `flat` and users with `shape`."""
        if out is not None and _can_write_directly(out, args):
            self._out(*args[: self._out_place], out if shape == flat else out.view(flat), *args[self._out_place :])
            torch.autograd.graph.increment_version(out)
            return out
        result: Tensor = self._default(*args)
        result = result if shape == flat else result.view(shape)
        return fill(out, result)

    def prepare(self, *args: Any) -> tuple[Call, Operands]:
        """What a backend would be given for these arguments."""
        operands = self._operands(*args)
        return self._describe(operands)[1], operands

    def _fake(self, *args: Any) -> Any:
        return _as_returned(self._operands(*args).allocate())

    def _run(self, *args: Any) -> Any:
        operands = self._operands(*args)
        if unfused := self._unfused(operands):
            return _as_returned(unfused())
        outputs = operands.allocate()
        self._launch(operands, outputs)
        return _as_returned(outputs)

    def _run_into(self, *args: Any) -> None:
        place = self._out_place
        self._launch(self._operands(*args[:place], *args[place + 1 :]), (args[place],))

    def _launch(self, operands: Operands, outputs: tuple[Tensor, ...]) -> None:
        first, call = self._describe(operands)
        if _describing.get():
            raise _Described(call)
        if (plan := plan_in_progress.get()) is not None:
            _add_to_plan(plan, call, first, operands, outputs)
            return
        launch = _bind(call, first, operands, outputs)
        if first.is_cpu:
            operands.check_indices()
        if first.is_cuda and first.get_device() != current_gpu():
            with torch.cuda.device(first.device):
                launch()
        else:
            launch()

    def _unfused(self, operands: Operands) -> Callable[[], tuple[Tensor, ...]] | None:
        """What runs in place of a fused operator that no backend serves."""
        if isinstance(operands, FusedOperands) and not is_served(self._describe(operands)[1], forced_backend()):
            return operands.run_unfused
        return None

    def _describe(self, operands: Operands) -> tuple[Tensor, Call]:
        first, problem, layout = operands.describe()
        rows = next_power_of_two(first.shape[0])
        return first, Call(
            self.name, describe_device(first.device), first.dtype, rows, problem, layout, operands.options()
        )


def bind_call(overload: Any, args: Sequence[Any], outputs: tuple[Tensor, ...]) -> Callable[[], None] | None:
    """If `overload` is one of ours, the launch that repeats a call of it into `outputs`, with no check or choice."""
    if (operator := _operators.get(overload)) is None:
        return None
    operands = operator._operands(*args)
    if unfused := operator._unfused(operands):
        return partial(_copy_results, unfused, outputs)
    first, call = operator._describe(operands)
    return _bind(call, first, operands, outputs)


def fill(out: Tensor | None, result: Tensor) -> Tensor:
    """The result, in `out` if there is one."""
    return result if out is None else to_be_written(out).copy_(result)


def to_be_written(target: Tensor) -> Tensor:
    """Every tensor that an operator writes with PyTorch's own operators passes through here."""
    if torch.compiler.is_dynamo_compiling():
        from .compiled_views import follow_offset

        follow_offset(target)
    elif plan_in_progress.get() is not None:
        raise Uncacheable
    return target


def describe_call(make_call: Callable[[], object]) -> Call:
    """The `Call` of the first operator that `make_call` reaches, which is stopped before it runs."""
    token = _describing.set(True)
    try:
        with without_plan_cache():
            make_call()
    except _Described as described:
        call: Call = described.args[0]
        return call
    finally:
        _describing.reset(token)
    raise TypeError("explain: expected an InfiniOps operator or layer, with tensors on a real device")


class _Described(Exception):
    pass


def _bind(call: Call, first: Tensor, operands: Operands, outputs: tuple[Tensor, ...]) -> Callable[[], None]:
    implementation = choose(call, forced_backend()).implementation
    if _is_empty(first, outputs):
        return lambda: None
    run = implementation.run or partial(_plan_and_launch, implementation)
    if _needs_plain_copy(call, implementation):
        return lambda: run(call, operands.unpacked(), *outputs)
    return operands.without_kernels() or partial(run, call, operands, *outputs)


def _copy_results(run: Callable[[], tuple[Tensor, ...]], outputs: tuple[Tensor, ...]) -> None:
    for output, result in zip(outputs, run(), strict=True):
        output.copy_(result)


def _plan_and_launch(implementation: Implementation, *args: Any) -> None:
    assert implementation.plan is not None
    implementation.plan(plan := Plan(), *args)
    plan.run()


def _add_to_plan(plan: Plan, call: Call, first: Tensor, operands: Operands, outputs: tuple[Tensor, ...]) -> None:
    implementation = choose(call, forced_backend()).implementation
    if implementation.plan is None or _needs_plain_copy(call, implementation) or operands.without_kernels():
        raise Uncacheable
    plan.workspaces += outputs
    if not _is_empty(first, outputs):
        implementation.plan(plan, call, operands, *outputs)


def _is_empty(first: Tensor, outputs: tuple[Tensor, ...]) -> bool:
    return not (outputs[-1] if outputs else first).numel()


def _needs_plain_copy(call: Call, implementation: Implementation) -> bool:
    return call.layout != PLAIN and call.layout not in implementation.layouts


def _as_returned(outputs: tuple[Tensor, ...]) -> Any:
    return outputs[0] if len(outputs) == 1 else outputs or None


def _can_write_directly(out: Tensor, args: tuple[Any, ...]) -> bool:
    if torch.compiler.is_compiling() or not out.is_contiguous():
        return False
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (out, *tensors)):
        return False
    storage = out.untyped_storage()
    return all(tensor.untyped_storage() is not storage for tensor in tensors)
