"""Building a Triton kernel, and launching it from a plan without Triton's own argument binding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from infiniops.backend import Device, Plan
from infiniops.utils.torch_internals import current_gpu, current_stream

from .cache import ours


class Kernel:
    """Decorates a `triton.jit` function that the host launches."""

    def __init__(self, function: Any) -> None:
        self._function = function
        # Where two threads compile at once, Triton keeps one result and unloads the other, which a graph may hold.
        self._compiled: set[object] = set()

    def plan(self, plan: Plan, programs: int | tuple[int, int], *args: Any, **settings: Any) -> None:
        """Add a launch to a plan. `settings` are the trailing constexprs and the compiler's options."""
        grid = (programs, 1, 1) if isinstance(programs, int) else (*programs, 1)
        slots = [slot for slot, arg in enumerate(args) if isinstance(arg, Tensor)]
        settings["enable_fp_fusion"] = True  # Triton's default changes in 3.10, and the results' last bits with it.
        with _using_our_cache():
            compiled = self._function.run(*args, grid=grid, warmup=True, **settings)
            if compiled is None:  # The interpreter builds nothing, and takes tensors in place of addresses.
                plan.cacheable = False
                plan.launch((), lambda addresses: self._function[grid](*args, **settings))
                return
            self._compiled.add(compiled)
            launcher = compiled[grid]
        constexprs = [settings[name] for name in self._function.arg_names[len(args) :]]
        values = [None if isinstance(arg, Tensor) else arg for arg in args] + constexprs
        plan.launch([args[slot] for slot in slots], partial(_launch, launcher, values, slots))


def _launch(launcher: Callable[..., None], values: list[Any], slots: list[int], addresses: Sequence[int]) -> None:
    values = values[:]
    for slot, address in zip(slots, addresses):  # noqa: B905 (the check would cost host time)
        values[slot] = address
    launcher(*values, stream=current_stream(current_gpu()))


def dependent_launch(device: Device) -> dict[str, bool]:
    """The settings of a kernel that begins with `wait_for_previous(PDL)`.

    From sm_90 on it takes programmatic dependent launch, and so starts while the kernel before it still runs.
    """
    return {"PDL": True, "launch_pdl": True} if device.has_clusters else {"PDL": False}


@triton.jit
def wait_for_previous(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


def start_driver() -> None:
    """Initialize Triton's driver. That builds a module with the system's C compiler, and raises if there is none."""
    with _using_our_cache():
        triton.runtime.driver.active  # noqa: B018 (the first access builds it)


@contextmanager
def _using_our_cache() -> Iterator[None]:
    token = ours.set(True)
    try:
        yield
    finally:
        ours.reset(token)
