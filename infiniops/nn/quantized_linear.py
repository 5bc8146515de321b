"""What the quantized linear layers share."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ..config import ConfigLike, QuantizationConfig
from ..device import DeviceLike
from ..w4_weight import check_finite


class QuantizedLinear(nn.Module):
    """A linear layer whose weight is held, once, in buffers that `.to(dtype)` leaves alone."""

    scheme: ClassVar[str]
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
        config = QuantizationConfig(cls.scheme) if config is None else QuantizationConfig.load(config)
        if config.scheme != cls.scheme:
            raise ValueError(f"{caller}: the config's scheme must be {cls.scheme!r}, got {config.scheme!r}")
        check_finite(caller, linear.weight)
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        stored = [buffer for buffer in self._buffers.values() if buffer is not None]

        def keep_dtype(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype != tensor.dtype and any(tensor is buffer for buffer in stored):
                return tensor.to(converted.device)
            return converted

        return super()._apply(keep_dtype, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Scales of any float dtype become float32. Codes of another dtype are refused: a cast would corrupt them."""
        errors: list[str] = args[-1]
        for name, buffer in self.named_buffers(recurse=False):
            if not isinstance(given := state_dict.get(prefix + name), Tensor):
                continue
            if given.is_floating_point() and buffer.is_floating_point():
                given = given.to(buffer.dtype)
            if given.dtype != buffer.dtype:
                errors.append(f"{prefix}{name} must be {buffer.dtype}, got {given.dtype}")
                return
            if given.shape != buffer.shape:
                errors.append(f"{prefix}{name} must be of shape {list(buffer.shape)}, got {list(given.shape)}")
                return
            state_dict[prefix + name] = given.contiguous()
        with torch.no_grad():
            super()._load_from_state_dict(state_dict, prefix, *args)
