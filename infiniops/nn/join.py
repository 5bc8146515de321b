"""Making one product of linear layers that take the same input, with no second copy of their weights.

The layers' tensors move to lie end to end, so that a joined layer can read them all. Each layer gets a storage of its
own over its stretch of that memory. A view would share one storage, which pickles, `torch.save` and safetensors would
write whole for each layer, or refuse.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..ops.block_scales import BLOCK
from ..w4_weight import W4Weight
from .linear_8bit import LinearFP8, LinearW8A8
from .linear_w4 import LinearW4

_KINDS = (nn.Linear, LinearW8A8, LinearFP8, LinearW4)
_OF_THE_INPUT = ("weight_order", "input_scale", "input_zero_point")
"""Tensors that the layers must have alike. All others have the outputs as their first dimension."""
_joined: "WeakKeyDictionary[torch.UntypedStorage, nn.Module]" = WeakKeyDictionary()
"""By the first layer's weight."""


def join_linears(layers: Sequence[nn.Module]) -> nn.Module | None:
    """A layer whose result is that of `layers` side by side, or None if they differ in more than their rows.

    It lives for as long as the first layer keeps its weight, so a caller that holds it weakly keeps no memory once the
    layers move or go. Joining the same layers again moves nothing.
    """
    if not _can_join(layers):
        return None
    first, kind = layers[0], type(layers[0])
    joined = kind.__new__(kind)
    nn.Module.__init__(joined)
    vars(joined).update(_settings(first), out_features=sum(_sizes(layers)))
    earlier = _joined.get(_weight_storage(first))
    for name, tensor in _tensors(first).items():
        if tensor is not None and name not in _OF_THE_INPUT:
            tensor = _gather([getattr(layer, name) for layer in layers], getattr(earlier, name, None))
        joined.register_buffer(name, tensor)
    _joined[_weight_storage(first)] = joined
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
    if any(_form(layer) != _form(first) for layer in layers) or not take_the_same_input(layers):
        return False
    if isinstance(first, LinearW4):
        return _packs_end_to_end(first.layout, first.weight_codes.device, _sizes(layers))
    if isinstance(first, nn.Linear):
        return True
    scales = [layer.get_buffer("weight_scale").shape for layer in layers]
    in_blocks = len(scales[0]) == 2 and not any(size % BLOCK for size in _sizes(layers)[:-1])
    return in_blocks or scales == [(size,) for size in _sizes(layers)]


@cache
def _packs_end_to_end(layout: str, device: torch.device, sizes: tuple[int, ...]) -> bool:
    """A layout may pad or mix rows in any way, so it is tried on weights of these heights."""
    rows = torch.arange(sum(sizes) * 128, device=device, dtype=torch.float32).view(-1, 128).sin()
    whole, *parts = (W4Weight.quantize(each, 64).repack(layout) for each in (rows, *rows.split(list(sizes))))
    return all(
        torch.equal(getattr(whole, name).flatten(), torch.cat([getattr(part, name).flatten() for part in parts]))
        for name in ("codes", "scales", "zeros")
    )


def _gather(parts: list[Tensor], whole: Tensor | None) -> Tensor:
    """Move `parts` into one tensor and return it, unless they already fill `whole`."""
    bounds = [0, *accumulate(part.nbytes for part in parts)]
    if whole is not None and [*(part.data_ptr() - whole.data_ptr() for part in parts), whole.nbytes] == bounds:
        return whole
    with torch.inference_mode(parts[0].is_inference()), torch.no_grad():
        whole = torch.cat(parts).contiguous()
        for part, start in zip(parts, bounds, strict=False):
            stretch = whole.untyped_storage()[start : start + part.nbytes]
            part.data = whole.new_empty(0).set_(stretch).view(part.shape)
    return whole


def _sizes(layers: Sequence[nn.Module]) -> tuple[int, ...]:
    return tuple(vars(layer)["out_features"] for layer in layers)


def _tensors(layer: nn.Module) -> dict[str, Tensor | None]:
    return {**layer._parameters, **layer._buffers}


def _weight_storage(layer: nn.Module) -> torch.UntypedStorage:
    names = ("weight", "weight_packed", "weight_codes")
    return next(tensor for name in names if (tensor := _tensors(layer).get(name)) is not None).untyped_storage()


def _settings(layer: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if name[0] != "_" and name != "out_features"}


def _form(layer: nn.Module) -> tuple[Any, ...]:
    """All that must be alike, short of values."""
    tensors = {
        name: (tensor.dtype, tensor.device, tensor.ndim, tensor.shape[1:], tensor.is_inference())
        for name, tensor in _tensors(layer).items()
        if tensor is not None
    }
    return type(layer), _settings(layer), tensors
