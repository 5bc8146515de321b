"""Adding a kernel's launch to a `Plan`, and running that launch on PyTorch's current stream."""

import struct
from array import array
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from threading import Lock
from typing import Any, NamedTuple

import cupy
from cuda.bindings import driver
from torch import Tensor

from infiniops.backend import Device, Plan
from infiniops.utils.torch_internals import current_gpu, current_stream

from .compiler import Setting, build, checked
from .tensor_map import Geometry, TensorMap, encode

Field = int | float | Tensor | None
"""An i64 or a double of a kernel's argument struct, or a pointer to a tensor's first element, or a null pointer."""


class _Loaded(NamedTuple):
    raw_kernel: Any
    function: Any
    context: Any


_ever_loaded: list[_Loaded] = []
"""This keeps every loaded kernel alive, as a CUDA graph may use one whose `Kernel` is gone."""
_loading = Lock()
"""Threads that make a first call at once would each load the module. CuPy keeps one copy and unloads the others, which
fails a capture in that thread."""


class Kernel:
    """`kernels/<name>.cu`, built with one choice of settings.

    Its parameters are any TMA descriptors, and then one struct of 8-byte fields.
    """

    def __init__(
        self, name: str, device: Device, threads: int, shared_bytes: int = 0, cluster: int = 1, /, **settings: Setting
    ) -> None:
        self.name, self.threads, self.shared_bytes = name, threads, shared_bytes
        self.cubin = build(
            name, {**settings, "SHARED_BYTES": shared_bytes, "HAS_FP8": int(device.has_fp8)}, device.architecture
        )
        self.attributes = [_pdl_attribute()] if device.architecture >= 90 else []
        self.attributes += [_cluster_attribute(cluster)] if cluster > 1 else []
        self._loaded: dict[int, _Loaded] = {}

    def plan(
        self,
        plan: Plan,
        blocks: int,
        *fields: Field,
        floats: tuple[float, ...] = (),
        maps: tuple[TensorMap, ...] = (),
        workspace: Tensor | None = None,
    ) -> None:
        """Add a launch to a plan. The struct holds the fields, then the floats as doubles, then any workspace."""
        # One array holds the table of parameter addresses that the driver takes, and then the struct.
        head: list[Any] = [*(each.tensor for each in maps), 0, *fields]
        slots, tensors = [], []
        for slot in [slot for slot, field in enumerate(head) if type(field) is not int]:
            if isinstance(field := head[slot], Tensor):
                slots.append(slot)
                tensors.append(field)
                head[slot] = 0
            elif field is None:
                head[slot] = 0
            elif isinstance(field, float):
                (head[slot],) = struct.unpack("q", struct.pack("d", field))
        words = array("q", struct.pack(f"{len(head)}q{len(floats)}d", *head, *floats))
        if workspace is not None:
            slots.append(len(words))
            tensors.append(workspace)
            words.append(0)
        plan.launch(tensors, partial(self._launch, blocks, words, slots, [each.geometry for each in maps]))

    def _launch(
        self,
        blocks: int,
        template: "array[int]",
        slots: list[int],
        geometries: list[Geometry | None],
        addresses: Sequence[int],
    ) -> None:
        """Fill the pointer slots with `addresses`, and launch on the current device and stream."""
        index, words, count = current_gpu(), template[:], len(geometries)
        loaded = self._loaded.get(index) or self._load(index)
        for slot, address in zip(slots, addresses):  # noqa: B905 (the check would cost host time)
            words[slot] = address
        table = words.buffer_info()[0]
        words[count] = table + 8 * (count + 1)
        try:
            if geometries:
                descriptors = [*map(encode, words, geometries)]  # They must outlive the launch call.
                words[:count] = array("q", map(driver.CUtensorMap.getPtr, descriptors))
            # A RawKernel's own call cannot pass launch attributes.
            config = _launch_config(self, blocks, current_stream(index))
            checked(driver.cuLaunchKernelEx(config, loaded.function, table, 0))
        except RuntimeError:
            if int(driver.cuCtxGetCurrent()[1]):
                raise
            # A new thread has no context until PyTorch has launched something in it. Asking first would cost more.
            checked(driver.cuCtxSetCurrent(loaded.context))
            self._launch(blocks, template, slots, geometries, addresses)

    def _load(self, index: int) -> _Loaded:
        (context,) = checked(driver.cuDevicePrimaryCtxRetain(*checked(driver.cuDeviceGet(index))))
        checked(driver.cuCtxSetCurrent(context))
        with _loading:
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


def _cluster_attribute(blocks: int) -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = blocks, 1, 1
    return attribute


def _pdl_attribute() -> Any:
    """Return the attribute for programmatic dependent launch (PDL). See `pdl_wait` in ptx/pdl.cuh."""
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute
