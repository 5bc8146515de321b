"""The 4-bit linear layer."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..backend import PLAIN
from ..config import QuantizationConfig
from ..device import DeviceLike
from ..formats.w4 import W4Weight
from ..ops.linear_w4 import check_activation, linear_w4
from ..utils.checks import Checks
from .parallel.slices import begin_shard
from .quantized_linear import QuantizedLinear
from .stored_settings import Settings
from .w4_slices import take_inputs, take_rows
from .w4_state import blank, group_size_fault, misfit, named_tensors, order_fault


class LinearW4(QuantizedLinear):
    """4-bit weights, prepacked for the device that the layer is on. `activation` is that of `linear_w4`.

    Its state is always plain: `weight_codes`, `weight_scales`, `weight_zeros` and, with `act_order`, `weight_order` as
    in `W4Weight`; `group_size` (an int64 scalar) and `bias`. One that differs from the layer in its group size, or in
    the presence or length of an order, loads only with `assign=True`. One with other `in_features` is refused, as is a
    W4A8 state by a W4A16 layer.
    """

    schemes = ("w4a16", "w4a8")
    activation: str | None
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
    def from_weight(cls, weight: W4Weight, bias: Tensor | None = None, *, activation: str | None = None) -> Self:
        """A layer with its own copies of a ready `weight` and `bias` [N], on their device."""
        check = Checks("LinearW4.from_weight")
        if not isinstance(weight, W4Weight):
            raise TypeError(check.wrong("weight", "a W4Weight", type(weight).__name__))
        check.on_device("weight", weight.device)
        check_activation(check.operator, activation)
        layer = cls(weight.shape[1], weight.shape[0], bias=False, device="meta", activation=activation)
        layer._copy_bias(check, bias)
        layer._hold(deepcopy(weight.prepack()))
        return layer

    @property
    def quantized_weight(self) -> W4Weight:
        tensors = self.weight_codes, self.weight_scales, self.weight_zeros
        shape = self.out_features, self.in_features
        return W4Weight(*tensors, shape, self.group_size, self.layout, self.weight_order)

    def forward(self, input: Tensor) -> Tensor:
        return linear_w4(input, self.quantized_weight, self.bias, activation=self.activation)

    def dequantize(self) -> Tensor:
        return self.quantized_weight.dequantize()

    @property
    def scheme(self) -> str:
        return "w4a8" if self.activation else "w4a16"

    def shard(self, dim: int, rank: int, world_size: int) -> Self:
        shard, part = begin_shard(self, dim, rank, world_size)
        shard._hold(deepcopy((take_rows if dim == 0 else take_inputs)(self.quantized_weight, part).prepack()))
        return shard

    def extra_repr(self) -> str:
        forms = ", act_order=True" * (self.weight_order is not None) + ", activation=int8" * bool(self.activation)
        return f"{super().extra_repr()}, group_size={self.group_size}{forms}, layout={self.layout}"

    def _quantize(self, slabs: Iterable[Tensor], config: QuantizationConfig) -> None:
        self.activation = "int8" if config.scheme == "w4a8" else None
        self._hold(_stack([W4Weight.quantize(slab, config.group_size, config.symmetric) for slab in slabs]).prepack())

    def _settings(self) -> Settings:
        return {"in_features": self.in_features, "activation": bool(self.activation)}

    def _hold(self, weight: W4Weight) -> None:
        self.group_size, self.layout = weight.group_size, weight.layout
        for name, tensor in ({"weight_order": None} | named_tensors(weight)).items():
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
        plain = named_tensors(self.quantized_weight.unpack())
        plain["group_size"] = self.weight_codes.new_tensor(self.group_size, dtype=torch.int64)
        destination.update({prefix + name: tensor for name, tensor in plain.items()})
        if not self.activation:  # Building a layer with `activation` is the way to run a W4A16 state as W4A8.
            del destination[prefix + "setting_activation"]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """PyTorch loads into a plain stand-in. Packing that into the resident buffers lets captured graphs see it."""
        metadata, _, missing, _, errors = args
        assign, resident = metadata.get("assign_to_params_buffers", False), self.quantized_weight
        if (stored := state_dict.pop(prefix + "group_size", None)) is None:
            missing.append(prefix + "group_size")
        order = state_dict.get(prefix + "weight_order")
        if fault := group_size_fault(stored) or order_fault(order, self.in_features):
            errors.append(prefix + fault)
            return
        group_size = self.group_size if stored is None or stored.is_meta else int(stored)
        whole = all(prefix + name in state_dict for name in named_tensors(resident.stored))
        if not (assign and whole) and (fault := misfit(resident, group_size, order, whole)):
            errors.append(prefix + fault)
            return
        self._hold(blank(resident.shape, group_size, order) if assign and whole else resident.unpack())
        earlier_errors = len(errors)
        super()._load_from_state_dict(state_dict, prefix, *args)
        loaded = self.quantized_weight
        self._hold(resident)
        if len(errors) > earlier_errors:
            return
        if assign:  # Tensor by tensor, a weight may be left partly on the meta device, and cannot be packed yet.
            together = all(tensor.device == loaded.device for tensor in named_tensors(loaded).values())
            self._hold(loaded.prepack() if together else loaded)
            return
        for name, tensor in named_tensors(loaded.repack(resident.layout)).items():
            self.get_buffer(name).copy_(tensor)

    def __getstate__(self) -> dict[str, Any]:
        """Pickles are plain too, so that they open on any device."""
        plain = named_tensors(self.quantized_weight.unpack())
        return super().__getstate__() | {"_buffers": self._buffers | plain, "layout": PLAIN}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self.quantized_weight.prepack())

    def _reduce_for_process(self) -> tuple[Any, ...]:
        """As `W4Weight`'s: another process gets the resident tensors."""
        return object.__new__, (type(self),), super().__getstate__()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, cls._reduce_for_process)


ForkingPickler.register(LinearW4, LinearW4._reduce_for_process)


def _stack(parts: list[W4Weight]) -> W4Weight:
    """The rows of plain weights, as one."""
    codes, scales, zeros = map(torch.cat, zip(*((part.codes, part.scales, part.zeros) for part in parts), strict=True))
    return W4Weight(codes, scales, zeros, (len(codes), parts[0].shape[1]), parts[0].group_size)
