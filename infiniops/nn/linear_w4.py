"""The 4-bit linear layer."""

from dataclasses import replace
from types import EllipsisType
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..backend import QuantizedWeight
from ..config import QuantizationConfig
from ..device import DeviceLike
from ..formats.integer.act_order import is_order
from ..formats.w4 import W4A8Weight, W4Weight
from ..ops.linear_w4 import check_activation, linear_w4
from ..utils.checks import INTEGERS, Checks
from ..utils.weight_checks import is_group_size
from .quantized_linear import QuantizedLinear
from .stored_settings import Settings
from .weight_module import buffers_of


class LinearW4(QuantizedLinear):
    """4-bit weights, prepacked for the device that the layer is on. `activation` is that of `linear_w4`.

    Its state is always plain: `weight_codes`, `weight_scales`, `weight_zeros` and, with `act_order`, `weight_order` as
    in `W4Weight`; `group_size` (an int64 scalar) and `bias`. One that differs from the layer in its group size, or in
    the presence or length of an order, loads only with `assign=True`. One with other `in_features` is refused, as is a
    W4A8 state by a W4A16 layer.
    """

    schemes = ("w4a16", "w4a8")
    activation: str | None
    group_size: int
    weight_codes: Tensor
    weight_scales: Tensor
    weight_zeros: Tensor
    weight_order: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
        *,
        group_size: int = 128,
        act_order: bool = False,
        activation: str | None = None,
    ) -> None:
        check_activation("LinearW4", activation)
        config = QuantizationConfig("w4a8" if activation else "w4a16", group_size)
        super().__init__(nn.Linear(in_features, out_features, bias, device, dtype), config)
        if act_order:
            self.weight_order = torch.arange(in_features, dtype=torch.int32, device=self.weight_codes.device)

    @classmethod
    def from_weight(
        cls, weight: QuantizedWeight, bias: Tensor | None = None, *, activation: str | EllipsisType | None = ...
    ) -> Self:
        """A layer with its own copies of a ready `W4Weight` and `bias` [N], on their device.

        `activation` is "int8" or None. If it is left out, it follows the weight's scheme.
        """
        check = Checks("LinearW4.from_weight")
        if not isinstance(weight, W4Weight):
            raise TypeError(check.wrong("weight", "a W4Weight", type(weight).__name__))
        if activation is not ...:
            check_activation(check.operator, activation)
            weight = (W4A8Weight if activation else W4Weight)(**vars(weight))
        return super().from_weight(weight, bias)

    @property
    def scheme(self) -> str:  # type: ignore[override]
        return "w4a8" if self.activation else "w4a16"

    @property
    def quantized_weight(self) -> W4Weight:
        """Every forward builds this, so it reads the buffers directly: `Module.__getattr__` takes a microsecond."""
        kind, shape = W4A8Weight if self.activation else W4Weight, (self.out_features, self.in_features)
        buffers: dict[str, Any] = self._buffers
        codes, scales, zeros = buffers["weight_codes"], buffers["weight_scales"], buffers["weight_zeros"]
        return kind(codes, scales, zeros, shape, self.group_size, self.layout, buffers["weight_order"])

    def forward(self, input: Tensor) -> Tensor:
        return linear_w4(input, self.quantized_weight, self.bias, activation=self.activation)

    def extra_repr(self) -> str:
        forms = ", act_order=True" * (self.weight_order is not None) + ", activation=int8" * bool(self.activation)
        return f"{super().extra_repr()}, group_size={self.group_size}{forms}, layout={self.layout}"

    def _set_up_scheme(self, scheme: str) -> None:
        self.activation = "int8" if scheme == "w4a8" else None

    def _settings(self) -> Settings:
        return {"in_features": self.in_features, "activation": bool(self.activation)}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "group_size"] = self.weight_codes.new_tensor(self.group_size, dtype=torch.int64)

    def _stand_in(self, state_dict: dict[str, Any], prefix: str, assign: bool, missing: list[str]) -> W4Weight | str:
        """A whole state that is assigned brings its own group size and order. Any other must match the layer's."""
        resident, order = self.quantized_weight, state_dict.get(prefix + "weight_order")
        if (stored := state_dict.pop(prefix + "group_size", None)) is None:
            missing.append(prefix + "group_size")
        if fault := _group_size_fault(stored) or _order_fault(order, self.in_features):
            return fault
        group_size = self.group_size if stored is None or stored.is_meta else int(stored)
        whole = all(prefix + name in state_dict for name in buffers_of(resident.stored))
        if assign and whole:
            return _blank(resident.shape, group_size, order)
        return _misfit(resident, group_size, order, whole) or resident.unpack()


def _blank(shape: tuple[int, ...], group_size: int, order: Tensor | None) -> W4Weight:
    """Make a weight on the meta device, whose tensors have the shapes that a state must have."""
    stored = torch.empty(shape[0], shape[1] if order is None else len(order), device="meta")
    return replace(W4Weight.quantize(stored, group_size), shape=shape, order=order)


def _group_size_fault(stored: Tensor | None) -> str | None:
    if stored is None:
        return None
    if not isinstance(stored, Tensor) or stored.dtype not in INTEGERS or stored.numel() != 1:
        return "group_size must be a tensor of one integer"
    if stored.is_meta or is_group_size(int(stored)):
        return None
    return f"group_size must be a multiple of 16, or -1, got {int(stored)}"


def _order_fault(order: Tensor | None, k: int) -> str | None:
    if order is None:
        return None
    if not isinstance(order, Tensor) or order.dtype != torch.int32 or order.ndim != 1:
        return "weight_order must be a torch.int32 tensor of one dimension"
    if order.is_meta or is_order(order, k):
        return None
    return f"weight_order must hold each of 0 to {k - 1} once, and otherwise only -1"


def _misfit(resident: W4Weight, group_size: int, order: Tensor | None, whole: bool) -> str | None:
    """Why a state cannot go into the `resident` tensors. A state that is not `whole` may lack its order."""
    or_assign = "or load all its tensors with assign=True"
    if not resident.has_groups_of(group_size):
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
