"""Streams, events and waits. A stream is only a name, unless it is being captured."""

from typing import NamedTuple

from cuda.bindings.driver import CUevent_flags, CUstream_flags

from kfuse.interop.emulator.abi import Failure, Resource, Status, Unsigned, require
from kfuse.interop.emulator.contexts import Context, Contexts
from kfuse.interop.emulator.engine import Engine
from kfuse.interop.emulator.link import Order
from kfuse.interop.emulator.nodes import Graph, Node, Work, steps_of

_LEGACY, _PER_THREAD = 1, 2
_EVENT_FLAGS = sum(CUevent_flags)


class Capture:
    """A graph in the making."""

    def __init__(self, origin: "Stream") -> None:
        self.origin, self.graph = origin, Graph()
        self.is_over = self.is_broken = False


class Place(NamedTuple):
    """A point in a capture."""

    capture: Capture
    after: tuple[Node, ...]


class _InCapture(Resource):
    _place: Place | None = None

    @property
    def place(self) -> Place | None:
        return None if self._place is None or self._place.capture.is_over else self._place

    @place.setter
    def place(self, place: Place | None) -> None:
        self._place = place

    def forbid_capture(self, status: int = Status.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) -> None:
        """Fail a call that a graph cannot hold, and the capture with it."""
        if self.place:
            self.place.capture.is_broken = True
            raise Failure(status)


class Stream(_InCapture):
    def __init__(self, context: Context, flags: int = 0, *, is_legacy: bool = False) -> None:
        super().__init__(context)
        self.context, self.flags, self.is_legacy = context, flags, is_legacy

    def captures(self, work: Work) -> bool:
        """Add work to the graph that is being captured, if any is."""
        if place := self.place:
            require(not place.capture.is_broken, Status.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
            self.place = Place(place.capture, (Node(place.capture.graph, work, place.after),))
        return place is not None


class Event(_InCapture):
    def __init__(self, context: Context, *, is_timed: bool) -> None:
        super().__init__(context)
        self.is_timed = is_timed
        self.time: float | None = None


class Streams:
    """Answers the calls about streams and events."""

    def __init__(self, engine: Engine, contexts: Contexts) -> None:
        self._engine, self._host, self._link, self._contexts = engine, engine.host, engine.host.link, contexts
        self._defaults: dict[tuple[Context, int | None], Stream] = {}
        """By their threads, of which the legacy stream has none."""

    def named(self, handle: int) -> Stream:
        self._engine.check()
        if handle > _PER_THREAD:
            return Stream.of(handle)
        request, context = self._link.request, self._contexts.current
        is_legacy = handle == _LEGACY or not (handle or request.is_per_thread)
        if (key := (context, None if is_legacy else request.thread)) not in self._defaults:
            self._defaults[key] = Stream(context, is_legacy=is_legacy)
            self._defaults[key].at_release.callback(self._defaults.pop, key)
        return self._defaults[key]

    def submit(self, stream: Stream, work: Work) -> None:
        if not stream.captures(work):
            for step in steps_of(work):
                self._engine.run(step)

    def cuStreamCreate(self, out: int, flags: Unsigned) -> None:
        require(flags <= CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._host.store(out, Stream(self._contexts.current, flags).handle)

    def cuStreamDestroy(self, handle: int) -> None:
        self._engine.check()
        Stream.of(handle).release()

    def cuStreamSynchronize(self, stream: Stream) -> None:
        stream.forbid_capture()
        self._engine.wait()

    cuStreamCreateWithPriority, cuStreamDestroy_v2, cuStreamQuery = cuStreamCreate, cuStreamDestroy, cuStreamSynchronize

    def cuStreamWaitEvent(self, stream: Stream, event: Event) -> None:
        """An event from a capture draws the stream into that."""
        if theirs := event.place:
            require(not stream.is_legacy, Status.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
            own = stream.place or theirs
            require(own.capture is theirs.capture, Status.CUDA_ERROR_STREAM_CAPTURE_MERGE)
            stream.place = Place(own.capture, tuple(dict.fromkeys(own.after + theirs.after)))

    def cuStreamGetFlags(self, stream: Stream, out: int) -> None:
        self._host.store(out, stream.flags, "I")

    def cuStreamGetPriority(self, stream: Stream, out: int) -> None:
        self._host.store(out, 0, "i")

    def cuStreamGetId(self, stream: Stream, out: int) -> None:
        self._host.store(out, stream.handle)

    def cuStreamGetDevice(self, stream: Stream, out: int) -> None:
        self._host.store(out, stream.context.device, "i")

    def cuStreamGetCtx(self, stream: Stream, out: int) -> None:
        self._host.store(out, stream.context.handle)

    def cuStreamGetCtx_v2(self, stream: Stream, out: int, out_green: int) -> None:
        self._host.offer(out, stream.context.handle)
        self._host.offer(out_green, 0)

    def cuLaunchHostFunc(self, stream: Stream, function: int, data: int) -> None:
        self._call_back(stream, function, data)

    def cuStreamAddCallback(self, handle: int, function: int, data: int) -> None:
        self._call_back(self.named(handle), function, handle, Status.CUDA_SUCCESS, data)

    def cuEventCreate(self, out: int, flags: Unsigned) -> None:
        is_timed = not flags & CUevent_flags.CU_EVENT_DISABLE_TIMING
        require(flags <= _EVENT_FLAGS and not (is_timed and flags & CUevent_flags.CU_EVENT_INTERPROCESS))
        self._host.store(out, Event(self._contexts.current, is_timed=is_timed).handle)

    def cuEventDestroy(self, event: Event) -> None:
        self._engine.check()
        event.release()

    def cuEventRecord(self, event: Event, stream: Stream) -> None:
        event.place = stream.place
        event.time = self._engine.now() if event.is_timed and not stream.place else None

    def cuEventSynchronize(self, event: Event) -> None:
        event.forbid_capture(Status.CUDA_ERROR_CAPTURED_EVENT)
        self._engine.wait()

    cuEventDestroy_v2, cuEventRecordWithFlags, cuEventQuery = cuEventDestroy, cuEventRecord, cuEventSynchronize

    def cuEventElapsedTime(self, out: int, start: Event, stop: Event) -> None:
        self._engine.check()
        if start.time is None or stop.time is None:
            raise Failure(Status.CUDA_ERROR_INVALID_HANDLE)
        self._host.store(out, 1000 * (stop.time - start.time), "f")

    cuEventElapsedTime_v2 = cuEventElapsedTime

    def _call_back(self, stream: Stream, function: int, *arguments: int) -> None:
        require(function)
        self.cuStreamSynchronize(stream)
        self._link.order(Order.CALL_BACK, function, *arguments)
