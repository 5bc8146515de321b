"""Finding Python in a model that is neither `transformers`', PyTorch's nor ours.

A recording would skip it, and nothing tells what it reads: a hook, an adapter or a patch may depend on any variable.
"""

import inspect
import sys
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from torch import Tensor, nn

_KNOWN = {"torch", "transformers", "huggingface_hub", "kernels", "infiniops", *sys.stdlib_module_names} - {"unittest"}
_INERT_HOOKS = ("transformers.utils.output_capturing", "infiniops.hf.kv_cache")
"""The modules whose hooks do nothing in our forward pass."""


def foreign_code(model: Any) -> str | None:
    """The first that there is, in words."""
    modules = list(model.modules())
    hooks = [*nn.modules.module._global_forward_hooks.values(), *nn.modules.module._global_forward_pre_hooks.values()]
    hooks += [
        hook for each in modules for kind in (each._forward_hooks, each._forward_pre_hooks) for hook in kind.values()
    ]
    if any(getattr(hook, "__module__", None) not in _INERT_HOOKS for hook in hooks):
        return "a forward hook"
    for each in modules:
        for name, value in vars(each).items():
            if callable(value) and (name == "forward" or not _is_known(value)):
                return f"a replaced {type(each).__name__}.{name}"
    for kind in dict.fromkeys(type(each) for each in modules):
        if not _is_known(kind):
            return f"a module from another library, {kind.__module__}.{kind.__name__}"
        if not _is_known(kind.forward):
            return f"a patched {kind.__name__}.forward"
    for function in functions_of(modules):
        if not _is_known(function):
            return f"a patched function, {function.__qualname__}"
    weights = {type(weight) for each in modules for weight in each._parameters.values() if weight is not None}
    return next((f"weights of the type {kind.__name__}" for kind in weights - {Tensor, nn.Parameter}), None)


def functions_of(modules: Sequence[nn.Module]) -> list[FunctionType]:
    """The methods of the modules' classes, and the functions of the files that model them."""
    kinds = dict.fromkeys(map(type, modules))
    files = dict.fromkeys(kind.__module__ for kind in kinds if kind.__module__.startswith("transformers.models."))
    owners = [*kinds, *(sys.modules[name] for name in files)]
    return [value for owner in owners for value in vars(owner).values() if isinstance(value, FunctionType)]


def _is_known(code: Any) -> bool:
    """A function goes by its globals, as `functools.wraps` copies `__module__`, and so does any that it wraps."""
    for each in (code, inspect.unwrap(code)):
        home = getattr(each, "__globals__", {}).get("__name__") or getattr(each, "__module__", None) or ""
        if home.partition(".")[0] not in _KNOWN:
            return False
    return True
