"""Joining linear layers that take the same input into one GEMM, with no second copy of their weights.

The layers' tensors move to lie end to end, so that a joined layer can read them all. Each layer gets a storage of its
own over its range of that memory. A view would share one storage, which pickles, `torch.save` and safetensors would
write whole for each layer, or refuse.

A CUDA graph would go on reading the memory that the tensors left. So they move only while they are new, or when a user
asks.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..backend import PLAIN
from ..formats.packable import PackableWeight
from ..formats.schemes import FORMATS
from ..utils.arithmetic import ceil_div
from .quantized_linear import QuantizedLinear, layer_class
from .shards import hollow_copy, settings_of
from .weight_module import buffer_name

QKV, GATE_AND_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_joined: "WeakKeyDictionary[torch.UntypedStorage, nn.Module]" = WeakKeyDictionary()
"""The joined layers, by the storage of the first layer's weight."""


def join_projections_(model: nn.Module) -> None:
    """Move each `q_proj`, `k_proj` and `v_proj`, and each `gate_proj` and `up_proj`, to lie end to end.

    `hf.generate` then makes one GEMM of each group. `quantize_` and `hf.load` do this themselves; a move, a cast or
    a copy of the model undoes it. As after `.to(device)`, CUDA graphs of the layers must be captured again.
    """
    names = dict(model.named_modules()).keys()
    for name in names:
        join_with_siblings(model, name, names)


def join_with_siblings(model: nn.Module, name: str, movable: Container[str]) -> None:
    """Join the group that a layer is in, if all of it may move."""
    last = name.rpartition(".")[2]
    for group in (QKV, GATE_AND_UP):
        names = [name.removesuffix(last) + each for each in group]
        if last in group and all(each in movable for each in names):
            join_linears([model.get_submodule(each) for each in names])


def join_linears(layers: Sequence[nn.Module]) -> nn.Module | None:
    """Move the layers' tensors together and return the joined layer, or None if they differ in more than rows."""
    if (joined := find_joined(layers)) is not None or not _can_join(layers):
        return joined
    joined = hollow_copy(layers[0])
    for name, parts in _by_output(layers).items():
        joined.register_buffer(name, _gather(parts))
    _joined[_weight_storage(layers[0])] = joined
    return find_joined(layers)


def find_joined(layers: Sequence[nn.Module]) -> nn.Module | None:
    """A layer whose result is that of `layers` side by side, if they still lie as `join_linears` left them.

    It lives for as long as the first layer keeps its weight, so a caller that holds it weakly keeps no memory once the
    layers move or go.
    """
    if not _can_join(layers) or (joined := _joined.get(_weight_storage(layers[0]))) is None:
        return None
    by_output = _by_output(layers)
    if not all(_fill(parts, joined._buffers.get(name)) for name, parts in by_output.items()):
        return None
    vars(joined).update(settings_of(layers[0]), out_features=sum(_sizes(layers)))
    joined._buffers.update({name: each for name, each in _tensors(layers[0]).items() if name not in by_output})
    return joined


def take_the_same_input(layers: Sequence[nn.Module]) -> bool:
    """Whether they order and scale their input alike. Loading a state in place can change that."""
    first, *rest = map(shared_tensors, layers)
    return all(name in other and torch.equal(tensor, other[name]) for name, tensor in first.items() for other in rest)


def _can_join(layers: Sequence[nn.Module]) -> bool:
    first = layers[0]
    tensors = [tensor for layer in layers for tensor in _tensors(layer).values() if tensor is not None]
    ordinary = all(type(tensor) in (Tensor, nn.Parameter) and tensor.numel() for tensor in tensors)
    kind = layer_class(first.scheme) if isinstance(first, QuantizedLinear) else nn.Linear
    if type(first) is not kind or not ordinary or len(set(map(id, tensors))) < len(tensors):
        return False
    if any(tensor.is_meta for tensor in tensors):
        return False
    if any(_form(layer) != _form(first) for layer in layers) or not take_the_same_input(layers):
        return False
    return not isinstance(first, QuantizedLinear) or _concatenates_in_memory(first, layers)


def _concatenates_in_memory(first: QuantizedLinear, layers: Sequence[nn.Module]) -> bool:
    """Whether the layers' tensors, laid end to end, are those of the concatenated weight in the same layout."""
    weight, sizes = first.quantized_weight, _sizes(layers)
    if any(size % weight.block[0] for size in sizes[:-1]):
        return False
    if weight.layout == PLAIN:  # A scale that a user has set to one element would not cover the outputs.
        return all(
            part.shape[:1] in ((size,), (ceil_div(size, weight.block[0]),))
            for parts in _by_output(layers).values()
            for part, size in zip(parts, sizes, strict=True)
        )
    assert isinstance(weight, PackableWeight)
    form = type(weight), getattr(weight, "group_size", 128), weight.layout, weight.device
    # At their full size the trial would take more memory than the layers, so each dimension gets one of its own.
    trials = ((sizes, 128), (tuple(min(size, 256) for size in sizes), weight.stored.shape[1]))
    return all(_packs_end_to_end(*form, *trial) for trial in trials)


@cache
def _packs_end_to_end(
    kind: type[PackableWeight], group_size: int, layout: str, device: torch.device, sizes: tuple[int, ...], k: int
) -> bool:
    """A layout may pad or mix rows in any way, so it is tried on random weights of these heights and this width."""
    seeded, rows = torch.Generator(device).manual_seed(0), kind.block[0]
    # One block of rows gives the shapes. The meta device would give them too, but importing its kernels takes seconds.
    like = kind.quantize(torch.zeros(rows, k, device=device), group_size)
    by_output = {name: tensor for name, tensor in like.tensors.items() if name not in kind.shared_fields}

    def random(n: int, tensor: Tensor) -> Tensor:
        end = 2**31 if tensor.dtype == torch.int32 else 16  # A word holds several codes.
        shape = (ceil_div(n * len(tensor), rows), *tensor.shape[1:])
        return torch.randint(1, end, shape, generator=seeded, device=device).to(tensor.dtype)

    plain = [
        replace(like, shape=(n, k), **{name: random(n, each) for name, each in by_output.items()})  # type: ignore[type-var]
        for n in sizes
    ]
    whole, *parts = (each.repack(layout).tensors for each in (kind.concat(plain), *plain))
    return all(torch.equal(whole[name], torch.cat([part[name] for part in parts])) for name in by_output)


def shared_tensors(layer: nn.Module) -> dict[str, Tensor]:
    """The tensors that serve all outputs alike, such as an act-order or a static input scale."""
    if not isinstance(layer, QuantizedLinear):
        return {}
    kind = FORMATS[layer.scheme]
    by_output = {"bias", *(buffer_name(field) for field in kind.tensor_fields if field not in kind.shared_fields)}
    return {name: tensor for name, tensor in _tensors(layer).items() if tensor is not None and name not in by_output}


def _by_output(layers: Sequence[nn.Module]) -> dict[str, list[Tensor]]:
    """Each layer's tensors whose first dimension runs over the outputs, by name."""
    shared = shared_tensors(layers[0])
    names = [name for name, tensor in _tensors(layers[0]).items() if tensor is not None and name not in shared]
    return {name: [getattr(layer, name) for layer in layers] for name in names}


def _bounds(parts: list[Tensor]) -> list[int]:
    return [0, *accumulate(part.nbytes for part in parts)]


def _fill(parts: list[Tensor], whole: Tensor | None) -> bool:
    if whole is None or not all(part.is_contiguous() for part in parts):
        return False
    return [*(part.data_ptr() - whole.data_ptr() for part in parts), whole.nbytes] == _bounds(parts)


def _gather(parts: list[Tensor]) -> Tensor:
    """Move `parts` into one tensor and return it."""
    with torch.inference_mode(parts[0].is_inference()), torch.no_grad():
        whole = torch.cat(parts).contiguous()
        for part, start in zip(parts, _bounds(parts), strict=False):
            piece = whole.untyped_storage()[start : start + part.nbytes]
            vars(piece)["_share_cuda_"] = partial(_share_piece, whole.untyped_storage(), start, part.nbytes)
            part.data = whole.new_empty(0).set_(piece).view(part.shape)
    return whole


def _share_piece(whole: torch.UntypedStorage, start: int, size: int) -> tuple[Any, ...]:
    """The CUDA IPC handle for `multiprocessing`. PyTorch makes one only for a storage that begins an allocation."""
    device, handle, _, offset, *rest = whole._share_cuda_()
    return device, handle, size, offset + start, *rest


def _sizes(layers: Sequence[nn.Module]) -> tuple[int, ...]:
    return tuple(vars(layer)["out_features"] for layer in layers)


def _tensors(layer: nn.Module) -> dict[str, Tensor | None]:
    return {**layer._parameters, **layer._buffers}


def _weight_storage(layer: nn.Module) -> torch.UntypedStorage:
    name = buffer_name(FORMATS[layer.scheme].tensor_fields[0]) if isinstance(layer, QuantizedLinear) else "weight"
    weight: Tensor = getattr(layer, name)
    return weight.untyped_storage()


def _form(layer: nn.Module) -> tuple[Any, ...]:
    """Everything but the values that joined layers must have in common."""
    tensors = {
        name: (tensor.dtype, tensor.device, tensor.ndim, tensor.shape[1:], tensor.is_inference())
        for name, tensor in _tensors(layer).items()
        if tensor is not None
    }
    return type(layer), settings_of(layer) | {"out_features": None}, tensors
