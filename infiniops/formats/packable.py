"""The base of the formats whose tensors a backend may rearrange for its kernels."""

from functools import partial
from inspect import get_annotations
from typing import Any, Self

import torch

from ..backend import PLAIN, Call, Gemm, QuantizedWeight, scheme_options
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

    def prepack(self) -> Self:
        layout = choose_layout(self._decode_call(describe_device(self.device)), forced_backend(), self.scheme)
        return self.repack(PLAIN if layout is None else layout.name)

    def repack(self, layout: str) -> Self:
        return self if layout == self.layout else self._map_matrices(partial(PackableWeight._repack, layout=layout))

    def _decode_call(self, device: Device) -> Call:
        """The GEMM of one token by the plain weight. The backend that would serve it chooses the layout."""
        return Call(
            "linear", device, torch.bfloat16, 1, Gemm(*self.stored.shape[-2:]), PLAIN, scheme_options(self.scheme)
        )

    def _repack(self, layout: str) -> Self:
        device = describe_device(self.device)
        if layout == PLAIN:
            tensors = find_layout(self.layout, device).unpack(self.stored)
        elif self.scheme in (found := find_layout(layout, device)).schemes:
            tensors = found.pack(self.stored.unpack())
        else:
            raise ValueError(f"the layout {layout!r} is for {' and '.join(found.schemes)} weights, not {self.scheme}")
        names = [name for name in self.tensors if name not in self.shared_fields]
        return self._with(layout=layout, **dict(zip(names, map(own, tensors), strict=True)))
