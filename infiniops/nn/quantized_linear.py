"""What the quantized linear layers share."""

from typing import Self

from torch import Tensor, nn

from ..config import ConfigLike, QuantizationConfig
from ..device import DeviceLike
from ..w4_weight import check_finite
from .quantized_module import QuantizedModule


class QuantizedLinear(QuantizedModule):
    """A linear layer whose weight is held, once, in buffers that `.to(dtype)` leaves alone."""

    bias: nn.Parameter | None

    def __init__(self, linear: nn.Linear, config: QuantizationConfig, device: DeviceLike | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self._quantize(linear.weight.detach().to(device), config)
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
        check_finite(caller, linear.weight)
        return cls._from_checked(linear, config, device)

    @classmethod
    def _from_checked(cls, linear: nn.Linear, config: QuantizationConfig, device: DeviceLike | None) -> Self:
        layer = cls.__new__(cls)
        QuantizedLinear.__init__(layer, linear, config, device)
        return layer

    def dequantize(self) -> Tensor:
        """The weight, as float32 [out_features, in_features]."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _quantize(self, weight: Tensor, config: QuantizationConfig) -> None:
        """Register the buffers that hold `weight`."""
        raise NotImplementedError
