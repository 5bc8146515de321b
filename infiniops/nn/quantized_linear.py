"""The linear layer for a weight of any format."""

from typing import Any, Self

from torch import Tensor, nn

from ..backend import QuantizedWeight
from ..config import ConfigLike, QuantizationConfig
from ..device import DeviceLike, resolve_device
from ..formats.schemes import FORMATS
from ..ops.linear import linear as quantized_linear
from ..utils.checks import FLOATS, Checks
from ..utils.slices import own
from ..utils.weight_checks import check_float_weight
from .stored_settings import Settings
from .weight_module import WeightModule

_SUBCLASSES: dict[str, type["QuantizedLinear"]] = {}


def layer_class(scheme: str) -> type["QuantizedLinear"]:
    """The first subclass that lists the scheme, or else `QuantizedLinear` itself."""
    return _SUBCLASSES.get(scheme, QuantizedLinear)


class QuantizedLinear(WeightModule):
    """A linear layer whose weight is held, once, in buffers that `.to(dtype)` leaves alone.

    `QuantizedLinear.from_weight` and `from_float` build the right layer for any scheme: the subclass that has the
    scheme's own options, such as `LinearW4`, or else this class. Its state is `weight_<field>` for each of the weight's
    tensors, `setting_<field>` for each of its settings, `setting_in_features` and `bias`.
    """

    bias: nn.Parameter | None

    def __init__(self, linear: nn.Linear, config: QuantizationConfig, device: DeviceLike | None = None) -> None:
        super().__init__()
        if not isinstance(linear, nn.Linear):
            raise TypeError(
                "QuantizedLinear takes no sizes: use from_float or from_weight, or a class such as LinearW4"
            )
        device = None if device is None else resolve_device(device)
        weight = FORMATS[config.scheme].quantize_checked(linear.weight, config.group_size, config.symmetric, device)
        self._set_up(weight.prepack(), None if linear.bias is None else linear.bias.detach().to(device, copy=True))
        self.train(linear.training)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for scheme in cls.schemes:
            _SUBCLASSES.setdefault(scheme, cls)

    @classmethod
    def from_float(
        cls, linear: nn.Linear, config: ConfigLike | None = None, *, device: DeviceLike | None = None
    ) -> Self:
        """Quantize `linear` by rounding to nearest, on `device` or else where it is. It is left unchanged."""
        caller = f"{cls.__name__}.from_float"
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"{caller}: linear must be a torch.nn.Linear, got {type(linear).__name__}")
        config = cls._load_config(caller, config)
        check_float_weight(caller, linear.weight)
        return cls.from_checked(linear, config, device)

    @classmethod
    def from_checked(cls, linear: nn.Linear, config: QuantizationConfig, device: DeviceLike | None) -> Self:
        """As `from_float`, for a caller that has checked the weight and the config."""
        layer = cls._new(config.scheme)
        QuantizedLinear.__init__(layer, linear, config, device)
        return layer

    @classmethod
    def from_weight(cls, weight: QuantizedWeight, bias: Tensor | None = None) -> Self:
        """A layer with its own copies of a ready [N, K] `weight` and `bias` [N], on their device."""
        check = Checks(f"{cls.__name__}.from_weight")
        if not isinstance(weight, QuantizedWeight):
            raise TypeError(check.wrong("weight", "a QuantizedWeight", type(weight).__name__))
        if cls.schemes and weight.scheme not in cls.schemes:
            raise ValueError(check.wrong("weight", f"of the scheme {' or '.join(cls.schemes)}", weight.scheme))
        if len(weight.shape) != 2:
            raise ValueError(check.wrong("weight", "of shape [N, K]", list(weight.shape)))
        check.on_device("weight", weight.device)
        layer = cls._new(weight.scheme)
        nn.Module.__init__(layer)
        layer._set_up(weight.prepack().map_tensors(own), None)
        layer._copy_bias(check, bias)
        return layer

    @property
    def is_plain_linear(self) -> bool:
        """Whether `forward` is `linear` on the `quantized_weight` and the bias, with no option of the layer's own."""
        return True

    def forward(self, input: Tensor) -> Tensor:
        return quantized_linear(input, self.quantized_weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        if self.schemes:  # The name of the class tells the scheme.
            return sizes
        settings = {"scheme": self.scheme} | self.quantized_weight.settings | {"layout": self._layout()}
        return ", ".join([sizes, *(f"{name}={value}" for name, value in settings.items())])

    @classmethod
    def _new(cls, scheme: str) -> Self:
        """An uninitialized layer, since the constructors of the subclasses take sizes and not a weight."""
        kind: Any = layer_class(scheme) if cls is QuantizedLinear else cls
        layer: Self = kind.__new__(kind)
        return layer

    def _set_up(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        self.out_features, self.in_features = weight.shape
        self._hold(weight)
        self._set_up_scheme(weight.scheme)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))

    def _set_up_scheme(self, scheme: str) -> None:
        """Set whatever a new layer needs besides its weight and bias."""
        self.scheme = scheme

    def _copy_bias(self, check: Checks, bias: Tensor | None) -> None:
        if bias is not None:
            check.tensor("bias", bias, FLOATS, (self.out_features,))
            self.bias = nn.Parameter(own(bias), requires_grad=False)

    def _settings(self) -> Settings:
        return {"in_features": self.in_features, **self.quantized_weight.settings}
