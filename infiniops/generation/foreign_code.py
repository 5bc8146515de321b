"""Finding Python in a model that is neither `transformers`', PyTorch's nor ours.

A replayed step would skip such code. Nothing tells what it reads: a hook, an adapter or a patch may use any variable.
"""

import inspect
import sys
from collections.abc import Sequence
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..nn.narrow_parameter import NarrowParameter

_KNOWN = {"torch", "transformers", "huggingface_hub", "kernels", "infiniops", *sys.stdlib_module_names} - {"unittest"}
_KNOWN |= {"accelerate"}  # Gemma 4's file imports it. Its hooks are still found, as they replace a module's `forward`.
_INERT_HOOKS = ("transformers.utils.output_capturing", "infiniops.quantization.kv_cache")
"""The hooks of these modules do nothing in our forward pass."""


def foreign_code(model: Any) -> str | None:
    """Describe the first piece of foreign code in the model, or return None."""
    modules: list[Any] = list(model.modules())
    kinds = list(dict.fromkeys(map(type, modules)))
    if any(getattr(hook, "__module__", None) not in _INERT_HOOKS for hook in hooks_of(modules).values()):
        return "a forward hook"
    for each in modules:
        for name, value in vars(each).items():
            if callable(value) and (name == "forward" or not _is_known(value)):
                return f"a replaced {type(each).__name__}.{name}"
    for code in (*kinds, *functions_of(kinds)):
        if not _is_known(code):
            return f"code from elsewhere, in {getattr(code, '__qualname__', code)}"
    weights = {type(weight) for each in modules for weight in each._parameters.values() if weight is not None}
    foreign = weights - {Tensor, nn.Parameter, NarrowParameter}
    return next((f"weights of the type {kind.__name__}" for kind in foreign), None)


def has_foreign_attention(config: Any) -> bool:
    """Whether the attention that a config names, or its mask, is registered as a function from elsewhere."""
    functions = (
        each.get(config._attn_implementation) for each in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS)
    )
    return not all(map(_is_known, filter(None, functions)))


def hooks_of(modules: Sequence[nn.Module]) -> dict[int, Any]:
    """The forward hooks that reach these modules, by their handles' ids."""
    tables = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    tables += [table for each in modules for table in (each._forward_hooks, each._forward_pre_hooks) if table]
    return {key: hook for table in tables for key, hook in table.items()}


def functions_of(kinds: Sequence[Any]) -> list[Any]:
    """The methods of these classes of module, and the functions of their files in `transformers` and of PyTorch."""
    distinct = dict.fromkeys(kinds)
    files = dict.fromkeys(kind.__module__ for kind in distinct if kind.__module__.startswith("transformers.models."))
    owners = [nn.functional, *distinct, *(sys.modules[name] for name in files)]
    defined = [value for owner in owners for value in vars(owner).values() if type(value) is FunctionType]
    return [kind.forward for kind in distinct] + defined


def _is_known(code: Any) -> bool:
    """Judge a function and any that it wraps by their globals, because `functools.wraps` copies `__module__`."""
    if isinstance(code, partial):
        return _is_known(code.func)
    for each in (code, inspect.unwrap(code)):
        home = getattr(each, "__globals__", {}).get("__name__") or getattr(each, "__module__", None) or ""
        if home.partition(".")[0] not in _KNOWN:
            return False
    return True
