"""A checksum of tensors' values, which tells whether something that was computed from them still holds.

PyTorch's version counters cannot tell. They miss writes through `.data`, through NumPy and in inference mode.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_SUMS = 2039
"""A tensor's 64-bit words are dealt to this many sums. It is prime, so rows that trade places change the sums."""
_ROW_BYTES = 8 * _SUMS


def checksum(tensors: Iterable[Tensor]) -> Tensor:
    """Read each tensor once, with no wait for the device. The result has at most 32 KB for each."""
    parts = []
    for data in map(_bytes_of, filter(Tensor.numel, tensors)):
        if whole_rows := data.numel() // _ROW_BYTES * _ROW_BYTES:
            parts.append(data[:whole_rows].view(torch.int64).view(-1, _SUMS).sum(dim=0).view(torch.uint8))
        parts.append(data[whole_rows:])
    return torch.cat(parts)


def _bytes_of(tensor: Tensor) -> Tensor:
    """The memory from a tensor's first element to its last. It is copied only if it is not aligned to 64 bits."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    data = tensor.detach().as_strided((span,), (1,)).view(torch.uint8)
    return data.clone() if data.data_ptr() % 8 or data.storage_offset() % 8 else data
