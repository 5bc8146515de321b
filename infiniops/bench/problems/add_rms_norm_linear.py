"""The first GEMM of an MLP block, with its residual addition, norm and gate."""

from functools import partial

import torch
from torch import Tensor

from ...ops.add_rms_norm_linear import add_rms_norm_linear
from ...runtime.dispatch import use_backend
from .linear import Linear
from .problem import Entry


class AddRMSNormLinear(Linear):
    """`x` is the residual, and N counts the rows of both the gate and up."""

    def __init__(self, device: torch.device, scheme: str, m: int, n: int, k: int) -> None:
        super().__init__(device, scheme, m, n, k)
        addend, norm_weight = self._normal(m, k), self._normal(k)
        self.nbytes += 2 * addend.nbytes + norm_weight.nbytes - m * n // 2 * self.x.itemsize
        self._function = partial(add_rms_norm_linear, self.x, addend, norm_weight, gated=True)

    def entry(self) -> Entry:
        return Entry(self._function, (self.weight.prepack(),), lambda results: results[0])

    def reference(self) -> Tensor:
        """The intermediate values are rounded to bfloat16, as the operator's definition says."""
        with use_backend("reference"):
            return self._function(self.weight)[0].float()
