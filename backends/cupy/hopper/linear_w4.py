"""Launches hopper/linear_w4.cu, and knows which of its tiles fit and are likely to be fastest."""

from functools import cache
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from infiniops.backend import Call
from infiniops.device import Device
from infiniops.planning import ceil_div
from infiniops.w4_weight import W4Weight

from ..fragment_layout import stage_groups
from ..kernel import Kernel, view
from ..tensor_map import TensorMap, with_aligned_rows
from .wgmma import wgmma


class W4Tiling(NamedTuple):
    tokens: int
    outputs: int
    cluster: int
    """How many blocks, side by side, share their tokens."""
    depth: int
    """A stage holds this many times 128 bytes of each token."""
    prefetch: int = 1024

    def shared_bytes(self, token_size: int, group_width: int, stages: int) -> int:
        """The size of `Shared`."""
        columns = self.depth * 128 // token_size
        weights = self.outputs * (columns // 2 + 5 * stage_groups(columns, group_width))
        stage = 1024 * ceil_div(128 * self.depth * self.tokens + weights, 1024) + 16
        trays, terms = 4 * self.outputs * gcd(self.tokens, 64), 4 * (self.outputs + self.tokens)
        return 1024 * ceil_div(stages * stage + trays + terms + 64, 1024)

    def stages(self, token_size: int, group_width: int, device: Device) -> int:
        """As many as fit."""
        return sum(self.shared_bytes(token_size, group_width, each) <= device.shared_memory for each in range(1, 33))


def ranked_tilings(call: Call, token_size: int) -> list[W4Tiling]:
    return [W4Tiling(min(max(call.rows, 16), 256), 128, 2, 1)]


def serves(tokens: Tensor, weight: W4Weight, out: Tensor) -> bool:
    """An int8 instruction takes 32 columns, which must lie in one group."""
    whole_steps = weight.group_width * tokens.element_size() % 32 == 0
    return whole_steps and out.element_size() == 2 and tokens.numel() > 0 and max(out.shape) < 2**30


def launch(
    device: Device,
    tokens: Tensor,
    token_scales: Tensor | None,
    weight: W4Weight,
    bias: Tensor | None,
    out: Tensor,
    tiling: W4Tiling,
) -> None:
    tokens, (m, n), aligned = with_aligned_rows(tokens), out.shape, TensorMap.can_write(out)
    dtypes = tokens.dtype, out.dtype, (out if bias is None else bias).dtype
    kernel = _kernel(device, tiling, weight.group_width, *dtypes, aligned)
    tiles, columns = tiling.outputs // 16, tiling.depth * 128 // tokens.element_size()
    groups = stage_groups(columns, weight.group_width)
    clusters = ceil_div(m, tiling.tokens) * ceil_div(n, tiling.cluster * tiling.outputs)
    kernel.launch(
        tiling.cluster * min(clusters, device.sm_count // tiling.cluster),
        *(view(token_scales)[0], *view(bias), out.data_ptr(), *view(None), 0, m, n, tokens.shape[1]),
        maps=(
            TensorMap.of_lines(tokens, tiling.tokens // tiling.cluster),
            TensorMap.of_pieces(weight.codes, 128, tiles, columns // 64),
            TensorMap.of_pieces(weight.scales, 16, tiles, groups),
            TensorMap.of_pieces(weight.zeros, 16, tiles, groups),
            TensorMap.of_result(out, gcd(tiling.tokens, 64), 16) if aligned else None,
        ),
    )


@cache
def _kernel(
    device: Device,
    tiling: W4Tiling,
    group_width: int,
    token: torch.dtype,
    out: torch.dtype,
    bias: torch.dtype,
    aligned: bool,
) -> Kernel:
    stages = tiling.stages(token.itemsize, group_width, device)
    width = tiling.tokens // 2 if token == torch.int8 and tiling.tokens > 128 else tiling.tokens
    return Kernel(
        "hopper/linear_w4",
        device,
        2 * tiling.outputs + 128,
        tiling.shared_bytes(token.itemsize, group_width, stages),
        tiling.cluster,
        **{field.upper(): value for field, value in tiling._asdict().items()},
        STAGES=stages,
        WGMMA=wgmma(token, width, a_in_registers=True),
        WGMMA_N=width,
        GROUP_WIDTH=group_width,
        In=token,
        Out=out,
        Bias=bias,
        OUT_ALIGNED=int(aligned),
        TRANSPOSED=1,
        DEFERRED=0,
        GROUPED=0,
        Size=torch.int32,
    )
