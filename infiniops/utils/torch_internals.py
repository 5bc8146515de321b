"""The private PyTorch functions that save host time in each call.

Each has a slower public stand-in, or one that turns the plan cache off, so a PyTorch without it still works.
"""

from collections.abc import Callable
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import torch


def _private(path: str, stand_in: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return attrgetter(path)(torch)  # type: ignore[no-any-return]
    except AttributeError:
        return stand_in


current_gpu = _private("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _private("_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
allocate_bytes = _private(
    "_C._cuda_cudaCachingAllocator_raw_alloc",
    lambda size, stream: torch.cuda.caching_allocator_alloc(size, stream=stream),
)
# Inductor's generated code allocates this way, which skips the dispatcher.
empty_on_current_gpu = _private(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)

count_dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 1)
is_tracing = _private("_C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
is_transforming = _private("_C._are_functorch_transforms_active", lambda: True)
is_profiling = _private("_C._autograd._profiler_enabled", lambda: True)

function_modes = _private("overrides._get_current_function_mode_stack", list)
without_top_function_mode = _private("overrides._pop_mode_temporarily", nullcontext)


def has_only_a_default_device() -> bool:
    """Whether the only torch function mode is that of `torch.set_default_device` or `with torch.device(...)`."""
    can_leave_it = without_top_function_mode is not nullcontext
    return can_leave_it and [type(mode).__name__ for mode in function_modes()] == ["DeviceContext"]
