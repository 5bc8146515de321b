"""The 4-bit linear layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..backend import PLAIN
from ..config import QuantizationConfig
from ..device import DeviceLike
from ..ops.linear_w4 import linear_w4
from ..w4_weight import W4Weight
from .quantized_linear import QuantizedLinear


class LinearW4(QuantizedLinear):
    """4-bit weights, prepacked for the device that the layer is on; activations stay in floating point.

    Its state is always plain: `weight_codes`, `weight_scales` and `weight_zeros` as in `W4Weight`, `group_size` (an
    int64 scalar) and `bias`. One with another group size loads only with `assign=True`.
    """

    schemes = ("w4a16",)
    weight_codes: Tensor
    weight_scales: Tensor
    weight_zeros: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
        *,
        group_size: int = 128,
    ) -> None:
        config = QuantizationConfig("w4a16", group_size)
        super().__init__(nn.Linear(in_features, out_features, bias, device, dtype), config)

    @property
    def quantized_weight(self) -> W4Weight:
        shape = (self.out_features, self.in_features)
        return W4Weight(self.weight_codes, self.weight_scales, self.weight_zeros, shape, self.group_size, self.layout)

    def forward(self, input: Tensor) -> Tensor:
        return linear_w4(input, self.quantized_weight, self.bias)

    def dequantize(self) -> Tensor:
        return self.quantized_weight.dequantize()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.group_size}, layout={self.layout}"

    def _quantize(self, weight: Tensor, config: QuantizationConfig) -> None:
        self._hold(W4Weight.quantize(weight, config.group_size, config.symmetric).prepack())

    def _hold(self, weight: W4Weight) -> None:
        self.group_size, self.layout = weight.group_size, weight.layout
        for name, tensor in _named_tensors(weight).items():
            self.register_buffer(name, tensor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if fn(self.weight_zeros.new_empty(0)).device == self.weight_zeros.device:
            return super()._apply(fn, recurse)
        self._hold(self.quantized_weight.unpack())
        super()._apply(fn, recurse)
        self._hold(self.quantized_weight.prepack())
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        plain = _named_tensors(self.quantized_weight.unpack())
        plain["group_size"] = self.weight_codes.new_tensor(self.group_size, dtype=torch.int64)
        destination.update({prefix + name: tensor for name, tensor in plain.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """PyTorch loads into a plain stand-in. Packing that into the resident buffers lets captured graphs see it."""
        metadata, _, missing, _, errors = args
        assign, resident = metadata.get("assign_to_params_buffers", False), self.quantized_weight
        if (stored := state_dict.pop(prefix + "group_size", None)) is None:
            missing.append(prefix + "group_size")
        group_size = self.group_size if stored is None or stored.is_meta else int(stored)
        replacing = assign and all(prefix + name in state_dict for name in _named_tensors(resident))
        if group_size != self.group_size and not replacing:
            errors.append(
                f"{prefix}group_size must be the layer's {self.group_size}, got {group_size}: "
                f"build the layer with group_size={group_size}, or load all its tensors with assign=True"
            )
            return
        blank = torch.empty(resident.shape, device="meta")
        self._hold(W4Weight.quantize(blank, group_size) if replacing else resident.unpack())
        earlier_errors = len(errors)
        super()._load_from_state_dict(state_dict, prefix, *args)
        loaded = self.quantized_weight
        self._hold(resident)
        if len(errors) > earlier_errors:
            return
        if assign:  # Tensor by tensor, a weight may be left partly on the meta device, and cannot be packed yet.
            self._hold(
                loaded.prepack() if loaded.codes.device == loaded.scales.device == loaded.zeros.device else loaded
            )
            return
        for name, tensor in _named_tensors(loaded.repack(resident.layout)).items():
            self.get_buffer(name).copy_(tensor)

    def __getstate__(self) -> dict[str, Any]:
        """Pickles are plain too, so that they open on any device."""
        plain = _named_tensors(self.quantized_weight.unpack())
        return super().__getstate__() | {"_buffers": self._buffers | plain, "layout": PLAIN}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self.quantized_weight.prepack())


def _named_tensors(weight: W4Weight) -> dict[str, Tensor]:
    return {"weight_codes": weight.codes, "weight_scales": weight.scales, "weight_zeros": weight.zeros}
