"""Tensor parallelism: which slice of each layer a rank holds.

The split is Megatron-LM's. Q, K, V, gate and up are column-parallel, so a rank has whole heads and its own part of the
MLP's width. The projections after them are row-parallel and end in an all-reduce, so every rank has the same values
between the blocks. A family's `ShardingPlan` says which layer is which.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..config import QuantizationConfig
from ..device import DeviceLike, resolve_device
from ..formats.schemes import FORMATS
from ..nn import QuantizedLinear
from ..nn.parallel.row_parallel import sum_over_
from ..nn.shards import shard_float
from ..utils.checks import Checks
from ..utils.slices import can_cut, sizes_that_work
from .registry import SHARDING_PLANS

_HEAD = "lm_head"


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

    `shapes` gives N and K of each linear layer, and `configs` gives the config of each quantized one.
    """

    def __init__(
        self,
        model: Any,
        mesh: DeviceMesh,
        shapes: Mapping[str, tuple[int, int]],
        configs: Mapping[str, QuantizationConfig | None],
    ) -> None:
        config, kind = model.config, type(model).__name__
        if config.model_type not in SHARDING_PLANS:
            raise NotImplementedError(
                f"hf.load: sharding {kind} is not implemented; a mesh takes the model types {', '.join(SHARDING_PLANS)}"
            )
        self._plan, self._group = SHARDING_PLANS[config.model_type], mesh.get_group()
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._shapes = {name: shape for name, shape in shapes.items() if name != _HEAD}
        self._blocks = {name: FORMATS[each.scheme].block for name, each in configs.items() if each}
        if obstacle := next(self._obstacles(mesh.size()), None):
            raise ValueError(
                f"hf.load: {kind} cannot be sharded over {mesh.size()} ranks, as {obstacle}; "
                + sizes_that_work(lambda size: not any(self._obstacles(size)))
            )

    def cut(self, name: str, layer: Any) -> nn.Module:
        """Return this rank's slice of a layer. The LM head stays whole if its vocabulary does not divide."""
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
        """Fix the GQA group size. Modules infer their other sizes, and the config still describes the whole model."""
        for layer in model.model.layers:
            attention = layer.self_attn
            attention.num_key_value_groups = attention.q_proj.out_features // attention.k_proj.out_features
        vars(model)["save_pretrained"] = refuse_to_save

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


def refuse_to_save(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError("a sharded model cannot be saved, as a rank has only its slice: load it without a mesh")
