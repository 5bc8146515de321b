"""Describing a tensor to the copy engine (ptx/tma.cuh)."""

from functools import lru_cache
from typing import Any, NamedTuple

from cuda.bindings import driver
from torch import Tensor

from infiniops.utils.arithmetic import strides

from .compiler import checked


class Geometry(NamedTuple):
    """A stack of matrices, and the size of the boxes that are copied. All count elements."""

    element_size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """Between matrices and between rows."""
    box: tuple[int, int, int]
    reordered: bool = True
    """Whether a box lies in shared memory in the order that avoids bank conflicts: for rows of 32, 64 or 128 bytes."""


class TensorMap(NamedTuple):
    tensor: Tensor
    geometry: Geometry | None
    """None for a map that the kernel does not use."""

    @classmethod
    def of_lines(cls, tensor: Tensor, rows: int) -> "TensorMap":
        """For a `TmaTile`."""
        size, shape = tensor.element_size(), (1, *tensor.shape)[-3:]
        return cls(tensor, Geometry(size, shape, strides(tensor, 3)[:2], (1, rows, 128 // size)))

    @classmethod
    def of_pieces(cls, matrix: Tensor, piece: int, rows: int, pieces: int) -> "TensorMap":
        """A contiguous matrix as [row, piece, element], copied as it lies."""
        shape = (len(matrix), matrix.shape[1] // piece, piece)
        geometry = Geometry(matrix.itemsize, shape, (matrix.shape[1], piece), (rows, pieces, piece), reordered=False)
        return cls(matrix, geometry)

    @classmethod
    def of_result(cls, out: Tensor, rows: int, columns: int) -> "TensorMap":
        """For an `Epilogue`, which writes by itself what the copy engine cannot."""
        geometry = Geometry(out.itemsize, (1, *out.shape), (0, out.stride(0)), (1, rows, columns))
        return cls(out, geometry if cls.can_write(out) else None)

    @staticmethod
    def can_write(out: Tensor) -> bool:
        return not (out.data_ptr() | (out.shape[1] | out.stride(0)) * out.itemsize) % 16


@lru_cache(maxsize=4096)
def encode(address: int, geometry: Geometry | None) -> Any:
    """The driver's form of a `TensorMap`, which needs a current context."""
    if geometry is None:
        return driver.CUtensorMap()
    size, box = geometry.element_size, geometry.box
    order = f"{box[-1] * size}B" if geometry.reordered else "NONE"
    (encoded,) = checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"),
            3,
            address,
            [driver.cuuint64_t(each) for each in reversed(geometry.shape)],
            [driver.cuuint64_t(each * size) for each in reversed(geometry.strides)],
            [driver.cuuint32_t(each) for each in reversed(box)],
            [driver.cuuint32_t(1)] * 3,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{order}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return encoded
