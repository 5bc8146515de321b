"""CUDA stream capture that is safe beside other threads.

`torch.cuda.graph` is not. It synchronizes the device, which fails a capture in another thread; its graphs change shared
lists as they are made and freed; and before PyTorch 2.13 no other thread can draw a random number while it captures.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from threading import Lock
from typing import Any

import torch
from torch import Tensor

_lock = Lock()
"""This lock is held while a graph is captured or freed."""
_dropped: list[tuple[Any, torch.cuda.Stream]] = []
"""These graphs are freed once the lock is held. The garbage collector may drop one even inside a capture."""
_spare_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)
"""The streams of freed graphs. cuBLAS keeps a workspace for each stream that it has seen, and a graph's replays may be
using it. So a new graph can reuse only the stream of one that has been freed."""


class CudaGraph:
    """A CUDA graph of the kernels that `run` launches. Capturing them does not run them."""

    def __init__(self, run: Callable[[], None], device: torch.device) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("capture: this stream is already being captured, and captures do not nest")
        with _lock, torch.cuda.device(device):
            _free_dropped()
            torch.cuda.empty_cache()  # A capture can neither use cached memory nor free it.
            stream = _take_stream(device)
            with torch.cuda.stream(stream):
                graph = _capture(run, stream)
        self._graph = weakref.proxy(graph)  # The finalizer owns it, so that it is freed under the lock.
        weakref.finalize(self, _drop, [graph], stream).atexit = False

    def replay(self) -> None:
        self._graph.replay()


def in_branches(calls: Sequence[Callable[[], Tensor]], device: torch.device) -> list[Tensor]:
    """Make independent calls, which must not use cuBLAS. In a `CudaGraph` they become branches that run at once."""
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        return [call() for call in calls]
    trunk, streams, results = torch.cuda.current_stream(device), [_take_stream(device) for _ in calls], []
    for stream, call in zip(streams, calls, strict=True):
        stream.wait_stream(trunk)
        with torch.cuda.stream(stream):
            results.append(call())
    for stream in streams:
        trunk.wait_stream(stream)
    _spare_streams[device] += streams
    return results


def _take_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands out each priority's 32 streams round-robin, so one of the default priority may be in use."""
    spare = _spare_streams[device]
    return spare.pop() if spare else torch.cuda.Stream(device, priority=-1)


def _capture(run: Callable[[], None], stream: torch.cuda.Stream) -> Any:
    if torch.__version__ < "2.13" and torch.version.cuda and find_spec("cuda") and find_spec("cuda.bindings"):
        try:
            return _DriverGraph(run, stream)
        except RuntimeError as error:
            if "generator not in capture mode" not in str(error):  # Only PyTorch's graph can replay random draws.
                raise
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        run()
    finally:
        graph.capture_end()
    return graph


def _drop(owner: list[Any], stream: torch.cuda.Stream) -> None:
    _dropped.append((owner.pop(), stream))
    if _lock.acquire(blocking=False):
        try:
            _free_dropped()
        finally:
            _lock.release()


def _free_dropped() -> None:
    while _dropped:
        stream = _dropped.pop()[1]
        _spare_streams[stream.device].append(stream)


class _DriverGraph:
    """A graph like `torch.cuda.CUDAGraph`, with a private memory pool, that leaves the random generator alone."""

    def __init__(self, run: Callable[[], None], stream: torch.cuda.Stream) -> None:
        from cuda.bindings import driver

        self._driver, self._device, pool = driver, stream.device, torch.cuda.graph_pool_handle()
        self._context = _checked(driver.cuStreamGetCtx(stream.cuda_stream))
        torch._C._cuda_beginAllocateCurrentThreadToPool(stream.device_index, pool)
        weakref.finalize(self, torch._C._cuda_releasePool, stream.device_index, pool).atexit = False
        try:
            mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            _checked(driver.cuStreamBeginCapture(stream.cuda_stream, mode))
            run()
        finally:
            status, graph = driver.cuStreamEndCapture(stream.cuda_stream)
            torch._C._cuda_endAllocateToPool(stream.device_index, pool)
        _checked((status,))
        flags = driver.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH
        self._executable = _checked(driver.cuGraphInstantiate(graph, flags))
        _checked(driver.cuGraphDestroy(graph))
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def replay(self) -> None:
        with self._in_context():
            stream = torch.cuda.current_stream(self._device).cuda_stream
            _checked(self._driver.cuGraphLaunch(self._executable, stream))

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        """Make the graph's context current, as the calling thread may have another GPU's context, or none yet."""
        _checked(self._driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()


def _checked(returned: tuple[Any, ...]) -> Any:
    """Raise if a driver call failed, or else return the result that follows its status."""
    if returned[0]:
        raise RuntimeError(f"capture: the CUDA driver reported {returned[0].name}")
    return returned[-1]
