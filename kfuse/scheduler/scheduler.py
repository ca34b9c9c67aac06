"""What stands behind a queue: accepts commands, orders them with other queues', and has them held or run."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from kfuse.backends.device import Device, Stream
from kfuse.errors import LaunchError
from kfuse.fusion.refusal import Reason, Refusal
from kfuse.report import Submission
from kfuse.scheduler.device_state import state_of
from kfuse.scheduler.dispatcher import Dispatcher, OpenRegion
from kfuse.scheduler.event import Event, sort_events
from kfuse.scheduler.graphs.param import defaults
from kfuse.scheduler.graphs.recording import Build, Recording
from kfuse.scheduler.launch.commands import Command, allocations_of
from kfuse.scheduler.memory.allocation import Allocation, Owner
from kfuse.scheduler.memory.foreign_arrays import ForeignArrays, why_at_once
from kfuse.scheduler.memory.views import View

NO_EVENTS: Iterable[Event] = ()


class Scheduler:
    __slots__ = ("__dict__", "__weakref__", "dispatcher", "lock", "recordings")  # `repeat` reads these

    def __init__(self, device: Device, stream: Stream) -> None:
        self.device, self.stream, self.state = device, stream, state_of(device)
        self.lock, self.addresses, self.recordings = self.state.lock, self.state.addresses, self.state.recordings
        self.dispatcher = Dispatcher(device, stream)
        self.regions = self.dispatcher.regions
        with self.lock:
            self.state.schedulers.add(self)

    @property
    def recorder(self) -> Owner | None:
        """The scheduler on this device on which this thread is recording a graph."""
        recording = self.state.recording
        return recording.scheduler if recording else None

    @property
    def recording(self) -> Recording | None:
        """The graph that this thread is recording on this queue."""
        recording = self.state.recording
        return recording if recording and recording.scheduler is self else None

    @property
    def submitted(self) -> int:
        """How many commands have gone to the stream."""
        return self.dispatcher.pending.first

    @property
    def has_pending(self) -> bool:
        return bool(self.dispatcher.pending.commands)

    # Regions

    def open_region(self, region: OpenRegion) -> None:
        with self.lock:
            if self.regions or self.dispatcher.pending.commands:
                if region in self.regions:
                    raise LaunchError("this region is open already: call queue.fusion() again to nest another")
                self.flush("an inner region")
            self.dispatcher.open(region)

    def close_region(self, region: OpenRegion) -> None:
        try:
            self.dispatcher.flush(self.lock, "the end of an inner region", ending=region)
        finally:
            if region in self.regions:  # a flush that did not have to wait has closed it
                with self.lock:
                    self.dispatcher.close(region)

    # Commands

    def submit(self, build: Build, arguments: Sequence[Any], after: Iterable[Event] = NO_EVENTS) -> Event:
        """Take any call: record it in a graph, defer it, or run it."""
        foreign = ForeignArrays(self)
        arguments = list(map(foreign.take, arguments))
        if recording := self.recording:
            recording.finders |= foreign.finders
        elif foreign.kind:
            self.flush("another library's array")
        with self.lock:
            commands = build(self, *defaults(arguments))
            self.require_device(allocations_of(commands))
        own, recorded = sort_events(after, self, recording and recording.identity)  # it may take another device's lock
        dispatcher, number = self.dispatcher, max(own, default=-1)
        with self.lock:
            self.adopt(allocations_of(commands))
            if recording is not None:
                return recording.add(commands, build, arguments, recorded)
            self.adopt_unnamed(commands)
            if commands and own:
                dispatcher.order_next(own)
            if commands and foreign.kind and dispatcher.fuses:
                dispatcher.report(_not_deferred(foreign.kind))
                dispatcher.pending.commands += commands
                self.flush(fuse=False)
                number = self.submitted - 1
            else:
                for command in commands:
                    number = dispatcher.accept(command)
        if dispatcher.is_due:
            dispatcher.advance(self.lock)
        foreign.hand_back()
        return Event(self, number)

    def discard(self, views: Sequence[View], given: Sequence[object]) -> None:
        """Note that some views are dead. `given` is how the user named each, which may be a `Param`."""
        with self.lock:
            for view in views:
                view.require_writable("what is discarded")
                if view.start.allocation.owner is not self:
                    self.adopt([view.start.allocation])
            if self.recordings and (recording := self.recording):
                recording.discard(views, given)
            else:
                self.dispatcher.discard(self.lock, views)

    def count_one(self) -> Event:
        """Number work that went straight to the stream as a command, and return its event. Nothing is pending."""
        pending = self.dispatcher.pending
        pending.first += 1
        return Event(self, pending.first - 1)

    def flush(self, cause: str | None = None, *, fuse: bool = True) -> None:
        """Submit what is pending. `cause` says what forced that before its region ended."""
        self.dispatcher.flush(self.lock, cause, fuse=fuse)

    def flush_for_reading(self, allocation: Allocation) -> None:
        """Submit all that may write an allocation of this queue's."""
        with self.lock:
            if self.recorder is not None:
                raise LaunchError(
                    "an array cannot be read while a graph is recorded, since nothing has run: replay it first"
                )
            schedulers = list(self.state.schedulers) if allocation.state.is_exposed else [self]
        for scheduler in schedulers:
            scheduler.flush("a read")

    # Other queues

    def require_device(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            if (device := allocation.owner.device) is not self.device:
                devices = f"on {device.name!r} cannot be used by a queue on {self.device.name!r}"
                raise LaunchError(f"an array {devices}: copy it with queue.array(array.numpy())")

    def adopt(self, allocations: Iterable[Allocation]) -> None:
        """Take over from the queues that used these last. The stream waits for theirs; the host does not."""
        if not (foreign := [each for each in allocations if each.owner is not self]):
            return
        self.require_device(foreign)
        recording = self.state.recording
        if recording and recording.scheduler is not self and not recording.allocations.isdisjoint(foreign):
            raise LaunchError("this array is part of a graph that another queue is recording, and which has not run")
        for previous in dict.fromkeys(each.owner for each in foreign):
            previous.flush("another queue")
            if previous.stream.handle != self.stream.handle:
                self.stream.follow(previous.stream.mark())
        for allocation in foreign:
            allocation.hand_to(self)

    def adopt_unnamed(self, commands: Iterable[Command]) -> None:
        """A command that follows pointers of unknown origin counts as naming every exposed allocation."""
        if len(self.state.schedulers) > 1 and any(command.config.signature.may_roam for command in commands):
            self.adopt(self.addresses.exposed)


@functools.lru_cache(maxsize=64)
def _not_deferred(kind: str) -> Submission:
    return Submission(0, refusals=(Refusal(0, 0, Reason.FOREIGN_ARRAY, why_at_once(kind)),))
