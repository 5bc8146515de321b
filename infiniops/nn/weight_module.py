"""Holding a `QuantizedWeight` of any format in a module's buffers."""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ..backend import PLAIN, QuantizedWeight
from ..config import ConfigLike, QuantizationConfig
from ..formats.integer import IntegerWeight
from ..formats.packable import PackableWeight
from ..formats.schemes import FORMATS
from ..utils.slices import own
from .quantized_module import QuantizedModule
from .shards import begin_shard


def buffer_name(field: str) -> str:
    return f"weight_{field}"


def buffers_of(weight: QuantizedWeight) -> dict[str, Tensor]:
    """A weight's tensors under the names that they have in a module and in its state dict."""
    return {buffer_name(field): tensor for field, tensor in weight.tensors.items()}


class WeightModule(QuantizedModule):
    """A module with one copy of one weight, prepacked for its device. State dicts and pickles hold the plain layout.

    Each of the weight's tensors is a buffer `weight_<field>`, and each of its settings is an attribute.
    """

    schemes: ClassVar[tuple[str, ...]] = ()
    """The schemes that the class can hold, with its default first. A class that lists none holds any."""

    scheme: str
    layout: str
    """Only a module whose format is a `PackableWeight` has this."""
    in_features: int
    out_features: int

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, cls._reduce_for_process)

    @property
    def quantized_weight(self) -> QuantizedWeight:
        """The weight, made of the module's own tensors."""
        kind = FORMATS[self.scheme]
        tensors = [getattr(self, buffer_name(field)) for field in kind.tensor_fields]
        settings = [getattr(self, field) for field in kind.setting_fields]
        return kind.from_fields(self._weight_shape(), self._layout(), tensors, settings)

    def dequantize(self) -> Tensor:
        """The weight in float32: [out_features, in_features], or a stack of those for experts."""
        return self.quantized_weight.dequantize()

    def shard(self, dim: int, rank: int, world_size: int) -> Self:
        """A layer with its own copy of one of `world_size` equal slices, in which no weight changes.

        `dim` 0 splits the outputs (column-parallel). `dim` 1 splits the inputs (row-parallel): each shard takes its
        slice of them, the results add up to the whole layer's, and only rank 0 has the bias. Scales that are found for
        each token are then found for each slice of it, so the sum differs from the whole by the activations' rounding,
        which is no coarser.
        """
        weight = self.quantized_weight
        shard, _ = begin_shard(self, dim, rank, world_size, weight.block)
        shard._hold(weight.shard(dim, rank, world_size).prepack())
        for name, tensor in self._buffers.items():
            if name not in shard._buffers:  # Such as a static input scale, which serves every slice.
                shard.register_buffer(name, None if tensor is None else own(tensor))
        return shard

    @classmethod
    def _load_config(cls, caller: str, config: ConfigLike | None) -> QuantizationConfig:
        if config is None:
            return QuantizationConfig(cls.schemes[0]) if cls.schemes else QuantizationConfig()
        config = QuantizationConfig.load(config)
        if cls.schemes and config.scheme not in cls.schemes:
            raise ValueError(f"{caller}: the config's scheme must be {' or '.join(cls.schemes)}, got {config.scheme}")
        return config

    def _weight_shape(self) -> tuple[int, ...]:
        return self.out_features, self.in_features

    def _layout(self) -> str:
        return self.layout if issubclass(FORMATS[self.scheme], PackableWeight) else PLAIN

    def _hold(self, weight: QuantizedWeight) -> None:
        """Take a weight of the module's scheme and shape, with no copy."""
        vars(self).update(weight.settings)
        if isinstance(weight, PackableWeight):
            self.layout = weight.layout
        for field in weight.tensor_fields:
            self.register_buffer(buffer_name(field), getattr(weight, field))

    def _repack(self, weight: QuantizedWeight) -> None:
        if weight.layout != self._layout():
            self._hold(weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A layout belongs to one kind of hardware, so the weight travels plain."""
        weight = self.quantized_weight
        if fn(torch.empty(0, dtype=torch.uint8, device=weight.device)).device == weight.device:
            return super()._apply(fn, recurse)
        self._repack(weight.unpack())
        del weight  # Each tensor is then freed as soon as it has moved.
        super()._apply(fn, recurse)
        self._repack(self.quantized_weight.prepack())
        return self

    def _is_equivalent(self, setting: str, value: Any) -> bool:
        weight = self.quantized_weight
        return setting == "group_size" and isinstance(weight, IntegerWeight) and weight.has_groups_of(value)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: tensor for name, tensor in self._plain_buffers().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """PyTorch loads into a plain stand-in. Packing that into the resident buffers lets captured graphs see it."""
        metadata, _, missing, _, errors = args
        assign, resident = metadata.get("assign_to_params_buffers", False), self.quantized_weight
        if not isinstance(resident, PackableWeight):
            super()._load_from_state_dict(state_dict, prefix, *args)
            return
        if isinstance(stand_in := self._stand_in(state_dict, prefix, assign, missing), str):
            errors.append(prefix + stand_in)
            return
        self._hold(stand_in)
        earlier_errors = len(errors)
        super()._load_from_state_dict(state_dict, prefix, *args)
        loaded = self.quantized_weight
        self._hold(resident)
        if len(errors) > earlier_errors:
            return
        if assign:  # Loaded tensor by tensor, a weight may be left partly on the meta device, and cannot be packed yet.
            together = all(tensor.device == loaded.device for tensor in loaded.tensors.values())
            self._hold(loaded.prepack() if together else loaded)
            return
        for name, tensor in buffers_of(loaded.repack(resident.layout)).items():
            self.get_buffer(name).copy_(tensor)

    def _stand_in(
        self, state_dict: dict[str, Any], prefix: str, assign: bool, missing: list[str]
    ) -> QuantizedWeight | str:
        """The plain weight that a state is loaded into, or the reason that the state does not fit."""
        weight = self.quantized_weight
        given = {field for field in weight.tensor_fields if prefix + buffer_name(field) in state_dict}
        # With `strict=False` PyTorch would pass over an act-order that only one side has, and mix up the columns.
        odd = (given ^ weight.tensors.keys()) & {*weight.shared_fields}
        if odd and given >= weight.stored.tensors.keys():
            return f"{buffer_name(min(odd))} must be in both the state and the layer, or in neither"
        return weight.unpack()

    def _plain_buffers(self) -> dict[str, Tensor]:
        """The plain counterparts of the buffers that are in a backend's layout."""
        return {} if self._layout() == PLAIN else buffers_of(self.quantized_weight.unpack())

    def __getstate__(self) -> dict[str, Any]:
        state = self._state_with(self._plain_buffers())
        return state if self._layout() == PLAIN else state | {"layout": PLAIN}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._repack(self.quantized_weight.prepack())

    def _reduce_for_process(self) -> tuple[Any, ...]:
        """`multiprocessing` gets the resident tensors, which it shares, as it does a `QuantizedWeight`'s."""
        return object.__new__, (type(self),), self._state_with({})
