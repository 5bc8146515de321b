"""The launchers of the two expert GEMM kernels: the multistage one, and Hopper's wgmma one."""

from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from infiniops.backend import PLAIN, Device, Plan, QuantizedWeight
from infiniops.formats.eight_bit import EightBitWeight
from infiniops.utils.arithmetic import ceil_div

from ..formats.weight_formats import kernel_format, weight_tensors, weight_views
from ..gemm.hopper.wgmma import wgmma_of_any_width
from ..gemm.multistage import Tiling
from ..jit.arguments import copy_bytes, dtype_of, tile_bytes, view
from ..jit.compiler import Macro, Setting
from ..jit.kernel import Field, cached_kernel
from ..jit.tensor_map import TensorMap
from .pairs import Pairs
from .tilings import WgmmaTiling

_GATINGS = {"silu": "Silu", "gelu_tanh": "GeluTanh", "gpt_oss": "GptOss"}


class ExpertGemm(NamedTuple):
    """The operands of one of a layer's two GEMMs. See moe/expert_tile.cuh."""

    pairs: Pairs
    routing_weights: Tensor
    tokens: Tensor
    token_scales: Tensor | None
    gathers: bool
    """Whether `tokens` has a row for each token, and not one for each pair."""
    weight: QuantizedWeight
    bias: Tensor | None
    gating: str | None
    """Only the first GEMM has one."""
    out: Tensor

    @property
    def weight_scales(self) -> Tensor | None:
        """The scales of the outputs or of blocks, as [E, outputs or blocks of N, blocks of K]."""
        weight = self.weight
        scales = weight.scale if isinstance(weight, EightBitWeight) else weight_tensors(weight).output_scales
        return scales if scales is None or scales.ndim == 3 else scales[..., None]

    @property
    def codes(self) -> Tensor:
        return self.weight.packed if isinstance(self.weight, EightBitWeight) else weight_tensors(self.weight).codes

    @property
    def up_shift(self) -> int:
        return 0 if self.gating is None else self.out.shape[1] % 16

    def fields(self) -> tuple[Field, ...]:
        eight_bit, scales = isinstance(self.weight, EightBitWeight), self.token_scales
        return (
            *(*self.pairs.fields, *view(self.routing_weights), *view(self.tokens)),
            *view(None if scales is None else scales.reshape(len(scales), scales.shape[1:].numel()), 2),
            *(*view(self.weight_scales, 3), *view(self.bias, 2), self.out, *self.weight.shape[1:]),
            *(view(self.codes.flatten(0, 1)) if eight_bit else weight_views(self.weight)),
        )

    def settings(self) -> dict[str, Setting]:
        blocks, token = self.weight.scheme == "fp8_block", self.tokens.dtype
        if isinstance(self.weight, EightBitWeight):
            weights: dict[str, Setting] = {"WEIGHTS": Macro(" EightBitWeights<In>")}
            weights |= {"GROUP_WIDTH": 128, "IntegerScale": torch.float32}  # The formats' headers need these.
        else:
            weights = {"WEIGHTS": Macro(" MixedInputWeights<Format>"), **kernel_format(self.weight).settings()}
        return {
            **self.pairs.settings,
            **weights,
            "In": token,
            "Code": token,
            "MmaAccumulator": torch.int32 if token == torch.int8 else torch.float32,
            "Out": self.out.dtype,
            "Bias": dtype_of(self.bias, self.routing_weights.dtype),
            "RoutingWeight": self.routing_weights.dtype,
            "Gating": f"struct {_GATINGS[self.gating or 'silu']}",
            "GATED": self.gating is not None,
            "GATHERS": self.gathers,
            "UP_SHIFT": self.up_shift,
            "PREPACKED": self.weight.layout != PLAIN,
            "BLOCK_SCALES": blocks,
            "TOKEN_SCALES": self.token_scales is not None and not blocks,
            "OUTPUT_SCALES": self.weight_scales is not None and not blocks,
        }

    def tiles(self, outputs: int) -> int:
        """Return the most tiles that any routing could need."""
        columns = outputs if self.gating is None else outputs // 2 - 16 * (self.up_shift > 0)
        return self.pairs.most_tiles * ceil_div(self.out.shape[1], columns)


def plan_multistage(plan: Plan, device: Device, gemm: ExpertGemm, tiling: Tiling) -> None:
    if gemm.up_shift and tiling.outputs == 32:  # Such a tile would yield no column.
        tiling = tiling._replace(row_tiles=2 * tiling.row_tiles)
    # The last of these has 64 outputs and one warp along K, and fits on every supported GPU.
    fewer_stages = (tiling._replace(stages=stages) for stages in range(tiling.stages, 1, -1))
    smaller = *fewer_stages, tiling._replace(stages=2, k_warps=1), Tiling(tiling.tokens, 1, 4, 1, 2, tiling.cluster)
    tiling = next(each for each in smaller if _multistage_bytes(gemm, each) <= device.shared_memory)
    cached_kernel(
        *("moe/expert_gemm", device, tiling.threads, _multistage_bytes(gemm, tiling), tiling.cluster),
        **tiling.constants(),
        **gemm.settings(),
        WEIGHT_COPY_BYTES=copy_bytes(gemm.codes),
        SUMS=tiling.cluster > 1,
        EARLY_ROUTING=tiling.tokens == 1 and gemm.gating is None and gemm.tokens.numel() > 0,
    ).plan(plan, gemm.tiles(tiling.outputs), *gemm.fields())


def plan_wgmma(plan: Plan, device: Device, gemm: ExpertGemm, tiling: WgmmaTiling) -> None:
    token, half, unused = gemm.tokens.dtype, tiling.outputs // 2, TensorMap(gemm.codes, None)
    columns = tiling.depth * 128 // token.itemsize
    if isinstance(gemm.weight, EightBitWeight):
        # A stage has only 128 bytes of each row, which are too few for memory to run at its full rate.
        maps = [TensorMap.of_operand(gemm.codes, half, l2_promotion=256), unused, unused]
        weight_bytes = tiling.outputs * columns + 1024
    else:
        weight_format, (codes, *by_group, _) = kernel_format(gemm.weight), weight_tensors(gemm.weight)
        tiles, groups = half // 16, weight_format.stage_groups(columns)
        maps = [TensorMap.of_packed(codes.flatten(0, 1), 128, tiles, columns * weight_format.bits // 256)]
        maps += [unused if t is None else TensorMap.of_packed(t.flatten(0, 1), 16, tiles, groups) for t in by_group]
        weight_bytes = tiling.outputs * sum(weight_format.row_bytes(columns)) + 256
    # These are the sizes of the parts of `SharedStorage`.
    stage = 1024 * ceil_div(128 * tiling.depth * tiling.tokens + weight_bytes, 1024)
    rest = 1024 * ceil_div(4 * half * gcd(tiling.tokens, 64) + 2 * _inputs_bytes(tiling.tokens, 2 * half) + 576, 1024)
    available = (device.shared_memory + 1024) // tiling.blocks_per_sm - 1024  # CUDA reserves 1 KB for each block.
    stages = min((available - rest) // stage, 32)
    cached_kernel(
        *("moe/hopper/expert_gemm", device, 128 + 2 * half, stages * stage + rest),
        **gemm.settings(),
        TOKENS=tiling.tokens,
        OUTPUTS=tiling.outputs,
        BLOCKS_PER_SM=tiling.blocks_per_sm,
        DEPTH=tiling.depth,
        STAGES=stages,
        WGMMA=wgmma_of_any_width(token, tiling.tokens, a_in_registers=token.itemsize == 2),
        CLUSTER=1,
        MULTICAST=1,
        SWAP_AB=1,
        OUT_ALIGNED=1,
        DEFERRED_EPILOGUE=0,
    ).plan(
        plan,
        min(gemm.tiles(tiling.outputs), device.sm_count * tiling.blocks_per_sm),
        *gemm.fields(),
        maps=(*maps, TensorMap.of_result(gemm.out, gcd(tiling.tokens, 64), 16)),
    )


def _multistage_bytes(gemm: ExpertGemm, tiling: Tiling) -> int:
    """Return the size of `SharedStorage` in moe/expert_gemm.cu."""
    runs, k = 1 if gemm.gating is None else 2, tiling.stage_k
    if isinstance(gemm.weight, EightBitWeight):
        weights = tile_bytes(tiling.outputs, k)
    else:
        weights = runs * kernel_format(gemm.weight).stage_bytes(tiling.outputs // runs, k, gemm.weight.layout == PLAIN)
    stage = weights + tile_bytes(tiling.tokens, k * gemm.tokens.itemsize)
    terms = 4 * tiling.outputs * tiling.cluster * (tiling.cluster > 1)
    return tiling.storage_bytes(stage) + tile_bytes(1, _inputs_bytes(tiling.tokens, tiling.outputs) + terms)


def _inputs_bytes(tokens: int, outputs: int) -> int:
    """Return the size of `EpilogueInputs` in moe/expert_tile.cuh."""
    return 48 + 8 * (tokens + outputs)
