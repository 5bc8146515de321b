"""Some rows or columns of an 8-bit layer, with every value unchanged."""

from ..formats.block_scales import BLOCK, count_blocks
from ..formats.eight_bit import has_block_scales
from .parallel.slices import Layer, begin_shard, own, take


def shard_8bit(layer: Layer, dim: int, rank: int, world_size: int) -> Layer:
    """Any buffer besides the codes and their scales describes the input as a whole."""
    shard, part = begin_shard(layer, dim, rank, world_size, has_block_scales(layer))
    scale = layer.get_buffer("weight_scale")
    if has_block_scales(layer):
        scale = take(scale, dim, slice(part.start // BLOCK, count_blocks(part.stop)))
    elif dim == 0:
        scale = scale[..., part]
    sliced = {"weight_packed": take(layer.get_buffer("weight_packed"), dim, part), "weight_scale": scale}
    for name, tensor in (layer._buffers | sliced).items():
        shard.register_buffer(name, None if tensor is None else own(tensor))
    return shard
