"""GPTQ (Frantar et al., 2022): round a column at a time, and let the columns that remain make up for its error.

The error of a row `w` rounded to `q` is `(w - q) H (w - q)ᵀ`. With `H = L Lᵀ` that is the sum over the columns j of
`(L[j, j] * (t[j] - q[j]))²`, where `t[j] = w[j] + Σ_{i > j} (w[i] - q[i]) * L[i, j] / L[j, j]`. So the columns are
rounded from the last to the first, each to its target `t[j]`. This is the LDLQ form (Chee et al., 2023), which gives
GPTQ's result without inverting H.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...backend import QuantizedWeight
from ...config import QuantizationConfig
from ...formats.schemes import FORMATS
from .grids import GRIDS, Grid, choose
from .hessians import Hessian

MOST_WEIGHTS = 2**26
"""How many weights are solved at once. Each takes several float32 temporaries, and a column several kernel launches."""
_BLOCK = 64
"""The columns whose targets one GEMM brings up to date."""


class Factor(NamedTuple):
    """The Cholesky factor of a damped Hessian."""

    order: Tensor
    """The columns by rising diagonal, so that the most active are rounded first."""
    lower: Tensor
    """Of the Hessian in that order."""


class Problem(NamedTuple):
    matrices: Sequence[Tensor]
    """Float matrices that take the same input, as one after another."""
    rounded: QuantizedWeight
    """All their rows rounded to nearest, in the plain layout."""
    factor: Factor


def factorize(hessian: Hessian) -> Factor | None:
    """Return None if the layer had no input but zeros, which leaves nothing better than rounding."""
    tokens, matrix = hessian.tokens, hessian.take()
    diagonal = matrix.diagonal().clone()
    if not diagonal.isfinite().all():
        raise ValueError("calibration: the model's activations are not finite; in float16, try bfloat16 or float32")
    order = diagonal.argsort(stable=True)
    varying = (diagonal - hessian.undamped).maximum(diagonal * 1e-4)[order]  # In TF32 the difference may be negative.
    if not varying.any():
        return None
    typical = varying[varying > 0].median().clamp(min=diagonal.max() * 1e-10)
    for dim in (0, 1):  # To index both at once, a GPU would build two int64 tensors of the matrix's shape.
        matrix = matrix.index_select(dim, order)
    matrix /= typical
    # Damping follows each input's own diagonal and the median one. The usual share of the mean would let a few massive
    # activations drown all other inputs. The fewer tokens there are, the less the correlations can be trusted.
    damping = 0.1 * varying / typical + 0.05 + 0.5 * len(order) / tokens
    while True:
        matrix.diagonal().add_(damping)
        lower, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            return Factor(order, lower)
        damping *= 10


def solve(problems: Sequence[Problem], config: QuantizationConfig) -> list[QuantizedWeight]:
    """Solve problems of one shape together, a chunk of their rows at a time."""
    n, k = problems[0].rounded.shape
    step = max(1, MOST_WEIGHTS // (k * len(problems)))
    chunks = [_solve_rows(problems, slice(start, min(start + step, n)), config) for start in range(0, n, step)]
    return [FORMATS[config.scheme].concat(parts) for parts in zip(*chunks, strict=True)]


def _solve_rows(problems: Sequence[Problem], rows: slice, config: QuantizationConfig) -> list[QuantizedWeight]:
    matrices, grids = [], []
    for parts, rounded, (order, lower) in problems:
        matrices.append((parts[0] if len(parts) == 1 else torch.cat([*parts]))[rows].float())
        grids.append(GRIDS[config.scheme](rounded._slice(0, rows), config.symmetric))
        grids[-1].search(matrices[-1], lower.diagonal().square()[order.argsort()])
    steps = _round_columns(matrices, grids, [each.factor for each in problems])
    return [
        _better_rows(matrix, grid.encode(own[factor.order.argsort()].T), rounded._slice(0, rows), factor)
        for matrix, grid, own, (_, rounded, factor) in zip(matrices, grids, steps, problems, strict=True)
    ]


def _round_columns(matrices: list[Tensor], grids: list[Grid], factors: list[Factor]) -> Tensor:
    """Return the snapped steps [B, K, N], with the columns in their factor's order."""
    snap, orders = grids[0].snap, torch.stack([each.order for each in factors])
    lower = factors[0].lower[None] if len(factors) == 1 else torch.stack([each.lower for each in factors])
    # A column of `errors` holds the float weights until it is rounded.
    errors = torch.stack([matrix.T[order] for matrix, order in zip(matrices, orders, strict=True)])
    all_scales, all_zeros = (torch.stack(each).mT for each in zip(*(g.scales_and_zeros() for g in grids), strict=True))
    steps, batch = torch.empty_like(errors), torch.arange(len(grids), device=errors.device)[:, None]
    for start in reversed(range(0, orders.shape[1], _BLOCK)):
        end = start + _BLOCK
        feedback = lower[:, start:, start:end].mT / lower.diagonal(dim1=1, dim2=2)[:, start:end, None]
        weights, groups = errors[:, start:end], orders[:, start:end] // grids[0].width
        targets = torch.baddbmm(weights, feedback[:, :, _BLOCK:], errors[:, end:])
        new_errors, scales, zeros = torch.zeros_like(targets), all_scales[batch, groups], all_zeros[batch, groups]
        parts = targets, feedback[:, :, :_BLOCK], weights, scales, zeros, new_errors
        columns = list(zip(*(each.split(1, dim=1) for each in parts), strict=True))
        snapped = []
        for target, shares, weight, scale, zero, error in reversed(columns):
            snapped.append(snap(torch.baddbmm(target, shares, new_errors).div_(scale), zero))
            torch.addcmul(weight, snapped[-1], scale, value=-1, out=error)
        errors[:, start:end], steps[:, start:end] = new_errors, torch.cat(snapped[::-1], dim=1)
    return steps


def _better_rows(matrix: Tensor, solved: QuantizedWeight, rounded: QuantizedWeight, factor: Factor) -> QuantizedWeight:
    """GPTQ is greedy, so a row keeps its plain rounding unless the solution has less error."""
    new, old = (
        (each.dequantize().sub_(matrix)[:, factor.order] @ factor.lower).norm(dim=1) for each in (solved, rounded)
    )
    tensors = {
        name: choose((new < old).view(-1, *[1] * (tensor.ndim - 1)), tensor, getattr(rounded, name))
        for name, tensor in solved.tensors.items()
    }
    return replace(solved, **tensors)  # type: ignore[type-var]
