"""The constructor arguments that change a layer's outputs and show in no tensor's shape, as scalars in its state."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops.moe import GATINGS

Settings = dict[str, float]
"""The value of each setting, by the name of its argument."""

_PREFIX = "setting_"
_ARGUMENTS = {
    "activation": lambda value: '"int8"' if value else None,
    "gating": lambda value: repr(dict(enumerate(GATINGS)).get(value, value)),
    "input_limit": lambda value: None if value == math.inf else value,
    "symmetric_input": bool,
}
"""How a message spells a stored value, where the constructor does not take it as an int."""


def store_settings(settings: Settings, device: torch.device) -> dict[str, Tensor]:
    """A false `activation` is left out, as building a layer with one is the way to run a W4A16 state as W4A8."""
    settings = {name: value for name, value in settings.items() if value or name != "activation"}
    dtypes = {name: torch.float32 if isinstance(value, float) else torch.int64 for name, value in settings.items()}
    return {_PREFIX + name: torch.tensor(settings[name], dtype=dtype, device=device) for name, dtype in dtypes.items()}


def take_settings(
    state_dict: dict[str, Any], prefix: str, own: Settings, is_equivalent: Callable[[str, float], bool]
) -> str | None:
    """Remove a state's settings, and say why they do not fit a layer with its `own`. A state need not have them."""
    stored = {name: state_dict.pop(prefix + _PREFIX + name) for name in own if prefix + _PREFIX + name in state_dict}
    for name, tensor in stored.items():
        if not isinstance(tensor, Tensor) or tensor.numel() != 1:
            return f"{prefix}{_PREFIX}{name} must be a tensor of one number"
        # A cast of the whole state may have rounded it.
        rounded = torch.tensor(own[name], device="cpu", dtype=tensor.dtype if tensor.is_floating_point() else None)
        if not tensor.is_meta and tensor.item() != rounded.item() and not is_equivalent(name, tensor.item()):
            spell: Any = _ARGUMENTS.get(name, int)
            return (
                f"{prefix}{_PREFIX}{name}: the state is of a layer with {name}={spell(tensor.item())}, and this one "
                f"has {name}={spell(own[name])}; build the layer as that one was built"
            )
    return None
