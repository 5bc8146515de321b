"""TMA descriptors (tensor maps), which describe a tensor to the Tensor Memory Accelerator. See ptx/tma.cuh."""

from functools import lru_cache
from typing import Any, NamedTuple

from cuda.bindings import driver
from torch import Tensor

from infiniops.utils.arithmetic import strides

from .compiler import checked


class Geometry(NamedTuple):
    """A batch of matrices, and the box that one TMA instruction copies. Shapes and strides count elements."""

    element_size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """The strides between matrices and between rows."""
    box: tuple[int, int, int]
    swizzled: bool = True
    """Whether a box is swizzled in shared memory to avoid bank conflicts. Its rows must then be 32, 64 or 128 bytes."""
    l2_promotion: int = 128
    """How many aligned bytes L2 fetches from memory at once."""


class TensorMap(NamedTuple):
    tensor: Tensor
    geometry: Geometry | None
    """This is None for a descriptor that the kernel does not use."""

    @classmethod
    def of_operand(cls, tensor: Tensor, rows: int, l2_promotion: int = 128) -> "TensorMap":
        """Describe a GEMM operand that is loaded into a `TmaTile`, in swizzled boxes of `rows` by 128 bytes."""
        size, shape = tensor.element_size(), (1, *tensor.shape)[-3:]
        return cls(tensor, Geometry(size, shape, strides(tensor, 3)[:2], (1, rows, 128 // size), True, l2_promotion))

    @classmethod
    def of_column_boxes(cls, matrix: Tensor, columns: int) -> "TensorMap":
        """Describe a matrix as [box, row, 128 bytes], so that one instruction loads several boxes of all its rows."""
        width = 128 // matrix.itemsize
        shape, box = (matrix.shape[1] // width, len(matrix), width), (columns // width, len(matrix), width)
        return cls(matrix, Geometry(matrix.itemsize, shape, (width, strides(matrix, 2)[0]), box))

    @classmethod
    def of_packed(cls, matrix: Tensor, block: int, rows: int, blocks: int) -> "TensorMap":
        """Describe a contiguous, prepacked matrix as [row, block, element], to be loaded without a swizzle."""
        shape = (len(matrix), matrix.shape[1] // block, block)
        geometry = Geometry(matrix.itemsize, shape, (matrix.shape[1], block), (rows, blocks, block), swizzled=False)
        return cls(matrix, geometry)

    @classmethod
    def of_result(cls, out: Tensor, rows: int, columns: int) -> "TensorMap":
        """Describe the output of an `Epilogue`. If TMA cannot write it, the epilogue uses ordinary stores."""
        geometry = Geometry(out.itemsize, (1, *out.shape), (0, out.stride(0)), (1, rows, columns))
        return cls(out, geometry if cls.can_write(out) else None)

    @staticmethod
    def can_write(out: Tensor) -> bool:
        return not (out.data_ptr() | (out.shape[1] | out.stride(0)) * out.itemsize) % 16


@lru_cache(maxsize=4096)
def encode(address: int, geometry: Geometry | None) -> Any:
    """Encode a `TensorMap` as a `CUtensorMap`. The driver needs a current context for this."""
    if geometry is None:
        return driver.CUtensorMap()
    size, box = geometry.element_size, geometry.box
    swizzle = f"{box[-1] * size}B" if geometry.swizzled else "NONE"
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
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{geometry.l2_promotion}B"),
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return encoded
