"""Why a state dict may not fit a 4-bit layer."""

from dataclasses import replace

import torch
from torch import Tensor

from ..formats.w4 import W4Weight
from ..formats.w4.act_order import is_order
from ..utils.checks import INTEGERS
from ..utils.weight_checks import is_group_size


def blank(shape: tuple[int, ...], group_size: int, order: Tensor | None) -> W4Weight:
    """Make a weight on the meta device, whose tensors have the shapes that a state must have."""
    stored = torch.empty(shape[0], shape[1] if order is None else len(order), device="meta")
    return replace(W4Weight.quantize(stored, group_size), shape=shape, order=order)


def group_size_fault(stored: Tensor | None) -> str | None:
    if stored is None:
        return None
    if not isinstance(stored, Tensor) or stored.dtype not in INTEGERS or stored.numel() != 1:
        return "group_size must be a tensor of one integer"
    if stored.is_meta or is_group_size(int(stored)):
        return None
    return f"group_size must be a multiple of 16, or -1, got {int(stored)}"


def order_fault(order: Tensor | None, k: int) -> str | None:
    if order is None:
        return None
    if not isinstance(order, Tensor) or order.dtype != torch.int32 or order.ndim != 1:
        return "weight_order must be a torch.int32 tensor of one dimension"
    if order.is_meta or is_order(order, k):
        return None
    return f"weight_order must hold each of 0 to {k - 1} once, and otherwise only -1"


def misfit(resident: W4Weight, group_size: int, order: Tensor | None, whole: bool) -> str | None:
    """Why a state cannot go into the `resident` tensors. A state that is not `whole` may lack its order."""
    or_assign = "or load all its tensors with assign=True"
    if group_size != resident.group_size:
        return (
            f"group_size must be the layer's {resident.group_size}, got {group_size}: "
            f"build the layer with group_size={group_size}, {or_assign}"
        )
    if order is None:
        lacking = whole and resident.order is not None
        return f"weight_order is missing: build the layer without act_order, {or_assign}" if lacking else None
    if resident.order is not None and order.shape == resident.order.shape:
        return None
    how = "with act_order=True" if len(order) == resident.shape[1] else "by from_weight"
    return f"weight_order of {len(order)} columns does not fit the layer: build it {how}, {or_assign}"
