"""The layers whose `.weight` an architecture's own code reads, as Mamba's and T5's do. Ours have no such attribute."""

import ast
import inspect
import re
from collections.abc import Iterator
from functools import cache

from torch import nn

_SET_UP = re.compile("init|resize|tie_|prune")


def layers_read_directly(model: nn.Module) -> set[str]:
    """Found in the source of its classes, since a trial run would need inputs of each model's own kind."""
    return {
        name
        for prefix, module in model.named_modules(remove_duplicate=False)
        for method in _methods_with_weights(type(module))  # type: ignore[arg-type]
        for root, path in _reads(method, module)
        for name, _ in module.named_modules(prefix=prefix)
        if (name == f"{prefix}.{path}".lstrip(".") if root == "self" else name.endswith(f".{path}"))
    }


@cache
def _methods_with_weights(kind: type) -> list[ast.AST]:
    classes = [each for each in kind.__mro__ if each.__module__.startswith("transformers.models.")]
    methods = [inspect.unwrap(each) for owner in classes for each in vars(owner).values() if inspect.isfunction(each)]
    return [
        ast.parse(f"if True:\n{inspect.getsource(method)}")  # The source is indented.
        for method in methods
        if "weight" in method.__code__.co_names and "." in method.__qualname__ and not _SET_UP.search(method.__name__)
    ]


def _reads(node: ast.AST, module: nn.Module) -> Iterator[tuple[str, str]]:
    """The variable, and the layer's path from it. One other than `self` may be any module inside this one."""
    if isinstance(node, ast.Attribute) and (found := re.fullmatch(r"(\w+)\.([\w.]+)\.weight", ast.unparse(node))):
        yield found[1], found[2]
    children = node.orelse if isinstance(node, ast.If) and _is_off(node.test, module) else ast.iter_child_nodes(node)
    for child in children:
        yield from _reads(child, module)


def _is_off(test: ast.expr, module: nn.Module) -> bool:
    """Whether a branch needs a flag that the module has switched off, such as `training`."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(_is_off(each, module) for each in test.values)
    is_flag = isinstance(test, ast.Attribute) and ast.unparse(test.value) == "self"
    return is_flag and getattr(module, ast.unparse(test).removeprefix("self."), None) is False
