"""CUDA streams, and the events in them."""

import collections
import contextlib
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

from cuda.bindings import driver as cu

from kfuse.backends.cuda import cooperative
from kfuse.backends.cuda.chains import ChainLauncher, CudaChain, Function
from kfuse.backends.cuda.driver import Context, checked, explicit_stream, memory_at
from kfuse.backends.cuda.graphs import CudaGraph
from kfuse.backends.cuda.recent_launches import launches_on
from kfuse.backends.device import Bytes, Chain, Marker, Replayer, Stream
from kfuse.errors import DeviceError

_POSTPONED: collections.deque[tuple["CudaStream", int]] = collections.deque()
"""The memory that was dropped while its stream was being captured."""


class _CudaMarker(Marker):
    def __init__(self, context: Context, stream: Any, flags: Any) -> None:
        self._call = context.call
        self.event = self._call("create an event", cu.cuEventCreate, flags)
        weakref.finalize(self, cu.cuEventDestroy, self.event).atexit = False
        self._call("record an event", cu.cuEventRecord, self.event, stream)

    @property
    def done(self) -> bool:
        result = cu.cuEventQuery(self.event)
        if result[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
            return False
        checked(result, "finish its work")
        return True

    def wait(self) -> None:
        self._call("finish its work", cu.cuEventSynchronize, self.event)

    def seconds_since(self, earlier: Marker) -> float:
        assert isinstance(earlier, _CudaMarker)
        return float(self._call("tell the time", cu.cuEventElapsedTime, earlier.event, self.event)) / 1000


class CudaStream(Stream):
    def __init__(self, context: Context, pool: Any, handle: int) -> None:
        self.handle, self._stream = handle, explicit_stream(handle)
        self._context, self._call, self._pool = context, context.call, pool
        self._recent = launches_on(context.address, handle)
        self._launcher = ChainLauncher(context, int(self._stream))
        self.state = self._launcher.state

    @property
    def is_capturing(self) -> bool:
        """The legacy stream answers with an error while a stream that it would wait for is captured."""
        error, status = self._call("be queried", lambda: (0, cu.cuStreamIsCapturing(self._stream)))
        return bool(error == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT or (not error and status))

    def allocate(self, nbytes: int) -> int:
        _free_postponed()
        action = f"allocate {nbytes:,} bytes"
        return int(self._call(action, cu.cuMemAllocFromPoolAsync, max(nbytes, 1), self._pool, self._stream))

    def free(self, address: int) -> None:
        """A finaliser may run during another library's capture, which forbids this call unless the thread opts out."""
        with contextlib.suppress(DeviceError):  # after a fault, whose error the user has seen
            if self.is_capturing:
                _POSTPONED.append((self, address))
                return
            relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            mode = checked(cu.cuThreadExchangeStreamCaptureMode(relaxed), "free memory")
            try:
                self._call("free memory", cu.cuMemFreeAsync, address, self._stream)
            finally:
                cu.cuThreadExchangeStreamCaptureMode(mode)

    def upload(self, address: int, source: Bytes) -> None:
        host = source.ctypes.data
        self._call("copy from the host", cu.cuMemcpyHtoDAsync, address, host, source.nbytes, self._stream)
        if memory_at(host).kind:  # only pageable memory has been read by now
            self.synchronize()

    def download(self, target: Bytes, address: int) -> None:
        self._call("copy to the host", cu.cuMemcpyDtoHAsync, target.ctypes.data, address, target.nbytes, self._stream)
        self.synchronize()

    def clear(self, address: int, nbytes: int) -> None:
        self._call("clear memory", cu.cuMemsetD8Async, address, 0, nbytes, self._stream)

    def run(self, chain: Chain, arguments: bytes) -> None:
        if isinstance(chain, CudaChain):
            self._recent.append(chain.titles)
            self._launcher.launch(chain, arguments)
        else:  # it has captured work
            self.replayer(chain, itertools.pairwise(range(len(chain.calls)))).run(arguments)

    def replayer(self, chain: Chain, edges: Iterable[tuple[int, int]]) -> Replayer:
        is_cooperative = any(isinstance(each, Function) and each.is_cooperative for each, *_ in chain.calls)
        if isinstance(chain, CudaChain) and (is_cooperative or len(chain.calls) == 1):
            return Replayer(self, chain)
        return cooperative.InTurn(self, chain) if is_cooperative else CudaGraph(self, self._context, chain, edges)

    def follow(self, marker: Marker) -> None:
        if isinstance(marker, _CudaMarker):
            self._call("wait for another stream", cu.cuStreamWaitEvent, self._stream, marker.event, 0)
        else:
            marker.wait()

    def mark(self) -> Marker:
        return _CudaMarker(self._context, self._stream, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def timestamp(self) -> Marker:
        return _CudaMarker(self._context, self._stream, cu.CUevent_flags.CU_EVENT_DEFAULT)

    def synchronize(self) -> None:
        _free_postponed()
        waited_for = len(self._recent)
        self._call("finish its work", cu.cuStreamSynchronize, self._stream)
        if len(self._recent) == waited_for:  # or else another thread has launched meanwhile
            self._recent.clear()


def _free_postponed() -> None:
    with contextlib.suppress(IndexError):  # another thread was quicker
        for _ in range(len(_POSTPONED)):
            stream, address = _POSTPONED.popleft()
            stream.free(address)
