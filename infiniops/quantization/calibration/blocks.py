"""Runs any model one block at a time.

Families pass their blocks different arguments, such as a mask for each type of layer. So the model's own forward pass
runs once for each batch, and every block's arguments are recorded on the host. An argument that an earlier block
returned is not stored: it is filled in when that block is replayed.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary


def find_blocks(module: nn.Module, layers: Collection[nn.Module]) -> Iterator[nn.Module]:
    """Yield the members of the outermost lists of modules that hold any of `layers`, and the layers outside those."""
    lists = nn.ModuleList | nn.Sequential
    for child in module.children():
        if child not in layers and (isinstance(child, lists) or not isinstance(module, lists)):
            yield from find_blocks(child, layers)
        elif any(each in layers for each in child.modules()):
            yield child


@dataclass(eq=False)
class _Stored:
    """A tensor that waits on the host. It is freed with the last call that names it."""

    device: torch.device
    tensor: Tensor | None = None
    is_read: bool = False

    def write(self, tensor: Tensor) -> None:
        self.tensor = tensor.to("cpu", copy=True)

    def read(self) -> Tensor:
        assert self.tensor is not None
        return self.tensor.to(self.device, copy=True)  # A block may write to its arguments.


@dataclass
class BlockCall:
    block: nn.Module
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    results: list[_Stored]

    def replay(self) -> None:
        """Run the block, and pass its results on to the calls that take them."""
        args, kwargs = _map(_Stored, _Stored.read, self.arguments)
        for stored, tensor in zip(self.results, _tensors_in(self.block(*args, **kwargs)), strict=True):
            if stored.is_read:
                stored.write(tensor)


@contextmanager
def recording(blocks: Collection[nn.Module]) -> Iterator[dict[nn.Module, list[BlockCall]]]:
    """Collect each block's calls. The blocks come in the order of their first calls, in which they can be replayed."""
    calls: dict[nn.Module, list[BlockCall]] = {}
    ranks: dict[nn.Module, int] = {}
    seen: Any = WeakTensorKeyDictionary()
    running: list[BlockCall] = []

    def before(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        rank = ranks.setdefault(block, len(ranks))

        def store(tensor: Tensor) -> _Stored:
            """A result that was changed in place, or that a later block returned, is stored as it is now."""
            stored, version, source = seen.get(_identity(tensor), (None, None, rank))
            if source >= rank or version != writes_to(tensor):
                stored = _Stored(tensor.device)
                stored.write(tensor)
                seen[_identity(tensor)] = stored, writes_to(tensor), -1
            stored.is_read = True
            return stored  # type: ignore[no-any-return]

        running.append(BlockCall(block, _map(Tensor, store, _map(object, _without_cache, (args, kwargs))), []))
        calls.setdefault(block, []).append(running[-1])

    def after(block: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        call = running.pop()
        for tensor in _tensors_in(result):
            call.results.append(_Stored(tensor.device))
            seen[_identity(tensor)] = call.results[-1], writes_to(tensor), ranks[block]

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
            hooks.enter_context(block.register_forward_hook(after))
        yield calls


def writes_to(tensor: Tensor) -> int:
    """Return a count that grows whenever the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def _without_cache(value: Any) -> Any:
    """A few families make a KV cache unasked. A replay would attend to the recorded tokens in it too."""
    return None if hasattr(value, "get_seq_length") else value


def _identity(tensor: Tensor) -> Tensor:
    """A slice that takes all of a tensor stands for that tensor."""
    base = tensor._base
    return base if base is not None and base.dtype == tensor.dtype and tensor.is_set_to(base) else tensor


def _map(kind: type, change: Callable[[Any], Any], value: Any) -> Any:
    """Copy nested tuples, lists and dicts, with each `kind` in them changed."""
    if type(value) in (tuple, list):
        return type(value)(_map(kind, change, each) for each in value)
    if type(value) is dict:
        return {key: _map(kind, change, each) for key, each in value.items()}
    return change(value) if isinstance(value, kind) else value


def _tensors_in(result: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    _map(Tensor, tensors.append, dict(result) if isinstance(result, dict) else result)
    return tensors
