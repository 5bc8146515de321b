"""The base of the formats whose tensors a backend may rearrange for its kernels."""

from functools import partial
from inspect import get_annotations
from typing import Any, Self

import torch

from ..backend import ACT_ORDER, NO_OPTIONS, PLAIN, Call, Gemm, Layout, Mixture, QuantizedWeight, scheme_options
from ..device import Device, describe_device
from ..runtime.dispatch import choose_layout, find_layout, forced_backend
from ..utils.slices import own


class PackableWeight(QuantizedWeight):
    """A format with the field `layout: str = PLAIN`, which names the backend's `Layout` that its tensors are in.

    A layout rearranges one matrix at a time, and leaves the `shared_fields` alone.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        formats = (base for base in cls.__mro__ if issubclass(base, PackableWeight))
        if not any("layout" in get_annotations(base) for base in formats):
            raise TypeError(f"{cls.__name__}: a PackableWeight needs the field `layout: str = PLAIN`")

    def _prepack(self, scale_dtype: torch.dtype) -> Self:
        describe = self._decode_call if len(self.shape) == 2 else self._experts_call
        layout = choose_layout(describe(describe_device(self.device)), forced_backend(), self.scheme)
        return self.repack(PLAIN if layout is None else layout.name)

    def repack(self, layout: str) -> Self:
        return self if layout == self.layout else self._map_matrices(partial(PackableWeight._repack, layout=layout))

    def _decode_call(self, device: Device) -> Call:
        """The GEMM of one token by the plain weight. The backend that would serve it chooses the layout."""
        return Call(
            "linear", device, torch.bfloat16, 1, Gemm(*self.stored.shape[-2:]), PLAIN, scheme_options(self.scheme)
        )

    def _experts_call(self, device: Device) -> Call:
        """The `moe` of one token by the plain stack. A stack cannot tell which projection it is, so it poses as `down`.

        A backend whose `moe` reads a layout should therefore accept or decline a layer whatever its sizes.
        """
        options = scheme_options(self.scheme) | (NO_OPTIONS if self.stored is self else ACT_ORDER)
        experts, hidden, intermediate = self.shape
        return Call("moe", device, torch.bfloat16, 1, Mixture(experts, hidden, intermediate, 1), PLAIN, options)

    def _find_layout(self, name: str) -> Layout:
        return find_layout(name, describe_device(self.device))

    def _repack(self, layout: str) -> Self:
        if layout == PLAIN:
            tensors = self._find_layout(self.layout).unpack(self.stored)
        elif self.scheme in (found := self._find_layout(layout)).schemes:
            tensors = found.pack(self.stored.unpack())
        else:
            raise ValueError(f"the layout {layout!r} is for {' and '.join(found.schemes)} weights, not {self.scheme}")
        names = [name for name in self.tensors if name not in self.shared_fields]
        return self._with(layout=layout, **dict(zip(names, map(own, tensors), strict=True)))
