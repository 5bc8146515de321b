"""The gating of a mixture's first GEMM, and the kernel that finishes a GEMM which left its sums in float32."""

import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Device, Plan
from infiniops.ops.moe import GPT_OSS_ALPHA, GPT_OSS_LIMIT
from infiniops.utils.arithmetic import ceil_div

from ..kernel import Kernel, dependent_launch, wait_for_previous

_GPT_OSS_ALPHA, _GPT_OSS_LIMIT = tl.constexpr(GPT_OSS_ALPHA), tl.constexpr(GPT_OSS_LIMIT)
_BLOCK = 512


def finish(plan: Plan, device: Device, partials: Tensor, out: Tensor, gating: str | None) -> None:
    """Plan the sum of the splits of K, [splits, M, N], in their order, and then its gating."""
    splits, (m, n) = len(partials), out.shape
    _finish.plan(
        plan,
        m * ceil_div(n, _BLOCK),
        partials,
        out,
        m,
        n,
        SPLITS=splits,
        GATING=gating or "none",
        BLOCK=_BLOCK,
        **dependent_launch(device),
    )


@Kernel
@triton.jit(do_not_specialize=["m"])
def _finish(
    partials: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    SPLITS: tl.constexpr,
    GATING: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous(PDL)
    program, blocks = tl.program_id(0), tl.cdiv(n, BLOCK)
    row, columns = (program // blocks).to(tl.int64), program % blocks * BLOCK + tl.arange(0, BLOCK)
    if GATING == "none":
        result = _sum_splits(partials + row * n + columns, m.to(tl.int64) * n, columns < n, SPLITS)
    else:
        gates, stride = partials + row * 2 * n + columns, m.to(tl.int64) * 2 * n
        gate, up = _sum_splits(gates, stride, columns < n, SPLITS), _sum_splits(gates + n, stride, columns < n, SPLITS)
        result = gated(gate, up, GATING)
    tl.store(out + row * n + columns, result.to(out.dtype.element_ty), mask=columns < n)


@triton.jit
def _sum_splits(partials: tl.tensor, stride: tl.tensor, mask: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    total = tl.load(partials, mask=mask)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(partials + split * stride, mask=mask)
    return total


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, GATING: tl.constexpr) -> tl.tensor:
    """Each activation is `gate * sigmoid(...)`. The clamps use `where`, because `minimum` would drop a NaN."""
    if GATING == "gpt_oss":
        gate = tl.where(gate > _GPT_OSS_LIMIT, _GPT_OSS_LIMIT, gate)
        up = tl.where(up > _GPT_OSS_LIMIT, _GPT_OSS_LIMIT, tl.where(up < -_GPT_OSS_LIMIT, -_GPT_OSS_LIMIT, up)) + 1
        logit = _GPT_OSS_ALPHA * gate
    elif GATING == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y), and the factor is 2 sqrt(2 / pi).
        logit = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    else:
        logit = gate
    return gate * tl.sigmoid(logit) * up
