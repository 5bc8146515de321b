"""Making one product of linear layers that take the same input, with no second copy of their weights.

The layers' tensors move to lie end to end, so that a joined layer can read them all. Each layer gets a storage of its
own over its stretch of that memory. A view would share one storage, which pickles, `torch.save` and safetensors would
write whole for each layer, or refuse.

A CUDA graph would go on reading the memory that they left. So they move only while they are new, or when a user asks.
"""

from collections.abc import Container, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..formats.block_scales import BLOCK
from ..formats.w4 import W4Weight
from .linear_8bit import LinearFP8, LinearW8A8
from .linear_w4 import LinearW4
from .parallel.slices import hollow_copy, settings_of

QKV, GATE_AND_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_KINDS = (nn.Linear, LinearW8A8, LinearFP8, LinearW4)
_OF_THE_INPUT = ("weight_order", "input_scale", "input_zero_point")
"""Tensors that the layers must have alike. All others have the outputs as their first dimension."""
_joined: "WeakKeyDictionary[torch.UntypedStorage, nn.Module]" = WeakKeyDictionary()
"""By the first layer's weight."""


def join_projections_(model: nn.Module) -> None:
    """Move each `q_proj`, `k_proj` and `v_proj`, and each `gate_proj` and `up_proj`, to lie end to end.

    `hf.generate` then makes one product of each group. `quantize_` and `hf.load` do this themselves; a move, a cast or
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
    """As `find_joined`, after moving the layers' tensors if they lie apart. None if they differ in more than rows."""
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
    first, *rest = map(_tensors, layers)
    return all(
        (other := tensors.get(name)) is not None and torch.equal(tensor, other)
        for name in _OF_THE_INPUT
        if (tensor := first.get(name)) is not None
        for tensors in rest
    )


def _can_join(layers: Sequence[nn.Module]) -> bool:
    first = layers[0]
    tensors = [tensor for layer in layers for tensor in _tensors(layer).values() if tensor is not None]
    ordinary = all(type(tensor) in (Tensor, nn.Parameter) and tensor.numel() for tensor in tensors)
    if type(first) not in _KINDS or not ordinary or len(set(map(id, tensors))) < len(tensors):
        return False
    if any(tensor.is_meta for tensor in tensors):
        return False
    if any(_form(layer) != _form(first) for layer in layers) or not take_the_same_input(layers):
        return False
    if isinstance(first, LinearW4):
        weight, sizes = first.quantized_weight.stored, _sizes(layers)
        # At their full size the trial would take more memory than the layers, so each dimension gets one of its own.
        trials = ((sizes, 128), (tuple(min(size, 256) for size in sizes), weight.shape[1]))
        return all(_packs_end_to_end(weight.layout, weight.device, weight.group_size, *trial) for trial in trials)
    if isinstance(first, nn.Linear):
        return True
    scales = [layer.get_buffer("weight_scale").shape for layer in layers]
    in_blocks = len(scales[0]) == 2 and not any(size % BLOCK for size in _sizes(layers)[:-1])
    return in_blocks or scales == [(size,) for size in _sizes(layers)]


@cache
def _packs_end_to_end(layout: str, device: torch.device, group_size: int, sizes: tuple[int, ...], k: int) -> bool:
    """A layout may pad or mix rows in any way, so it is tried on weights of these heights and this width."""
    seeded, step = torch.Generator(device).manual_seed(0), k if group_size == -1 else group_size
    rows = torch.randint(16, (sum(sizes), k), generator=seeded, device=device, dtype=torch.uint8)
    whole, *parts = (
        W4Weight.from_codes(each, each[:, ::step].float(), each[:, ::step], group_size=group_size).repack(layout)
        for each in (rows, *rows.split(list(sizes)))
    )
    return all(
        torch.equal(getattr(whole, name), torch.cat([getattr(part, name) for part in parts]))
        for name in ("codes", "scales", "zeros")
    )


def _by_output(layers: Sequence[nn.Module]) -> dict[str, list[Tensor]]:
    names = [name for name, tensor in _tensors(layers[0]).items() if tensor is not None and name not in _OF_THE_INPUT]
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
            stretch = whole.untyped_storage()[start : start + part.nbytes]
            vars(stretch)["_share_cuda_"] = partial(_share_stretch, whole.untyped_storage(), start, part.nbytes)
            part.data = whole.new_empty(0).set_(stretch).view(part.shape)
    return whole


def _share_stretch(whole: torch.UntypedStorage, start: int, size: int) -> tuple[Any, ...]:
    """The CUDA IPC handle for `multiprocessing`. PyTorch makes one only for a storage that begins an allocation."""
    device, handle, _, offset, *rest = whole._share_cuda_()
    return device, handle, size, offset + start, *rest


def _sizes(layers: Sequence[nn.Module]) -> tuple[int, ...]:
    return tuple(vars(layer)["out_features"] for layer in layers)


def _tensors(layer: nn.Module) -> dict[str, Tensor | None]:
    return {**layer._parameters, **layer._buffers}


def _weight_storage(layer: nn.Module) -> torch.UntypedStorage:
    names = ("weight", "weight_packed", "weight_codes")
    return next(tensor for name in names if (tensor := _tensors(layer).get(name)) is not None).untyped_storage()


def _form(layer: nn.Module) -> tuple[Any, ...]:
    """All that must be alike, short of values."""
    tensors = {
        name: (tensor.dtype, tensor.device, tensor.ndim, tensor.shape[1:], tensor.is_inference())
        for name, tensor in _tensors(layer).items()
        if tensor is not None
    }
    return type(layer), settings_of(layer) | {"out_features": None}, tensors
