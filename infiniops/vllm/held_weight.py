"""Keeping a quantized weight in a layer's parameters, so that vLLM offloads and reloads it as it does its own."""

from typing import Any

from torch import nn

from ..backend import QuantizedWeight
from ..formats.integer import IntegerWeight
from . import record
from .interfaces import replace_parameter


class HeldWeight:
    """It remembers how to put the weight together, and holds no tensor itself."""

    _form: tuple[Any, ...] | None = None

    def store(self, layer: nn.Module, weight: QuantizedWeight, *names: str | None) -> None:
        """Prepack the weight, and let its tensors replace the parameters of these names, in the order of its fields.

        Integer weights' scales keep their parameter's dtype, in which those of any later reload are exact too.
        """
        if isinstance(weight, IntegerWeight):
            weight = weight.prepack(getattr(layer, str(names[1])).dtype)
        else:
            weight = weight.prepack()
        shapes = {name: (each.shape, each.dtype) for name, each in weight.tensors.items()}
        form = weight.scheme, weight.layout, weight.settings, shapes
        if self._form not in (None, form):  # Compiled and captured graphs would go on reading the old form.
            raise ValueError("InfiniOps cannot reload a layer whose act-order now needs other padding: restart vLLM")
        record.decided(form)
        self._form, self._format, self._shape, self._layout = form, type(weight), weight.shape, weight.layout
        self._settings = tuple(weight.settings.values())
        self._names = (*names, *[None] * (len(weight.tensor_fields) - len(names)))
        for name, field in zip(self._names, weight.tensor_fields, strict=True):
            if name:
                replace_parameter(layer, name, getattr(weight, field))

    def of(self, layer: nn.Module) -> QuantizedWeight:
        tensors = [getattr(layer, name) if name else None for name in self._names]
        return self._format.from_fields(self._shape, self._layout, tensors, self._settings)
