"""How the GEMM reads a weight, in panels or in the plain layout."""

from infiniops.formats.block_scales import BLOCK

from ..jit.instructions import transpose
from ..jit.vectors import (
    I8,
    I32,
    Element,
    Pointer,
    Value,
    Variable,
    as_value,
    loop,
    minimum,
    stack_array,
    target,
    vector,
    when,
    zeros,
)
from ..jit.views import View
from .panel_layout import PANEL, STEP
from .tiling import Tiling


class Reader:
    """Reads one expert's [n, k] weight for some vectors of outputs, from `first` on. Outputs past n hold anything."""

    def __init__(self, codes: View, tiling: Tiling, expert: Value, first: Value, n: Value, k: Value) -> None:
        self._codes, self._tiling, self._expert, self._n = codes, tiling, expert, n
        self.row_bytes = (k * tiling.format.code_bits + 7) // 8
        self._outputs = [first + index * target().lanes for index in range(tiling.vectors)]

    @property
    def step(self) -> int:
        """How many words of each output one `load` takes. It divides a chunk."""
        raise NotImplementedError

    def start(self, output: Value) -> Pointer:
        """The first byte of the codes of a tile that begins at this output."""
        raise NotImplementedError

    def load(self, index: int, word: Value) -> list[Value]:
        """Load one of the vectors' words, from this one on."""
        raise NotImplementedError

    def of_group(self, tensor: View, group: Value, index: int, element: Element) -> Value:
        """Load a group's scales or zero points for one of the vectors."""
        raise NotImplementedError


class PanelReader(Reader):
    @property
    def step(self) -> int:
        return STEP * self._tiling.format.code_bits // 32

    def start(self, output: Value) -> Pointer:
        return self._codes.pointer(I8, self._expert, output // PANEL, 0, 0)

    def load(self, index: int, word: Value) -> list[Value]:
        return [self.of_group(self._codes, word + each, index, I32) for each in range(self.step)]

    def of_group(self, tensor: View, group: Value, index: int, element: Element) -> Value:
        output = self._outputs[index]
        panel = tensor.pointer(element, self._expert, minimum(output, self._n - 1) // PANEL, 0, 0)
        return (panel + output % PANEL).load(group * PANEL)


class RowReader(Reader):
    """The plain layout has a row for each output, so a vector is loaded from each row and the square is transposed."""

    @property
    def step(self) -> int:
        return min(target().lanes, self._tiling.chunk * self._tiling.format.code_bits // 32)

    def start(self, output: Value) -> Pointer:
        return self._codes.pointer(I8, self._expert, output, 0)

    def load(self, index: int, word: Value) -> list[Value]:
        """At the weight's edges the square is first copied among zeros, so that no load leaves the tensor."""
        lanes, corner = target().lanes, self.start(self._outputs[index]) + 4 * word
        rows, row_bytes = self._n - self._outputs[index], self.row_bytes - 4 * word
        address, pitch = Variable(corner.address), Variable(self._codes.strides[-2])
        with when((rows < lanes) | (row_bytes < 4 * lanes)):
            edge = stack_array(I32, lanes * lanes)
            for row in loop(0, lanes):
                edge[row * lanes] = zeros(I32)
            for row in loop(0, minimum(rows, lanes)):
                for byte in loop(0, minimum(row_bytes, 4 * lanes)):
                    edge.view(I8)[4 * lanes * row + byte] = corner[row * pitch.value + byte]
            address.value, pitch.value = edge.address, as_value(4 * lanes)
        square = [(Pointer.at(address.value, I8) + row * pitch.value).view(I32).load() for row in range(lanes)]
        return transpose(square)[: self.step]

    def of_group(self, tensor: View, group: Value, index: int, element: Element) -> Value:
        outputs = (minimum(self._outputs[index] + lane, self._n - 1) for lane in range(target().lanes))
        return vector([tensor.pointer(element, self._expert, output, group)[0] for output in outputs])


class BlockReader(RowReader):
    """As `RowReader`, for a weight with one scale for each block of outputs."""

    def of_group(self, tensor: View, group: Value, index: int, element: Element) -> Value:
        return tensor.pointer(element, self._expert, self._outputs[0] // BLOCK, group)[0]
