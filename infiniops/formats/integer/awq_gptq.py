"""Reading the packed tensors of AWQ and GPTQ checkpoints."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...utils.arithmetic import ceil_div, next_power_of_two
from ...utils.checks import INTEGERS, SCALES, Checks
from ..nibbles import unpack_nibbles, unpack_words, word_of

_WORDS = (torch.int32,)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""AWQ interleaves a word's eight outputs: output i is in nibble `_AWQ_NIBBLES[i]`."""


class Unpacked(NamedTuple):
    """The arguments of `IntegerWeight.from_codes`."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor
    group_size: int
    g_idx: Tensor | None


def read_awq(check: Checks, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Unpacked:
    check.tensor("qweight", qweight, _WORDS, ("K", "N / 8"))
    k, words = qweight.shape
    check.tensor("scales", scales, SCALES, ("groups", 8 * words))
    groups = len(scales)
    check.tensor("qzeros", qzeros, _WORDS, (groups, words))

    def by_output(packed: Tensor) -> Tensor:
        return unpack_nibbles(packed[..., None])[..., _AWQ_NIBBLES].flatten(1).T

    even = groups > 1 and k and k % (16 * groups) == 0
    group_size = k // groups if even else _infer_group_size(check, k, groups)
    return Unpacked(by_output(qweight), scales.T, by_output(qzeros), group_size, None)


def read_gptq(
    check: Checks, bits: int, qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None, v2: bool
) -> Unpacked:
    per_word = 32 // bits
    check.tensor("qweight", qweight, _WORDS, (f"K / {per_word}", "N"))
    words, n = qweight.shape
    check.tensor("scales", scales, SCALES, ("groups", n))
    k, groups = per_word * words, len(scales)
    check.tensor("qzeros", qzeros, _WORDS, (groups, ceil_div(n, per_word)))
    if v2 not in (False, True):
        raise TypeError(check.wrong("v2", "True or False", repr(v2)))
    if g_idx is not None:
        check.tensor("g_idx", g_idx, INTEGERS, ("K",))
        if ceil_div(k := len(g_idx), per_word) != words:
            raise ValueError(check.wrong("g_idx", f"of shape [{per_word * words}]", [k]))
        check.within("g_idx", g_idx, groups)
    if g_idx is None or g_idx.is_meta or groups == 1 or not k:
        group_size = _infer_group_size(check, k, groups)
    else:
        group_size = 16 * ceil_div(int(g_idx.bincount().max()), 16)
    # v1 takes one from each zero by subtracting from the whole word: a zero of 0 wraps and borrows from the next.
    zeros = unpack_words(qzeros if v2 else qzeros + word_of(1, bits), bits)
    return Unpacked(unpack_words(qweight.T, bits)[:, :k], scales.T, zeros[:, :n].T, group_size, g_idx)


def _infer_group_size(check: Checks, k: int, groups: int) -> int:
    """If the last group is short, several sizes can fit. At most one is a power of two, which writers prefer."""
    if groups == 1:
        return -1
    least = ceil_div(k, groups or 1)
    for size in (max(next_power_of_two(least), 16), least):
        if size and size % 16 == 0 and ceil_div(k, size) == groups:
            return size
    expected = f"a row for each group of the {k} inputs, in groups of a power of two or equal ones of a multiple of 16"
    raise ValueError(check.wrong("scales", expected, f"{groups} rows"))
