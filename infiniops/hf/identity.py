"""What a recording of a model depends on."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ..dispatch import forced_backend

_PLAIN = {bool, int, float, str}
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}


def identity(model: Any) -> list[Any]:
    """The kernels chosen, where the weights lie, and each module's settings. Each `generate` waits for this."""
    modules = list(model.modules())
    owners = [*modules, model.config.get_text_config(decoder=True)]
    values = [own[name] for own in map(vars, owners) for name in own if name not in _BOOKKEEPING]
    settings = [value if type(value) in _PLAIN else id(value) for value in values]
    tensors = [tensor for each in modules for kind in (each._parameters, each._buffers) for tensor in kind.values()]
    places = [None if tensor is None else (tensor.data_ptr(), tensor.dtype) for tensor in tensors]
    return [forced_backend(), hooks(modules), [(type(each), id(each)) for each in owners], settings, places]


def hooks(modules: Sequence[nn.Module]) -> list[int]:
    """The ids of the forward hooks that reach these modules."""
    everywhere = [*nn.modules.module._global_forward_hooks, *nn.modules.module._global_forward_pre_hooks]
    return everywhere + [key for each in modules for key in (*each._forward_hooks, *each._forward_pre_hooks)]
