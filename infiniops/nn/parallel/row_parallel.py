"""Row-parallel layers: shards that all-reduce their results over a process group.

Each is a subclass of the layer that was sharded, so module names and state dicts stay as they were.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from ..experts import Experts
from ..linear_8bit import LinearFP8, LinearW8A8
from ..linear_w4 import LinearW4
from ..quantized_linear import QuantizedLinear
from .float_experts import FloatExpertsShard


@torch.library.custom_op("infiniops::all_reduce_", mutates_args=["tensor"])
def _all_reduce_(tensor: Tensor, group_name: str) -> None:
    """An all-reduce that declares its write and includes the wait. PyTorch's does neither, so a trace would drop it."""
    dist.all_reduce(tensor, group=_find_group(group_name))


class RowParallel(nn.Module):
    """A shard whose result is summed over the ranks.

    A shard of the outputs, such as a vocabulary-parallel head, pads its result with zeros, which makes the sum an
    all-gather.
    """

    group_name: str
    """The process group is held by name, because a group cannot be copied or pickled."""
    margins: tuple[int, int]
    """How many outputs the ranks before and after this one have. Both are 0 for a shard of the inputs."""

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        output: Tensor = super().forward(*inputs, **named)
        output = pad(output, self.margins) if any(self.margins) else output
        _all_reduce_(output, self.group_name)
        return output


class RowParallelLinear(RowParallel, nn.Linear):
    pass


class RowParallelQuantizedLinear(RowParallel, QuantizedLinear):
    pass


class RowParallelLinearW8A8(RowParallel, LinearW8A8):
    pass


class RowParallelLinearFP8(RowParallel, LinearFP8):
    pass


class RowParallelLinearW4(RowParallel, LinearW4):
    pass


class RowParallelExperts(RowParallel, Experts):
    pass


class RowParallelFloatExperts(RowParallel, FloatExpertsShard):
    pass


_ROW_PARALLEL = {kind.__bases__[1]: kind for kind in RowParallel.__subclasses__()}


def sum_over_(shard: Any, group: "dist.ProcessGroup", dim: int) -> None:
    """Have this rank's `shard(dim, ...)` return the whole layer's result. A shard of experts counts as `dim` 1."""
    others = (group.rank(), group.size() - 1 - group.rank())
    shard.__class__, shard.group_name = _ROW_PARALLEL[type(shard)], group.group_name
    shard.margins = tuple(0 if dim == 1 else ranks * shard.out_features for ranks in others)


def group_of(model: nn.Module) -> "dist.ProcessGroup | None":
    """The process group that a model is sharded over."""
    return next((_find_group(each.group_name) for each in model.modules() if isinstance(each, RowParallel)), None)


def is_sharded(model: nn.Module) -> bool:
    """Whether a model has row-parallel layers, even if their process group has ended."""
    return any(isinstance(each, RowParallel) for each in model.modules())


def _find_group(name: Any) -> "dist.ProcessGroup":
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined]
