"""The CPU's 4-bit layout: panels of 64 outputs, which are innermost so that the SIMD lanes run across them.

codes   int32   [panel, word, output]     words as in the plain layout
scales  float32 [panel, group, output]
zeros   uint8   likewise
"""

from torch import Tensor
from torch.nn.functional import pad

from infiniops.backend import Layout
from infiniops.formats.w4 import W4Weight
from infiniops.utils.arithmetic import ceil_div

PANEL = 64


def _pack(weight: W4Weight) -> tuple[Tensor, Tensor, Tensor]:
    n = weight.shape[0]

    def by_panel(rows: Tensor) -> Tensor:
        return pad(rows, (0, 0, 0, -n % PANEL)).view(ceil_div(n, PANEL), PANEL, rows.shape[1]).mT

    return by_panel(weight.codes), by_panel(weight.scales), by_panel(weight.zeros)


def _unpack(weight: W4Weight) -> tuple[Tensor, Tensor, Tensor]:
    def by_row(panels: Tensor) -> Tensor:
        return panels.mT.flatten(0, 1)[: weight.shape[0]]

    return by_row(weight.codes), by_row(weight.scales), by_row(weight.zeros)


PANELS = Layout("cpu_panels", _pack, _unpack)
