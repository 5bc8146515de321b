"""Registering custom ops with `torch.library`, for inference only."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..utils.checks import ACTIVATIONS

_library = torch.library.Library("infiniops", "DEF")


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register an overload of `torch.ops.infiniops` for every device."""
    name = schema.partition("(")[0]
    _library.define(schema)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"infiniops::{name}", fake, lib=_library)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.infiniops, packet), overload or "default")


def forbid_backward(overload: Any, name: str) -> None:
    """Make a backward pass through a custom op raise, where it would otherwise give wrong gradients silently."""
    torch.library.register_autograd(overload, partial(_backward, name), setup_context=_remember, lib=_library)


def _backward(name: str, context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    gradient = next(each for each in gradients if each is not None and each.dtype in ACTIVATIONS)
    return tuple(like and _refuse_backward(gradient, name, *like) for like in context.differentiable)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.differentiable = [(x.shape, x.dtype) if isinstance(x, Tensor) and x.requires_grad else None for x in inputs]


def _raise_inference_only(gradient: Tensor, name: str, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError(f"{name} is for inference only: it has no backward")


# An operator and not a plain `raise`, because torch.compile traces the backward pass even if it never runs.
_refuse_backward = define(
    "_refuse_backward(Tensor gradient, str name, SymInt[] shape, ScalarType dtype) -> Tensor",
    _raise_inference_only,
    lambda gradient, name, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)
