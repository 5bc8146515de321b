"""Tensor and expert parallelism: which slice of each layer a rank holds.

The split is Megatron-LM's. Q, K, V, gate and up are column-parallel, so a rank has whole heads and its own part of the
MLP's width. The projections after them are row-parallel and end in an all-reduce, so every rank has the same values
between the blocks. A family's `ShardingPlan` says which layer is which.

Experts are split by their width in the same way, or with expert parallelism into whole experts. Every rank has all the
tokens and routes them itself, so both end in one all-reduce, and no token is sent anywhere.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..config import QuantizationConfig
from ..device import DeviceLike, resolve_device
from ..formats.schemes import FORMATS
from ..nn import Experts, QuantizedLinear
from ..nn.parallel.float_experts import FloatExpertsShard, split_of_float
from ..nn.parallel.row_parallel import RowParallel, sum_over_
from ..nn.shards import shard_float
from ..utils.checks import Checks
from ..utils.slices import can_cut, own, sizes_that_work
from .registry import SHARDING_PLANS

_HEAD = "lm_head"


class Parallelism(NamedTuple):
    """The ranks that a model is split among, and whether they hold whole experts."""

    mesh: DeviceMesh
    expert_parallel: bool


def checked_parallelism(mesh: DeviceMesh | None, expert_parallel: bool) -> Parallelism | None:
    if not isinstance(expert_parallel, bool):
        raise TypeError(Checks("hf.load").wrong("expert_parallel", "True or False", repr(expert_parallel)))
    if mesh is None and expert_parallel:
        raise ValueError("hf.load: expert_parallel needs a mesh, whose ranks the experts are divided among")
    return None if mesh is None else Parallelism(mesh, expert_parallel)


def device_in(mesh: DeviceMesh, device: DeviceLike | None) -> torch.device:
    """Check the mesh, and return this rank's device."""
    check = Checks("hf.load")
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(check.wrong("mesh", "a torch DeviceMesh", type(mesh).__name__))
    if mesh.ndim != 1:
        raise ValueError(check.wrong("mesh", "of one dimension, such as mesh['tp']", f"the shape {list(mesh.shape)}"))
    if mesh.get_coordinate() is None:
        raise ValueError(f"hf.load: rank {mesh.get_rank()} is not in the mesh {mesh.mesh.tolist()}")
    device = resolve_device(mesh.device_type if device is None else device)
    if device.type != mesh.device_type:
        raise ValueError(check.wrong("device", f"of the mesh's kind, {mesh.device_type}", device))
    return device


class Sharding:
    """Applies a family's plan to a model. It refuses a model that does not fit the mesh before any layer loads.

    `shapes` gives N and K of each linear layer, and `configs` gives the config of each quantized layer or experts.
    """

    def __init__(
        self,
        model: Any,
        parallelism: Parallelism,
        shapes: Mapping[str, tuple[int, int]],
        configs: Mapping[str, QuantizationConfig | None],
    ) -> None:
        config, kind, mesh = model.config, type(model).__name__, parallelism.mesh
        if config.model_type not in SHARDING_PLANS:
            raise NotImplementedError(
                f"hf.load: sharding {kind} is not implemented; a mesh takes the model types {', '.join(SHARDING_PLANS)}"
            )
        self._plan, self._group = SHARDING_PLANS[config.model_type], mesh.get_group()
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._shapes = {name: shapes[name] for name in shapes if not name.endswith((_HEAD, *self._plan.replicated))}
        self._blocks = {name: FORMATS[each.scheme].block for name, each in configs.items() if each}
        self._expert_parallel = parallelism.expert_parallel
        self._experts = {
            name: split_of_float(module, self._expert_parallel, self._blocks.get(name, (1, 1)))
            for name, module in model.named_modules()
            if name.endswith(self._plan.experts)
        }
        if self._expert_parallel and not self._experts:
            raise ValueError(f"hf.load: expert_parallel needs a mixture of experts, and this {kind} has no experts")
        if obstacle := next(self._obstacles(mesh.size()), None):
            raise ValueError(
                f"hf.load: {kind} cannot be sharded over {mesh.size()} ranks, as {obstacle}; "
                + sizes_that_work(lambda size: not any(self._obstacles(size)))
            )

    def cut(self, name: str, layer: Any) -> nn.Module:
        """Return this rank's slice of a layer. The LM head stays whole if its vocabulary does not divide."""
        if name in self._experts:
            return self._cut_experts(layer)
        if name.endswith(self._plan.replicated):
            return layer  # type: ignore[no-any-return]
        world_size = self._group.size()
        dim, parts = self._split_of(name, world_size)
        block = layer.quantized_weight.block[0] if isinstance(layer, QuantizedLinear) else 1
        if name == _HEAD and not can_cut(layer.out_features, parts, block):
            return layer  # type: ignore[no-any-return]
        where = (dim, self._group.rank() * parts // world_size, parts)
        shard = layer.shard(*where) if isinstance(layer, QuantizedLinear) else shard_float(layer, *where)
        if dim == 1 or name == _HEAD:
            sum_over_(shard, self._group, dim)
        return shard

    def finish(self, model: Any) -> None:
        """Cut the parameters by head and any experts that `transformers` loaded, and fix the GQA group size.

        Modules infer their other sizes, and the config still describes the whole model.
        """
        for name in self._experts:
            if not isinstance(experts := model.get_submodule(name), RowParallel):
                model.set_submodule(name, self._cut_experts(experts))
        for layer in model.model.layers:
            attention = layer.self_attn
            attention.num_key_value_groups = attention.q_proj.out_features // attention.k_proj.out_features
            for name in self._plan.by_head:
                heads = getattr(attention, name).chunk(self._group.size())[self._group.rank()]
                setattr(attention, name, nn.Parameter(own(heads), requires_grad=False))
        vars(model)["save_pretrained"] = refuse_to_save

    def _cut_experts(self, experts: nn.Module) -> nn.Module:
        cut = experts.shard if isinstance(experts, Experts) else partial(FloatExpertsShard, experts)
        shard: nn.Module = cut(self._group.rank(), self._group.size(), expert_parallel=self._expert_parallel)
        sum_over_(shard, self._group, dim=1)
        return shard.train(experts.training)

    def _split_of(self, name: str, world_size: int) -> tuple[int, int]:
        """Return the dimension to split, and the number of parts."""
        parts = min(world_size, self._kv_heads) if name.endswith(self._plan.kv_projections) else world_size
        return int(name.endswith(self._plan.row_parallel)), parts

    def _obstacles(self, world_size: int) -> Iterator[str]:
        if self._heads % world_size or (self._kv_heads % world_size and world_size % self._kv_heads):
            yield f"it has {self._heads} heads and {self._kv_heads} KV heads"
        for name, shape in self._shapes.items():
            dim, parts = self._split_of(name, world_size)
            block = self._blocks.get(name, (1, 1))[dim]
            if not can_cut(shape[dim], parts, block):
                blocks = f" in blocks of {block}" * (block > 1)
                yield f"{name} has {shape[dim]} {('outputs', 'inputs')[dim]}{blocks}"
        for name, split in self._experts.items():
            if obstacle := split.obstacle(world_size):
                yield f"{name} has {obstacle}"


def refuse_to_save(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError("a sharded model cannot be saved, as a rank has only its slice: load it without a mesh")
