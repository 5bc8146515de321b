"""Attention in float64, and the error that a kernel's result may have."""

import torch
from torch import Tensor

from ...ops.kv_cache.checks import CacheScale
from ..case import OPERAND_ROUNDING, Expected

_FLOAT16_STEP = 2.0**-24
"""The spacing of float16's subnormals. A tiny probability may be off by this fraction of the largest one."""
_SUM_ROUNDING = 2.0**-19
"""The relative error of a float32 dot product, with the exponential and logarithm after it."""


def expected_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    lengths: Tensor,
    starts: list[int],
    table: Tensor | None,
    dtype: torch.dtype,
    spread: float,
    *,
    k_scale: CacheScale,
    v_scale: CacheScale,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
) -> tuple[Expected, Expected]:
    """The expected result, in `dtype`, and log-sum-exp. `spread` bounds the standard deviation of `scale * q·k`.

    With the query's tokens laid end to end, those of each sequence begin at its `starts`.
    """
    queries, shape = query.double().flatten(0, -3), (*query.shape[:-1], value_cache.shape[3])
    (_, heads, head_dim), page_size = queries.shape, key_cache.shape[1]
    k_scales, v_scales = (_of_each_slot(each, key_cache) for each in (k_scale, v_scale))
    sinks = torch.full((heads,), -torch.inf) if sinks is None else sinks
    exact, terms, underflow = torch.zeros((3, *queries.shape[:2], shape[-1]), dtype=torch.float64)
    lse, logit_sizes = (torch.full(queries.shape[:2], each, dtype=torch.float64) for each in (-torch.inf, 0))
    for b, length in enumerate(lengths.tolist()):
        rows, tokens = slice(starts[b], starts[b + 1]), starts[b + 1] - starts[b]
        if not tokens:
            continue
        positions = torch.arange(0 if window is None else max(length - tokens + 1 - window, 0), length)
        pages = torch.full_like(positions, b) if table is None else table[b, positions // page_size]
        keys, codes, key_scales, value_scales = (
            each[pages, positions % page_size].double().transpose(0, 1)  # [Hkv, keys, D or 1]
            for each in (key_cache, value_cache, k_scales, v_scales)
        )
        values, distance = codes * value_scales, torch.arange(length - tokens, length)[:, None, None] - positions
        scores = (scale or head_dim**-0.5) * _by_group(queries[rows], (keys * key_scales).mT)
        logits = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            logits = logits - alibi_slopes.double()[:, None] * distance
        logits = logits.where((distance >= 0) & (distance < (window or length)), -torch.inf)
        lse[rows] = logits.logsumexp(dim=2).logaddexp(sinks.double())
        if length:
            weights = (logits - lse[rows, ..., None]).exp().nan_to_num()
            exact[rows] = _by_group(weights, values)
            # An error in a weight acts on its value, and through the softmax's sum on the result.
            terms[rows] = _by_group(weights**2, values**2) + (weights**2).sum(2, True) * exact[rows] ** 2
            underflow[rows] = _by_group(
                weights.amax(2, True), value_scales.amax(1, True) * codes.norm(dim=1, keepdim=True)
            )
            logit_sizes[rows] = (weights * scores.abs()).sum(dim=2)

    # tf32 also rounds the queries and keys, which shifts a logit in proportion to the logits' spread.
    tf32 = dtype == torch.float32
    rounding = OPERAND_ROUNDING[dtype] * (spread if tf32 else 1)
    slack = 3 * rounding * terms.sqrt() + _FLOAT16_STEP * underflow
    lse_slack = rounding + _SUM_ROUNDING * (logit_sizes + lse.abs().nan_to_num(posinf=0))
    if tf32:
        lse_slack += rounding + 2 * OPERAND_ROUNDING[dtype] * logit_sizes
    return (
        Expected.rounded(dtype, exact.view(shape), slack.view(shape)),
        Expected("lse", torch.float32, lse.view(query.shape[:-1]), lse_slack.view(query.shape[:-1])),
    )


def _by_group(rows: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each head's rows of [T, H, m] by its KV head's matrix of [Hkv, m, n]."""
    return torch.einsum("tgrm,gmn->tgrn", rows.unflatten(1, (len(matrices), -1)), matrices).flatten(1, 2)


def _of_each_slot(scale: CacheScale, cache: Tensor) -> Tensor:
    """Broadcast a scale to [pages, page_size, Hkv, 1]."""
    return torch.as_tensor(1 if scale is None else scale, dtype=torch.float64).expand(cache.shape[:3])[..., None]
