"""A float32 parameter on a CPU that is stored in 16 bits, for an LM head or an embedding whose values fit in them.

The model stays an ordinary float32 one. A linear layer and an embedding read the 16 bits, and so do copies. Any other
use may write to the parameter or keep a view of it, and so first turns it into a plain `nn.Parameter`, in place.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

from ..utils.torch_internals import is_transforming
from .linear_16bit import has_16bit_kernel, linear_16bit

_CHUNK = 2**20
"""How many values are compared at once."""
_PROPERTIES = ["shape", "ndim", "nbytes", "layout", "device", "is_cpu", "is_cuda", "is_meta"]
_PROPERTIES += ["requires_grad", "grad", "grad_fn", "is_leaf"]
_METHODS = ["size", "dim", "numel", "__len__", "element_size", "is_floating_point", "is_inference", "get_device"]
_FACTS = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {getattr(Tensor, name) for name in _METHODS}
"""The properties and methods that read no values. `nbytes` and `element_size` tell the memory that is held."""


class NarrowParameter(nn.Parameter):
    """Its tensor is the 16-bit one, so code that passes by `__torch_function__` still finds the right values."""

    dtype = torch.float32

    def __new__(cls, *args: Any, **options: Any) -> Any:
        """Libraries make a parameter's replacement by calling its type. `narrow_parameter` makes a real one."""
        return nn.Parameter(*args, **options)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTS:
            return _call_plainly(func, *args, **kwargs)
        if (reader := _READERS.get(func)) and (result := reader(*args, **kwargs)) is not NotImplemented:
            return result
        for value in (*args, *kwargs.values()):
            for each in value if isinstance(value, list | tuple) else [value]:
                _widen(each)
        result = func(*args, **kwargs)
        # `nn.Parameter(parameter)` insists that the `detach` of a subclass keeps the type.
        return nn.Parameter(result, requires_grad=False) if func is Tensor.detach else result

    def __setattr__(self, name: str, value: Any) -> None:
        """`torch.compile` marks a parameter before it notes the type, which must not change afterwards."""
        if name.startswith("_dynamo"):
            _widen(self)
        object.__setattr__(self, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return narrow_parameter(deepcopy(as_stored(self), memo))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return narrow_parameter, (as_stored(self),)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter in float32, stored as:\n{as_stored(self)!r}"


def narrow_parameter(stored: Tensor) -> nn.Parameter:
    """The float32 parameter with these 16-bit values. Pickles name this function, and may load them to any device."""
    if not stored.is_cpu:
        return nn.Parameter(stored.float(), requires_grad=False)
    parameter = nn.Parameter(stored, requires_grad=False)
    parameter.__class__ = NarrowParameter
    return parameter


def narrow_(parameter: Tensor) -> None:
    """Store a float32 matrix on a CPU in 16 bits, if that changes no value. Nothing else may share its memory."""
    if type(parameter) is not nn.Parameter or parameter.requires_grad or not parameter.is_cpu:
        return
    if parameter.dtype != torch.float32 or parameter.ndim != 2 or not parameter.numel():
        return
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(each.to(dtype).float(), each) for each in parameter.flatten().split(_CHUNK)):
            parameter.data = parameter.to(dtype, memory_format=torch.contiguous_format)
            parameter.__class__ = NarrowParameter
            return


def as_stored(tensor: Tensor) -> Tensor:
    """A `NarrowParameter`'s 16 bits, to be read only. Any other tensor is returned as it is."""
    return _call_plainly(Tensor.detach, tensor) if type(tensor) is NarrowParameter else tensor


def _call_plainly(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`nn.Parameter`'s own handler runs a function as it would for plain tensors."""
    return nn.Parameter.__torch_function__(func, (), args, kwargs)


def _widen(parameter: Any) -> None:
    if type(parameter) is NarrowParameter:
        # The new tensor outlives the caller's modes, such as a compiler's fake tensors.
        with _disable_current_modes(), torch._C._DisableFuncTorch(), torch.inference_mode(parameter.is_inference()):
            _call_plainly(setattr, parameter, "data", as_stored(parameter).float())
        parameter.__class__ = nn.Parameter  # type: ignore[assignment]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """PyTorch keeps the calls that need a derivative, a cast or a transform, and those that it has to refuse."""
    if torch.is_autocast_enabled("cpu") or is_transforming():
        return NotImplemented
    stored = as_stored(weight)
    if stored is weight or stored.itemsize != 2 or not has_16bit_kernel(stored):  # A thread may have widened it.
        return NotImplemented
    if not all(_is_plain_float32(each) for each in (input, bias) if each is not None):
        return NotImplemented
    if input.shape[-1:] != stored.shape[1:] or (bias is not None and bias.shape != stored.shape[:1]):
        return NotImplemented
    return linear_16bit(input, stored, bias)


def _is_plain_float32(tensor: Tensor) -> bool:
    """Whether it is an ordinary float32 tensor on a CPU, through which no derivative has to pass."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.is_cpu, tensor.layout, tensor.dtype) == (True, torch.strided, torch.float32)
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and unpack_dual(tensor).tangent is None
    )


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`max_norm` rescales the rows in place."""
    if max_norm is not None or type(weight) is not NarrowParameter:
        return NotImplemented
    return functional.embedding(input, as_stored(weight), padding_idx, None, *args, **kwargs).float()


def _conversion(func: Callable[..., Tensor]) -> Callable[..., Any]:
    """Handle a method that returns either its tensor or a copy. An empty tensor shows which."""

    def convert(parameter: Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(parameter) is not NarrowParameter:
            return NotImplemented
        probe = _without_values(parameter)
        return (
            parameter if func(probe, *args, **kwargs) is probe else func(as_stored(parameter).float(), *args, **kwargs)
        )

    return convert


def _without_values(parameter: Tensor) -> Tensor:
    return as_stored(parameter).new_empty(0, 0, dtype=torch.float32)


def _stay_frozen(parameter: Tensor, requires_grad: bool = True) -> Any:
    return NotImplemented if requires_grad else parameter


_READERS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    **{func: _conversion(func) for func in (Tensor.to, Tensor.cpu, Tensor.float, Tensor.clone)},
    Tensor.new_zeros: lambda parameter, *args, **kwargs: _without_values(parameter).new_zeros(*args, **kwargs),
    Tensor.requires_grad_: _stay_frozen,
    Tensor.requires_grad.__set__: _stay_frozen,  # type: ignore[attr-defined]
    # `Module.to` ends with these two, even if it has nothing to convert.
    torch._has_compatible_shallow_copy_type: lambda old, new: old is new or NotImplemented,
    Tensor.data.__set__: lambda old, new: None if old is new else NotImplemented,  # type: ignore[attr-defined]
}
"""The functions that can leave a parameter in 16 bits. Each handler returns `NotImplemented` where it cannot."""

torch.serialization.add_safe_globals([narrow_parameter])
