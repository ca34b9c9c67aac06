"""Streams, events and waits. Streams are only names, since all work goes through one queue in order."""

import ctypes
import itertools

from cuda.bindings.runtime import cudaEventDisableTiming

from kfuse.interop.cudart.abi import Int, Status, require, store
from kfuse.interop.cudart.work import Work

_FIRST_HANDLE = 0x1000  # lower ones name the default streams
_BAD_HANDLE = Status.cudaErrorInvalidResourceHandle


class Streams:
    """Answers the calls about streams and events."""

    def __init__(self, work: Work) -> None:
        self._work, self._handles = work, itertools.count(_FIRST_HANDLE, 8)
        self._streams: set[int] = set()
        self._is_timed: dict[int, bool] = {}
        """For each event."""
        self._times: dict[int, float] = {}

    def cudaDeviceSynchronize(self) -> None:
        self._work.wait("cudaDeviceSynchronize")

    def cudaStreamCreate(self, out: int) -> None:
        store(out, stream := next(self._handles))
        self._streams.add(stream)

    cudaStreamCreateWithFlags = cudaStreamCreateWithPriority = cudaStreamCreate

    def cudaDeviceGetStreamPriorityRange(self, out_least: int, out_greatest: int) -> None:
        for out in filter(None, (out_least, out_greatest)):
            store(out, 0, ctypes.c_int)

    def cudaStreamDestroy(self, stream: int) -> None:
        require(stream in self._streams, _BAD_HANDLE)
        self._streams.remove(stream)

    def cudaStreamSynchronize(self, stream: int) -> None:
        self._work.wait("cudaStreamSynchronize")

    def cudaStreamQuery(self, stream: int) -> None:
        self._work.wait("cudaStreamQuery")

    def cudaStreamWaitEvent(self, stream: int, event: int, flags: Int) -> None:
        require(event in self._is_timed, _BAD_HANDLE)

    def cudaEventCreate(self, out: int) -> None:
        self.cudaEventCreateWithFlags(out, 0)

    def cudaEventCreateWithFlags(self, out: int, flags: Int) -> None:
        store(out, event := next(self._handles))
        self._is_timed[event] = not flags & cudaEventDisableTiming

    def cudaEventDestroy(self, event: int) -> None:
        require(event in self._is_timed, _BAD_HANDLE)
        del self._is_timed[event]
        self._times.pop(event, None)

    def cudaEventRecord(self, event: int, stream: int) -> None:
        """No kernel may span a point whose time is taken."""
        require(event in self._is_timed, _BAD_HANDLE)
        if self._is_timed[event]:
            self._work.submit("an event with timing")
            self._work.stream.synchronize()
            self._times[event] = self._work.clock.now()

    cudaEventRecordWithFlags = cudaEventRecord

    def cudaEventSynchronize(self, event: int) -> None:
        require(event in self._is_timed, _BAD_HANDLE)
        self._work.wait("a wait for an event")

    cudaEventQuery = cudaEventSynchronize

    def cudaEventElapsedTime(self, out: int, start: int, stop: int) -> None:
        require(start in self._times and stop in self._times, _BAD_HANDLE)
        store(out, 1000 * (self._times[stop] - self._times[start]), ctypes.c_float)
