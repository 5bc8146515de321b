"""Loading a built kernel and launching it on PyTorch's current stream."""

import struct
from array import array
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import cupy
import torch
from cuda.bindings import driver
from torch import Tensor

from infiniops.backend.plan import Launch, Places, show
from infiniops.device import Device
from infiniops.utils.arithmetic import ceil_div, strides

from .compiler import Setting, build, checked
from .tensor_map import Geometry, TensorMap, encode


class _Loaded(NamedTuple):
    raw_kernel: Any
    function: Any
    context: Any


_ever_loaded: list[_Loaded] = []
"""Threads that make a first call at once each load the kernel. CuPy would unload all but one, even from a graph."""


class Kernel:
    """`kernels/<name>.cu` under one choice of settings. It takes any tensor maps, then a struct of 8-byte fields."""

    def __init__(
        self, name: str, device: Device, threads: int, shared_bytes: int = 0, cluster: int = 1, /, **settings: Setting
    ) -> None:
        self.name, self.threads, self.shared_bytes = name, threads, shared_bytes
        self.cubin = build(
            name, {**settings, "SHARED_BYTES": shared_bytes, "HAS_FP8": int(device.has_fp8)}, device.architecture
        )
        self.attributes = [_early_start()] if device.architecture >= 90 else []
        self.attributes += [_clusters_of(cluster)] if cluster > 1 else []
        self._loaded: dict[int, _Loaded] = {}

    def launch(
        self,
        blocks: int,
        *integers: int,
        floats: tuple[float, ...] = (),
        maps: tuple[TensorMap, ...] = (),
        scratch_bytes: int = 0,
    ) -> None:
        """Launch on the current device. The struct holds the integers and pointers, then the floats as doubles, then
        the address of any scratch."""
        integers, geometries = (*(each.address for each in maps), *integers), [each.geometry for each in maps]
        fields = array("q", struct.pack(f"{len(integers)}q{len(floats)}d", *integers, *floats))
        run = partial(self._run, torch.cuda.current_device(), blocks, fields, geometries, scratch_bytes)
        run((), [])
        show(Launch(integers, run))

    def _run(
        self,
        index: int,
        blocks: int,
        fields: "array[int]",
        geometries: list[Geometry | None],
        scratch_bytes: int,
        places: Places,
        addresses: list[int],
    ) -> None:
        """`fields` holds the maps' addresses, and then the struct."""
        loaded, fields = self._loaded.get(index) or self._load(index), fields[:]
        for place, tensor in places:
            fields[place] = addresses[tensor]
        if not int(driver.cuCtxGetCurrent()[1]):  # A new thread has none until PyTorch has launched something in it.
            driver.cuCtxSetCurrent(loaded.context)
        stream = torch._C._cuda_getCurrentRawStream(index)
        config, maps = _launch_config(self, blocks, stream), [*map(encode, fields, geometries)] if geometries else ()
        if scratch_bytes:  # As a tensor would be allocated and dropped, but sooner.
            fields.append(torch._C._cuda_cudaCachingAllocator_raw_alloc(scratch_bytes, stream))
        parameters = array("Q", [*map(driver.CUtensorMap.getPtr, maps), fields.buffer_info()[0] + 8 * len(maps)])
        # A RawKernel's own call cannot pass launch attributes.
        status = driver.cuLaunchKernelEx(config, loaded.function, parameters.buffer_info()[0], 0)
        if scratch_bytes:
            torch._C._cuda_cudaCachingAllocator_raw_delete(fields[-1])
        checked(status)

    def _load(self, index: int) -> _Loaded:
        (context,) = checked(driver.cuDevicePrimaryCtxRetain(*checked(driver.cuDeviceGet(index))))
        checked(driver.cuCtxSetCurrent(context))
        raw_kernel = cupy.RawModule(path=str(self.cubin)).get_function(self.name.rpartition("/")[2])
        raw_kernel.max_dynamic_shared_size_bytes = self.shared_bytes
        loaded = self._loaded[index] = _Loaded(raw_kernel, driver.CUfunction(raw_kernel.kernel.ptr), context)
        _ever_loaded.append(loaded)
        return loaded


cached_kernel = cache(Kernel)


@lru_cache(maxsize=4096)
def _launch_config(kernel: Kernel, blocks: int, stream: int) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes, config.hStream = kernel.shared_bytes, stream
    config.attrs, config.numAttrs = kernel.attributes, len(kernel.attributes)
    return config


def dtype_of(tensor: Tensor | None, absent: torch.dtype = torch.float32) -> torch.dtype:
    """For a kernel's settings, in which an absent operand needs a type too."""
    return absent if tensor is None else tensor.dtype


def view(tensor: Tensor | None, rank: int = 1) -> tuple[int, ...]:
    """The fields of a `View` (numbers.cuh) of at least `rank` dimensions."""
    if tensor is None:
        return (0,) * (1 + rank)
    return (tensor.data_ptr(), *strides(tensor, rank))


def copy_bytes(tensor: Tensor) -> int:
    """A `Tile`'s COPY_BYTES (tile.cuh) for rows that run along the tensor's last dimension."""
    *outer, inner = tensor.stride()
    if inner != 1:
        return 0
    elements = tensor.shape[-1]
    for stride in outer:
        elements |= stride
    boundary = tensor.data_ptr() | elements * tensor.element_size()
    return 16 if boundary % 16 == 0 else 4 if boundary % 4 == 0 else 0


def run_length(*tensors: Tensor | None) -> int:
    """The length of a `Run` (numbers.cuh) that all of them allow."""
    given = [tensor for tensor in tensors if tensor is not None]
    return 16 // min(each.itemsize for each in given) if all(copy_bytes(each) == 16 for each in given) else 1


def tile_bytes(rows: int, row_bytes: int) -> int:
    """The size of a `Tile`."""
    return rows * 128 * ceil_div(row_bytes, 128)


def _clusters_of(blocks: int) -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = blocks, 1, 1
    return attribute


def _early_start() -> Any:
    """Programmatic dependent launch: see `wait_for_previous_kernel` in memory.cuh."""
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute
