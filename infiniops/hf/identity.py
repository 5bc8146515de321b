"""What a recording of a model depends on. It is replayed only while all of this is unchanged."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..dispatch import forced_backend
from .foreign_code import functions_of

_PLAIN = {bool, int, float, str, type(None), torch.dtype}
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}


def identity(model: Any) -> list[Any]:
    """The kernels chosen, the code, where the weights lie, and each module's settings. Each `generate` waits for this.

    The weights' values are not part of it, as a replay reads them anew.
    """
    modules, configs = list(model.modules()), dict[int, Any]()
    values = [own[name] for own in map(vars, modules) for name in own if name not in _BOOKKEEPING]
    settings = [value if type(value) in _PLAIN else _snapshot(value, configs) for value in values]
    tensors = [tensor for each in modules for kind in (each._parameters, each._buffers) for tensor in kind.values()]
    places = [None if tensor is None else _place(tensor) for tensor in tensors]
    tree = [(type(each), id(each), *map(id, each._modules.values())) for each in modules]
    kernels = (forced_backend(), torch.backends.cuda.matmul.fp32_precision)
    return [kernels, functions_of(modules), tree, settings, places, configs]


def _snapshot(value: Any, configs: dict[int, Any]) -> Any:
    """Containers and configs by their contents, which can change in place. A config goes to `configs`, once."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, dict):
        return {key: _snapshot(each, configs) for key, each in value.items()}
    if isinstance(value, list | tuple | set):
        return [_snapshot(each, configs) for each in value]
    if isinstance(value, Tensor):
        return _place(value)
    if isinstance(value, PreTrainedConfig) and id(value) not in configs:
        configs[id(value)] = None
        configs[id(value)] = _snapshot(vars(value), configs)
    return id(value)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
