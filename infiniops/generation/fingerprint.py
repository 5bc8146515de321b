"""A model's fingerprint: all that a recorded step depends on. A step is replayed only while this is unchanged."""

import weakref
from operator import attrgetter
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..nn.narrow_parameter import as_stored
from ..runtime.dispatch import forced_backend
from .foreign_code import functions_of, hooks_of

_PLAIN = {bool, int, float, str, type(None), torch.dtype, FunctionType}
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}


def fingerprint(model: Any) -> list[Any]:
    """Collect the choice of kernels, the code, the tensors' addresses and each module's settings.

    The weights' values are left out, because a replay reads them anew. Every `generate` call waits for this function,
    so it has to be fast.
    """
    modules, configs = _modules_of(model), dict[int, Any]()
    values = [own[name] for own in map(vars, modules) for name in own if name not in _BOOKKEEPING]
    settings = [value if type(value) in _PLAIN else _snapshot(value, configs) for value in values]
    tensors = [tensor for each in modules for kind in (each._parameters, each._buffers) for tensor in kind.values()]
    layouts = [tensor is None for tensor in tensors], _layouts([tensor for tensor in tensors if tensor is not None])
    children = [id(child) for each in modules for child in each._modules.values()]
    kinds = list(map(type, modules))
    code = (kinds, functions_of(kinds), list(hooks_of(modules)))
    kernels = (forced_backend(), torch.backends.cuda.matmul.fp32_precision)
    return [kernels, code, children, settings, layouts, configs]


def _snapshot(value: Any, configs: dict[int, Any]) -> Any:
    """Record containers and configs by their contents, which can change in place. A config goes to `configs` once."""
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
        return _layouts([value])
    if isinstance(value, np.ndarray):
        return value.tobytes()
    try:  # An id would not do, as a new value may get the address of an old one.
        return weakref.ref(value)
    except TypeError:
        return value


def _layouts(tensors: list[Tensor]) -> list[list[Any]]:
    facts: tuple[Any, ...] = (type, Tensor.data_ptr, attrgetter("dtype"), Tensor.numel, Tensor.stride)
    stored = list(map(as_stored, tensors))
    return [list(map(fact, stored)) for fact in facts]


def _modules_of(model: nn.Module) -> list[nn.Module]:
    """This replaces `model.modules()`, which takes five times as long because it builds their names."""
    modules, seen = [model], {id(model), id(None)}
    for module in modules:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)  # type: ignore[arg-type]
    return modules
