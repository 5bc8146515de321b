"""Shards that add their results up over a process group. They are subclasses, so names and state dicts stay."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from ..linear_8bit import LinearFP8, LinearW8A8
from ..linear_w4 import LinearW4


@torch.library.custom_op("infiniops::all_reduce_", mutates_args=["tensor"])
def _all_reduce_(tensor: Tensor, group_name: str) -> None:
    """One operator that says what it writes and includes the wait. PyTorch's does neither, so a tape would drop it."""
    dist.all_reduce(tensor, group=_find_group(group_name))


class Summed(nn.Module):
    group_name: str
    """Unlike the group, it can be copied and pickled."""
    margins: tuple[int, int]
    """How many outputs the ranks before and after this one have, if outputs are what is split."""

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = super().forward(input)
        output = pad(output, self.margins) if any(self.margins) else output
        _all_reduce_(output, self.group_name)
        return output


class SummedLinear(Summed, nn.Linear):
    pass


class SummedLinearW8A8(Summed, LinearW8A8):
    pass


class SummedLinearFP8(Summed, LinearFP8):
    pass


class SummedLinearW4(Summed, LinearW4):
    pass


_SUMMED = {kind.__bases__[1]: kind for kind in Summed.__subclasses__()}


def sum_over_(shard: Any, group: "dist.ProcessGroup", dim: int) -> None:
    """Have this rank's `shard(dim, ...)` return the whole layer's result."""
    others = (group.rank(), group.size() - 1 - group.rank())
    shard.__class__, shard.group_name = _SUMMED[type(shard)], group.group_name
    shard.margins = tuple(0 if dim == 1 else ranks * shard.out_features for ranks in others)


def group_of(model: nn.Module) -> "dist.ProcessGroup | None":
    """The ranks that a model is sharded over."""
    return next((_find_group(each.group_name) for each in model.modules() if isinstance(each, Summed)), None)


def is_sharded(model: nn.Module) -> bool:
    """Even if its group has ended."""
    return any(isinstance(each, Summed) for each in model.modules())


def _find_group(name: Any) -> "dist.ProcessGroup":
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined]
