"""Describing a tensor to the copy engine (tensor_map.cuh)."""

from functools import lru_cache
from typing import Any, NamedTuple

from cuda.bindings import driver
from torch import Tensor

from infiniops.planning import strides

from .compiler import checked


class TensorMap(NamedTuple):
    """A stack of matrices, copied in boxes whose rows are 32, 64 or 128 bytes long."""

    address: int
    element_size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, between matrices and between rows."""
    box_rows: int
    box_row_bytes: int

    @classmethod
    def of(cls, tensor: Tensor, box_rows: int) -> "TensorMap":
        size, (matrix, row, _) = tensor.element_size(), strides(tensor, 3)
        return cls(tensor.data_ptr(), size, (1, *tensor.shape)[-3:], (size * matrix, size * row), box_rows, 128)


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether the copy engine can follow it: each row is contiguous, and starts on 16 bytes."""
    *outer, inner = tensor.stride()
    return inner == 1 and not any(n % 16 for n in (tensor.data_ptr(), *(tensor.element_size() * s for s in outer)))


@lru_cache(maxsize=4096)
def encode(described: TensorMap | None) -> Any:
    """The driver's form of it, which needs a current context. A kernel gets a blank for one that it does not use."""
    if described is None:
        return driver.CUtensorMap()
    address, size, shape, steps, box_rows, box_row_bytes = described
    (encoded,) = checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"),
            3,
            address,
            [driver.cuuint64_t(each) for each in reversed(shape)],
            [driver.cuuint64_t(each) for each in reversed(steps)],
            [driver.cuuint32_t(each) for each in (box_row_bytes // size, box_rows, 1)],
            [driver.cuuint32_t(1)] * 3,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box_row_bytes}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return encoded
