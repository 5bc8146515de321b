"""Finds the layers whose `.weight` an architecture's own code reads, as Mamba's and T5's do.

Quantized layers have no such attribute, so these must stay in floating point.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from functools import cache

from torch import nn

from .adapters import base_modules

_SETUP_METHODS = re.compile("init|resize|tie_|prune")


def layers_read_directly(model: nn.Module) -> set[str]:
    """Search the source of the model's classes, because a trial run would need inputs of each model's own kind."""
    modules, layers = base_modules(model), set[str]()
    for prefix, (_, module, _) in modules.items():
        inside = f"{prefix}.".lstrip(".")
        for method in _methods_with_weights(type(module)):  # type: ignore[arg-type]
            for root, path in _weight_reads(method, module):
                others = (name for name in modules if name.startswith(inside) and name.endswith(f".{path}"))
                layers.update({inside + path} & modules.keys() if root == "self" else others)
    return layers


@cache
def _methods_with_weights(kind: type) -> list[ast.AST]:
    classes = [each for each in kind.__mro__ if each.__module__.startswith("transformers.models.")]
    methods = [inspect.unwrap(each) for owner in classes for each in vars(owner).values() if inspect.isfunction(each)]
    return [
        ast.parse(f"if True:\n{inspect.getsource(method)}")  # The source is indented.
        for method in methods
        if "weight" in method.__code__.co_names
        and "." in method.__qualname__
        and not _SETUP_METHODS.search(method.__name__)
    ]


def _weight_reads(node: ast.AST, module: nn.Module) -> Iterator[tuple[str, str]]:
    """Yield the variable and the layer's path from it. A variable other than `self` may be any submodule."""
    if isinstance(node, ast.Attribute) and (found := re.fullmatch(r"(\w+)\.([\w.]+)\.weight", ast.unparse(node))):
        yield found[1], found[2]
    children = (
        node.orelse if isinstance(node, ast.If) and _is_disabled(node.test, module) else ast.iter_child_nodes(node)
    )
    for child in children:
        yield from _weight_reads(child, module)


def _is_disabled(test: ast.expr, module: nn.Module) -> bool:
    """Whether a branch needs a flag that the module has switched off, such as `training`."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(_is_disabled(each, module) for each in test.values)
    is_flag = isinstance(test, ast.Attribute) and ast.unparse(test.value) == "self"
    return is_flag and getattr(module, ast.unparse(test).removeprefix("self."), None) is False
