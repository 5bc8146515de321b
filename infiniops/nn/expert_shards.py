"""Which part of a layer of experts a rank holds, and how its weights are cut.

Tensor parallelism gives each rank a slice of every expert's intermediate width. Expert parallelism gives it whole
experts. Either way the ranks' results add up to the layer's, so their parts need not be of one size.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..backend import QuantizedWeight
from ..utils.arithmetic import ceil_div

_ALIGNMENT = 32
"""Slices start at multiples of this where there are enough, so that the kernels' loads stay aligned."""


class Stacks(NamedTuple):
    """The weights and biases of a layer of experts, as `moe` takes them."""

    gate_up: QuantizedWeight
    down: QuantizedWeight
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def take_experts(self, part: slice) -> Self:
        """A view of some experts, in the same layout."""
        gate_up, down = (
            each.map_tensors(lambda tensor: tensor[part])._with(shape=(part.stop - part.start, *each.shape[1:]))
            for each in (self.gate_up, self.down)
        )
        gate_up_bias, down_bias = (None if each is None else each[part] for each in self[2:])
        return type(self)(gate_up, down, gate_up_bias, down_bias)

    def take_width(self, part: slice) -> Self:
        """Some of each expert's intermediate channels. Only the first slice has `down_bias`, so it is added once."""
        halves = gate_and_up(part, self.down.shape[2])

        def take_rows(matrix: QuantizedWeight) -> QuantizedWeight:
            plain = matrix.unpack()
            return plain.concat([plain._slice(0, half) for half in halves])

        gate_up = self.gate_up._map_matrices(take_rows)
        down = self.down._map_matrices(lambda matrix: matrix.unpack()._slice(1, part))
        bias = None if self.gate_up_bias is None else torch.cat([self.gate_up_bias[:, half] for half in halves], dim=1)
        return type(self)(gate_up, down, bias, self.down_bias if part.start == 0 else None)

    def in_stored_order(self) -> Self:
        """The same layer with no act-order on `down`, whose groups a slice then keeps whole.

        The order of the intermediate channels is free, so the rows of `gate_up` take that of `down`'s stored columns.
        A padding column gets rows of zeros, which every gating turns into zero.
        """
        if (order := self.down.tensors.get("order")) is None:
            return self
        experts, hidden, intermediate = self.down.shape
        rows, padding = torch.cat([order, order + intermediate], dim=1).long(), order.repeat(1, 2) < 0
        stack = torch.arange(experts, device=rows.device)[:, None]

        def gather(tensor: Tensor) -> Tensor:
            return tensor[stack, rows].masked_fill_(padding.view(*rows.shape, *[1] * (tensor.ndim - 2)), 0)

        plain = self.gate_up.unpack()
        by_row = {name: gather(each) for name, each in plain.tensors.items() if name not in plain.shared_fields}
        bias = None if self.gate_up_bias is None else gather(self.gate_up_bias)
        gate_up = plain._with(shape=(experts, rows.shape[1], hidden), **by_row)
        return type(self)(gate_up, self.down.stored, bias, self.down_bias)


class Split(NamedTuple):
    """How `experts` experts of an `intermediate` width are divided. `block` is their format's, or (1, 1)."""

    experts: int
    intermediate: int
    block: tuple[int, int]
    expert_parallel: bool

    def obstacle(self, world_size: int) -> str | None:
        """What the layer has that keeps it from being divided among this many ranks, or None."""
        if world_size == 1:
            return None
        if self.expert_parallel:
            return f"only {self.experts} experts" if self.experts < world_size else None
        unit = math.lcm(*self.block)
        if self.intermediate % self.block[0] == 0 and ceil_div(self.intermediate, unit) >= world_size:
            return None
        blocks = f" in blocks of {unit}" * (unit > 1)
        return f"an intermediate size of {self.intermediate}{blocks}, which expert parallelism would leave whole"

    def part(self, rank: int, world_size: int) -> slice:
        """A rank's experts or intermediate channels. The parts are as equal as whole blocks allow."""
        size, unit = (self.experts, 1) if self.expert_parallel else (self.intermediate, math.lcm(*self.block))
        if not self.expert_parallel and size >= world_size * math.lcm(unit, _ALIGNMENT):
            unit = math.lcm(unit, _ALIGNMENT)
        start, stop = (unit * (ceil_div(size, unit) * each // world_size) for each in (rank, rank + 1))
        return slice(start, min(stop, size))


def gate_and_up(part: slice, intermediate: int) -> Sequence[slice]:
    """The rows of `gate_up` that give these intermediate channels."""
    return part, slice(intermediate + part.start, intermediate + part.stop)
