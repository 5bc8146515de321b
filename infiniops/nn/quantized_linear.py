"""What the quantized linear layers share."""

from collections.abc import Iterable
from typing import Any, Self

from torch import Tensor, nn

from ..config import ConfigLike, QuantizationConfig
from ..device import DeviceLike, resolve_device
from ..formats.block_scales import BLOCK
from ..formats.w4 import check_weight
from ..utils.checks import FLOATS, Checks
from .parallel.slices import own
from .quantized_module import QuantizedModule
from .stored_settings import Settings, store_settings, take_settings

_SLAB = 2**24
"""How many weights are quantized at once: each takes several float32 temporaries."""


class QuantizedLinear(QuantizedModule):
    """A linear layer whose weight is held, once, in buffers that `.to(dtype)` leaves alone."""

    bias: nn.Parameter | None

    def __init__(self, linear: nn.Linear, config: QuantizationConfig, device: DeviceLike | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        rows = BLOCK * max(1, _SLAB // (BLOCK * (self.in_features or 1)))
        self._quantize((slab.to(device) for slab in linear.weight.detach().split(rows)), config)
        bias = None if linear.bias is None else linear.bias.detach().to(device, copy=True)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
        self.train(linear.training)

    @classmethod
    def from_float(
        cls, linear: nn.Linear, config: ConfigLike | None = None, *, device: DeviceLike | None = None
    ) -> Self:
        """Quantize `linear` by rounding to nearest, on `device` or else where it is. It is left unchanged."""
        caller = f"{cls.__name__}.from_float"
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"{caller}: linear must be a torch.nn.Linear, got {type(linear).__name__}")
        config = cls._load_config(caller, config)
        check_weight(caller, linear.weight)
        return cls._from_checked(linear, config, device)

    @classmethod
    def _from_checked(cls, linear: nn.Linear, config: QuantizationConfig, device: DeviceLike | None) -> Self:
        layer = cls.__new__(cls)
        QuantizedLinear.__init__(layer, linear, config, None if device is None else resolve_device(device))
        return layer

    def dequantize(self) -> Tensor:
        """The weight, as float32 [out_features, in_features]."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    @property
    def scheme(self) -> str:
        """Which of `schemes` it has."""
        raise NotImplementedError

    def _copy_bias(self, check: Checks, bias: Tensor | None) -> None:
        if bias is not None:
            check.tensor("bias", bias, FLOATS, (self.out_features,))
            self.bias = nn.Parameter(own(bias), requires_grad=False)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        stored = store_settings(self._settings(), next(self.buffers()).device)
        destination.update({prefix + name: tensor for name, tensor in stored.items()})

    def _prepare_state(self, state_dict: dict[str, Any], prefix: str) -> str | None:
        """Other settings are refused. If the layer took them, a captured graph would keep the old ones."""
        other_settings = take_settings(state_dict, prefix, self._settings())
        return super()._prepare_state(state_dict, prefix) or other_settings

    def _settings(self) -> Settings:
        """Those that its state must record."""
        raise NotImplementedError

    def _quantize(self, slabs: Iterable[Tensor], config: QuantizationConfig) -> None:
        """Register the buffers that hold a weight, which comes in slabs of whole blocks of rows."""
        raise NotImplementedError
