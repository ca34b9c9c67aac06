"""What stands behind a queue: decides when commands are submitted, and submits them."""

import functools
import threading
import warnings
from collections.abc import Iterable

from kfuse.backends.device import Device, Stream
from kfuse.errors import CompileError, InternalErrorWarning, LaunchError
from kfuse.fusion.refusal import Reason, Refusal
from kfuse.scheduler.event import Event, number_in
from kfuse.scheduler.history import History
from kfuse.scheduler.launcher import Shape, Value
from kfuse.scheduler.memory import Allocation, Pointer, View
from kfuse.scheduler.pending import Pending
from kfuse.scheduler.planning import find_plan
from kfuse.scheduler.report import KernelReport, Submission

MOST_PENDING = 8192
NO_EVENTS: Iterable[Event] = ()


class Scheduler:
    def __init__(self, device: Device, stream: Stream) -> None:
        self.device, self.stream = device, stream
        self.lock = threading.RLock()
        self._regions: list[History] = []
        """Those that are open, innermost last."""
        self._pending = Pending()
        self._recorded = 0

    def open_region(self, region: History) -> None:
        with self.lock:
            if region in self._regions:
                raise LaunchError("this region is open already: call queue.fusion() again to nest another")
            self.flush("an inner region")
            self._regions.append(region)

    def close_region(self, region: History) -> None:
        with self.lock:
            if self._pending.commands:
                self._blame("the end of an inner region", (each for each in self._regions if each is not region))
            try:
                self.flush()
            finally:
                try:
                    self.flush(fuse=False)  # what an interrupt left pending, which later launches would overtake
                finally:
                    self._regions.remove(region)

    def submit(self, shape: Shape, values: list[Value], after: Iterable[Event] = NO_EVENTS) -> Event:
        """Record a launch, or run it if no region defers it."""
        for value in values:
            if isinstance(value, Pointer) and value.allocation.owner is not self:
                self._adopt(value.allocation)
        earlier = () if after is NO_EVENTS else self._await_foreign(after)
        with self.lock:
            if shape.is_empty:
                return Event(self, max(earlier, default=-1))
            for index in shape.launcher.escaping:
                if isinstance(value := values[index], Pointer):
                    value.allocation.exposed = True
            if self._regions and not self._regions[-1].why_unfused:
                self._defer(shape, values, earlier)
            else:
                self._run_as_written(shape, values)
            self._recorded += 1
            event = Event(self, self._recorded - 1)
            if len(self._pending.commands) >= MOST_PENDING:
                self.flush("a full batch")
            return event

    def discard(self, view: View) -> None:
        if view.start.allocation.owner is not self:
            self._adopt(view.start.allocation)
        with self.lock:
            if view.start.allocation in self._pending.allocations:
                self._pending.discard(view)
            elif not view.start.allocation.exposed:
                self._forget(view)

    def is_pending(self, number: int) -> bool:
        with self.lock:
            return number >= self._recorded - len(self._pending.commands)

    def flush(self, cause: str | None = None, *, fuse: bool = True) -> None:
        """Submit what is pending. `cause` says what forced that before its region ended."""
        with self.lock:
            if not self._pending.commands:
                return
            if cause is not None:
                self._blame(cause, self._regions)
            plan = failure = None
            try:
                plan = find_plan(self._pending.snapshot(), self.device) if fuse else None
            except Exception as error:  # the launches are still owed
                failure = error
            pending, self._pending = self._pending, Pending()
            if plan is None:
                self._run_one_by_one(pending, failure)
            else:
                plan.run(pending, self.stream)
                self._report(plan.submission)
            self._forget_final_discards(pending)

    def _defer(self, shape: Shape, values: list[Value], earlier: Iterable[int]) -> None:
        position = len(self._pending.commands)
        for number in earlier:
            if self.is_pending(number):
                self._pending.orderings.append((position - (self._recorded - number), position))
        self._pending.add(shape, values)

    def _run_as_written(self, shape: Shape, values: list[Value]) -> None:
        shape.compiled.launch(self.stream, shape.grid, shape.block, shape.shared_bytes, values)
        if self._regions:
            self._report(_alone(shape))

    def _run_one_by_one(self, pending: Pending, failure: Exception | None) -> None:
        """Run all that can run. A kernel that cannot be compiled is the user's error; any other failure is ours."""
        if failure is not None and len(pending.commands) > 1:
            refusal = Refusal(0, len(pending.commands) - 1, Reason.INTERNAL_ERROR, repr(failure))
            self._report(Submission(0, refusals=(refusal,)))
        errors = []
        for command in pending.commands:
            try:
                self._run_as_written(*command)
            except CompileError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        if failure is not None:
            warning = InternalErrorWarning(f"kfuse could not fuse, and ran the launches unfused: {failure!r}")
            warning.__cause__ = failure
            warnings.warn(warning, stacklevel=2)

    def _report(self, submission: Submission) -> None:
        for region in self._regions:
            region.add(submission)

    @staticmethod
    def _blame(cause: str, regions: Iterable[History]) -> None:
        for region in regions:
            region.early_submissions[cause] += 1

    def _adopt(self, allocation: Allocation) -> None:
        """Take over from the queue that used an allocation last. No lock is held, so two queues cannot deadlock."""
        previous = allocation.owner
        if previous.device is not self.device:
            devices = f"on {previous.device.name!r} cannot be used by a queue on {self.device.name!r}"
            raise LaunchError(f"an array {devices}: copy it with queue.array(array.numpy())")
        previous.flush("another queue")
        if previous.stream.handle != self.stream.handle:
            previous.stream.synchronize()
        allocation.owner = self

    def _await_foreign(self, after: Iterable[Event]) -> list[int]:
        """Wait for other queues' events, and return the numbers of this one's."""
        events = list(after) if isinstance(after, Iterable) else [] if after is None else [after]
        if not all(isinstance(event, Event) for event in events):
            raise LaunchError(f"after= takes the events that launches return, not {after!r:.60}")
        numbers = []
        for event in events:
            if (number := number_in(event, self)) is None:
                event.wait()
            else:
                numbers.append(number)
        return numbers

    def _forget_final_discards(self, pending: Pending) -> None:
        if not pending.discards:
            return
        last_uses = {
            value.allocation: position
            for position, command in enumerate(pending.commands)
            for value in command.values
            if isinstance(value, Pointer)
        }
        for position, view in pending.discards:
            if last_uses[view.start.allocation] < position and not view.start.allocation.exposed:
                self._forget(view)

    def _forget(self, view: View) -> None:
        if view.start.allocation.is_resident and view.is_dense:
            start, stop = view.span
            self.stream.discard(view.start.allocation.address() + start, stop - start)


@functools.lru_cache(maxsize=1024)
def _alone(shape: Shape) -> Submission:
    names = (shape.launcher.kernel.name,)
    return Submission(1, (KernelReport.of(shape.compiled, (0,), names, shape.grid, shape.block, shape.shared_bytes),))
