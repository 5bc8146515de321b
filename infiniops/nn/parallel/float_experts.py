"""One rank's shard of experts that stay in floating point, in the module that `transformers` defines for them."""

from typing import Any

import torch
from torch import Tensor, nn

from ...utils.arithmetic import ceil_div
from ...utils.slices import own
from ..expert_shards import Split, gate_and_up


class FloatExpertsShard(nn.Module):
    """Cuts the parameters of a module in place, and wraps it. The results add up as those of `Experts.shard` do."""

    def __init__(self, experts: Any, rank: int, world_size: int, expert_parallel: bool) -> None:
        super().__init__()
        split = split_of_float(experts, expert_parallel)
        part = split.part(rank, world_size)
        if expert_parallel:
            kept = {name: tensor[part] for name, tensor in experts.named_parameters()}
            experts.num_experts = part.stop - part.start
        else:
            kept = _take_width(experts, part, split.intermediate)
        for name, tensor in kept.items():
            setattr(experts, name, nn.Parameter(own(tensor), requires_grad=False))
        self.experts, self.first_expert = experts, part.start if expert_parallel else None

    def forward(self, hidden: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        if self.first_expert is not None:  # Not every implementation can skip an id, so other ranks' get no weight.
            shifted = expert_ids - self.first_expert
            expert_ids = shifted.clamp(0, self.experts.num_experts - 1)
            expert_weights = expert_weights.where(expert_ids == shifted, 0)
        output: Tensor = self.experts(hidden, expert_ids, expert_weights)
        return output


def split_of_float(experts: Any, expert_parallel: bool, block: tuple[int, int] = (1, 1)) -> Split:
    """The split of a float module, or of the `Experts` that it becomes with these blocks, which pad its width."""
    down = experts.down_proj
    intermediate = block[0] * ceil_div(down.shape[1 if experts.is_transposed else 2], block[0])
    return Split(len(down), intermediate, block, expert_parallel)


def _take_width(experts: Any, part: slice, intermediate: int) -> dict[str, Tensor]:
    """gpt-oss stores its matrices transposed, and interleaves gate and up."""
    rows = gate_and_up(part, intermediate) if experts.is_concatenated else [slice(2 * part.start, 2 * part.stop)]
    outputs, inputs = (2, 1) if experts.is_transposed else (1, 2)

    def take(tensor: Tensor, dim: int, parts: Any) -> Tensor:
        return torch.cat([tensor.narrow(dim, each.start, each.stop - each.start) for each in parts], dim)

    kept = {"gate_up_proj": take(experts.gate_up_proj, outputs, rows)}
    kept["down_proj"] = take(experts.down_proj, inputs, [part])
    if experts.has_bias:
        kept["gate_up_proj_bias"] = take(experts.gate_up_proj_bias, 1, rows)
        kept["down_proj_bias"] = experts.down_proj_bias if part.start == 0 else torch.zeros_like(experts.down_proj_bias)
    return kept
