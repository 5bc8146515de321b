"""Tensor parallelism: which slice of each layer a rank holds.

Q, K, V, gate and up are cut by outputs, so a rank has whole heads and its own part of the MLP's width. `o_proj` and
`down_proj` are cut by inputs to match, and add up over the ranks. Between the blocks, every rank has the same values.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..config import QuantizationConfig
from ..device import DeviceLike, resolve_device
from ..formats.block_scales import BLOCK
from ..formats.eight_bit import has_block_scales
from ..hf.architecture.meta_model import linear_shapes
from ..nn import QuantizedLinear
from ..nn.parallel.row_parallel import sum_over_
from ..nn.parallel.slices import can_cut, shard_float, sizes_that_work
from ..utils.checks import Checks

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "granite", "olmo", "smollm3")
"""Those known to mix no heads before `o_proj`, and none of the MLP's width before `down_proj`. Names cannot tell."""

_HEAD, _OF_KV_HEADS, _BY_INPUTS = "lm_head", ("k_proj", "v_proj"), ("o_proj", "down_proj")


def device_in(mesh: DeviceMesh, device: DeviceLike | None) -> torch.device:
    """This rank's device, once the mesh is checked."""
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
    """Made before any layer loads, to refuse a model that does not fit. `configs` are its quantized layers'."""

    def __init__(self, model: Any, mesh: DeviceMesh, configs: Mapping[str, QuantizationConfig | None]) -> None:
        config, kind = model.config, type(model).__name__
        if config.model_type not in MODEL_TYPES:
            raise NotImplementedError(
                f"hf.load: sharding {kind} is not implemented; a mesh takes the model types {', '.join(MODEL_TYPES)}"
            )
        self._group, self._heads, self._kv_heads = (
            mesh.get_group(),
            config.num_attention_heads,
            config.num_key_value_heads,
        )
        self._shapes = {name: shape for name, shape in linear_shapes(model).items() if name != _HEAD}
        self._in_blocks = {name for name, each in configs.items() if each and each.scheme == "fp8_block"}
        if obstacle := next(self._obstacles(mesh.size()), None):
            raise ValueError(
                f"hf.load: {kind} cannot be sharded over {mesh.size()} ranks, as {obstacle}; "
                + sizes_that_work(lambda size: not any(self._obstacles(size)))
            )

    def cut(self, name: str, layer: Any) -> nn.Module:
        """This rank's slice. A head whose vocabulary does not divide stays whole."""
        world_size = self._group.size()
        dim, parts = self._way(name, world_size)
        if name == _HEAD and not can_cut(layer.out_features, parts, has_block_scales(layer)):
            return layer  # type: ignore[no-any-return]
        where = (dim, self._group.rank() * parts // world_size, parts)
        shard = layer.shard(*where) if isinstance(layer, QuantizedLinear) else shard_float(layer, *where)
        if dim == 1 or name == _HEAD:
            sum_over_(shard, self._group, dim)
        return shard

    def finish(self, model: Any) -> None:
        """The config still describes the whole model. Layers count their heads from their projections' results."""
        for layer in model.model.layers:
            attention = layer.self_attn
            attention.num_key_value_groups = attention.q_proj.out_features // attention.k_proj.out_features
        vars(model)["save_pretrained"] = refuse_to_save

    def _way(self, name: str, world_size: int) -> tuple[int, int]:
        """The dimension to cut, and into how many parts: with fewer KV heads than ranks, neighbours share one."""
        parts = min(world_size, self._kv_heads) if name.endswith(_OF_KV_HEADS) else world_size
        return int(name.endswith(_BY_INPUTS)), parts

    def _obstacles(self, world_size: int) -> Iterator[str]:
        if self._heads % world_size or (self._kv_heads % world_size and world_size % self._kv_heads):
            yield f"it has {self._heads} heads and {self._kv_heads} KV heads"
        for name, shape in self._shapes.items():
            dim, parts = self._way(name, world_size)
            if not can_cut(shape[dim], parts, name in self._in_blocks):
                blocks = f" in blocks of {BLOCK}" * (name in self._in_blocks)
                yield f"{name} has {shape[dim]} {('outputs', 'inputs')[dim]}{blocks}"


def refuse_to_save(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError("a sharded model cannot be saved, as a rank has only its slice: load it without a mesh")
