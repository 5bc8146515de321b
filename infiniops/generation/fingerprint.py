"""What a recording of a model depends on. It is replayed only while all of this is unchanged."""

import weakref
from operator import attrgetter
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..runtime.dispatch import forced_backend
from .foreign_code import functions_of, hooks_of

_PLAIN = {bool, int, float, str, type(None), torch.dtype, FunctionType}
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}


def identity(model: Any) -> list[Any]:
    """The kernels chosen, the code, where the weights lie, and each module's settings. Each `generate` waits for this.

    The weights' values are not part of it, as a replay reads them anew.
    """
    modules, configs = _modules_of(model), dict[int, Any]()
    values = [own[name] for own in map(vars, modules) for name in own if name not in _BOOKKEEPING]
    settings = [value if type(value) in _PLAIN else _snapshot(value, configs) for value in values]
    tensors = [tensor for each in modules for kind in (each._parameters, each._buffers) for tensor in kind.values()]
    places = [tensor is None for tensor in tensors], _places([tensor for tensor in tensors if tensor is not None])
    children = [id(child) for each in modules for child in each._modules.values()]
    kinds = list(map(type, modules))
    code = (kinds, functions_of(kinds), list(hooks_of(modules)))
    kernels = (forced_backend(), torch.backends.cuda.matmul.fp32_precision)
    return [kernels, code, children, settings, places, configs]


def _snapshot(value: Any, configs: dict[int, Any]) -> Any:
    """Containers and configs by their contents, which can change in place. A config goes to `configs`, once."""
    if id(value) in configs:
        return id(value)
    if isinstance(value, dict):
        return [(key, each if type(each) in _PLAIN else _snapshot(each, configs)) for key, each in value.items()]
    if isinstance(value, (list, tuple, set)):
        return [each if type(each) in _PLAIN else _snapshot(each, configs) for each in value]
    if isinstance(value, PreTrainedConfig):
        configs[id(value)] = None
        configs[id(value)] = _snapshot(vars(value), configs)
        return id(value)
    if isinstance(value, Tensor):
        return _places([value])
    if isinstance(value, np.ndarray):
        return value.tobytes()
    try:  # An id would not do, as a new value may get the address of an old one.
        return weakref.ref(value)
    except TypeError:
        return value


def _places(tensors: list[Tensor]) -> list[list[Any]]:
    facts: tuple[Any, ...] = (type, Tensor.data_ptr, attrgetter("dtype"), Tensor.numel, Tensor.stride)
    return [list(map(fact, tensors)) for fact in facts]


def _modules_of(model: nn.Module) -> list[nn.Module]:
    """As `model.modules()`, which takes five times as long because it builds their names."""
    modules, seen = [model], {id(model), id(None)}
    for module in modules:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)  # type: ignore[arg-type]
    return modules
