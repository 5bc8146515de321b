"""Some rows or columns of a 4-bit weight, with every value unchanged."""

import math
from dataclasses import replace

import torch

from ..formats.act_order import restore_columns
from ..formats.nibbles import unpack_nibbles
from ..formats.w4 import W4Weight


def take_rows(weight: W4Weight, rows: slice) -> W4Weight:
    """Plain, and perhaps a view."""
    plain, shape = weight.unpack(), (rows.stop - rows.start, weight.shape[1])
    return replace(plain, codes=plain.codes[rows], scales=plain.scales[rows], zeros=plain.zeros[rows], shape=shape)


def take_inputs(weight: W4Weight, columns: slice) -> W4Weight:
    """Plain. Groups that the cut falls in become narrower ones with repeated scales.

    No group is narrower than 16, so a cut between those is padded by an order, as act-order's uneven groups are.
    """
    if columns.stop - columns.start == weight.shape[1]:
        return weight.unpack()
    plain, stored = weight.unpack(), weight.stored.shape[1]
    codes = unpack_nibbles(plain.codes)[:, :stored]
    groups = torch.arange(stored, device=weight.device)[None] // weight.group_width
    if weight.order is not None:
        codes, groups = (restore_columns(each, weight.order, weight.shape[1]) for each in (codes, groups))
    codes, g_idx = codes[:, columns], groups[0, columns]
    if weight.group_size == -1:
        return W4Weight.from_codes(codes, plain.scales, plain.zeros, group_size=-1)
    width = math.gcd(weight.group_size, len(g_idx))
    if weight.order is None and width % 16 == 0:
        kept = g_idx[::width]
        return W4Weight.from_codes(codes, plain.scales[:, kept], plain.zeros[:, kept], group_size=width)
    # On the meta device `from_codes` cannot tell which groups are in use, and takes the count from the columns.
    used, g_idx = (g_idx[:: weight.group_size], g_idx) if g_idx.is_meta else g_idx.unique(return_inverse=True)
    scales, zeros = plain.scales[:, used], plain.zeros[:, used]
    return W4Weight.from_codes(codes, scales, zeros, group_size=weight.group_size, g_idx=g_idx)
