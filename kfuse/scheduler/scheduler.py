"""What stands behind a queue: decides when commands are submitted, and submits them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kfuse.backends.device import Device, Stream
from kfuse.counters import COUNTERS
from kfuse.errors import CompileError, InternalErrorWarning, LaunchError, LocalMemoryError, VerificationError
from kfuse.fusion.refusal import Reason, Refusal
from kfuse.report import Submission
from kfuse.report.history import History
from kfuse.scheduler import losses
from kfuse.scheduler.commands import Command, Pending, allocations_of
from kfuse.scheduler.event import Event, sort_events
from kfuse.scheduler.launcher import Shape
from kfuse.scheduler.loans import Loans
from kfuse.scheduler.memory import Allocation, AllocationError, View
from kfuse.scheduler.overruns import find_overruns
from kfuse.scheduler.param import defaults
from kfuse.scheduler.peers import peers_on
from kfuse.scheduler.planning import Planner
from kfuse.scheduler.prepared import as_written, not_deferred, unplanned
from kfuse.scheduler.snapshots import take_snapshots

if TYPE_CHECKING:
    from kfuse.scheduler.recording import Recording

MOST_PENDING = 4096
NO_EVENTS: Iterable[Event] = ()
_new = object.__new__

Build = Callable[..., list[Command]]
"""Takes a scheduler and a call's arguments, checks them, and returns the commands that do it."""


class Scheduler:
    def __init__(self, device: Device, stream: Stream) -> None:
        self.device, self.stream = device, stream
        self.peers = peers_on(device)
        self.lock = self.peers.lock
        self.regions: list[History] = []
        """Those that are open, innermost last."""
        self._defers = False
        self._pending, self._planner = Pending(), Planner(device)
        self._submitted = 0
        self._warned_of: set[type] = set()
        with self.lock:
            self.peers.schedulers.add(self)

    @property
    def recording(self) -> Recording | None:
        """The graph that this thread is recording on this queue."""
        recording = self.peers.recording
        return recording if recording and recording.scheduler is self else None

    # Regions

    def open_region(self, region: History) -> None:
        with self.lock:
            if region in self.regions:
                raise LaunchError("this region is open already: call queue.fusion() again to nest another")
            if self._pending.commands:
                self.flush("an inner region")
            self.regions.append(region)
            self._defers = not region.why_unfused

    def close_region(self, region: History) -> None:
        with self.lock:
            try:
                if self._pending.commands:
                    for other in self.regions:
                        if other is not region:
                            other.blame("the end of an inner region")
                    self._submit_pending()
            finally:
                self.regions.remove(region)
                self._defers = bool(self.regions) and not self.regions[-1].why_unfused
                if self._pending.commands:  # left by an interrupt; later launches would overtake it
                    self.flush(fuse=False)

    # Commands

    def launch(self, shape: Shape, arguments: Sequence[Any]) -> Event | None:
        """Take a launch with everyday arguments. Return None, having done nothing, for any other."""
        with self.lock:
            if (command := shape.bind(shape, self, arguments)) is None or self.peers.recordings:
                return None
            if not self._defers:
                self._run_as_written(command)
                return self.count_one()
            commands = self._pending.commands
            position = len(commands)
            event = _new(Event)  # its `__init__` would be a tenth of a launch
            event._scheduler = self
            event._number = self._submitted + position
            commands.append(command)
            if position + 1 >= MOST_PENDING:
                self._make_room()
            return event

    def submit(self, build: Build, arguments: Sequence[Any], after: Iterable[Event] = NO_EVENTS) -> Event:
        """Take any call: record it in a graph, defer it, or run it."""
        loans = Loans(self)
        arguments = list(map(loans.take, arguments))
        if not loans.lender:
            return self._submit(build, arguments, after)
        if recording := self.recording:
            recording.finders |= loans.finders
            return self._submit(build, arguments, after)
        self.flush("another library's array")
        event = self._submit(build, arguments, after)
        with self.lock:
            if self._pending.commands:
                self.report(not_deferred(loans.lender))
                self.flush(fuse=False)
        loans.give_back()
        return event

    def _submit(self, build: Build, arguments: Sequence[Any], after: Iterable[Event]) -> Event:
        with self.lock:
            commands = build(self, *defaults(arguments))
            self.require_device(allocations_of(commands))
        recording = self.recording
        own, recorded = sort_events(after, self, recording)  # without the lock, since it may take another device's
        with self.lock:
            self.adopt(allocations_of(commands))
            if recording is not None:
                return recording.add(commands, build, arguments, recorded)
            self.adopt_unnamed(commands)
            if not self._defers:
                for command in commands:
                    self._run_as_written(command)
                return self.count_one()
            pending = self._pending
            if commands:
                waiting = (number - self._submitted for number in own if number >= self._submitted)
                pending.orderings += [(each, len(pending.commands)) for each in waiting]
            pending.commands += commands
            last = self._submitted + len(pending.commands) - 1
            if len(pending.commands) >= MOST_PENDING:
                self._make_room()
            return Event(self, last if commands else max(own, default=-1))

    def discard(self, views: Sequence[View], given: Sequence[object]) -> None:
        """`given` is how the user named each view, which may be a `Param`."""
        with self.lock:
            for view in views:
                if view.start.allocation.owner is not self:
                    self.adopt([view.start.allocation])
            if self.peers.recordings and (recording := self.recording):
                recording.discard(views, given)
            elif position := len(self._pending.commands):
                discards = self._pending.discards
                for view in views:
                    discards.append((position, view))
                if len(discards) >= MOST_PENDING * 16:
                    self.flush("a full batch")
            elif self.stream.heeds_discards:
                self._forget(views)

    def count_one(self) -> Event:
        """Return the event of work that has just gone to the stream. Nothing is pending."""
        self._submitted += 1
        return Event(self, self._submitted - 1)

    @property
    def submitted(self) -> int:
        """How many commands have gone to the stream."""
        return self._submitted

    @property
    def has_pending(self) -> bool:
        return bool(self._pending.commands)

    def is_pending(self, number: int) -> bool:
        with self.lock:
            return number >= self._submitted

    # Other queues

    def require_device(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            if (device := allocation.owner.device) is not self.device:
                devices = f"on {device.name!r} cannot be used by a queue on {self.device.name!r}"
                raise LaunchError(f"an array {devices}: copy it with queue.array(array.numpy())")

    def adopt(self, allocations: Iterable[Allocation]) -> None:
        """Take over from the queues that used these last. The stream waits for theirs; the host does not."""
        foreign = [each for each in allocations if each.owner is not self]
        self.require_device(foreign)
        recording = self.peers.recording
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
        peers = self.peers
        if len(peers.schedulers) > 1 and any(shape.launcher.may_roam(facts) for shape, facts, _, _ in commands):
            self.adopt(peers.exposed)

    # Submitting

    def flush(self, cause: str | None = None, *, fuse: bool = True) -> None:
        """Submit what is pending. `cause` says what forced that before its region ended."""
        with self.lock:
            if not self._pending.commands:
                return
            if cause:
                for region in self.regions:
                    region.blame(cause)
            if fuse:
                self._submit_pending()
            else:
                self._run_one_by_one()

    def report(self, submission: Submission) -> None:
        for region in self.regions:
            region.add(submission)

    def _make_room(self) -> None:
        """The latest launches stay, since their step may be incomplete and its temporaries are still alive."""
        for region in self.regions:
            region.blame("a full batch")
        self._submit_pending(keep=MOST_PENDING // 16)

    def _submit_pending(self, keep: int = 0) -> None:
        pending = self._pending
        commands = pending.commands
        first_shape = commands[0][0]
        for recognize, habit in self._planner.habits.get(first_shape, ()):
            if (found := recognize(pending)) is not None:
                allocations, bases = found
                COUNTERS.plan_hits += 1
                self._pending = Pending()
                self._submitted += len(commands)
                try:
                    habit.run(self.stream, commands, 0, allocations, bases)
                except AllocationError as error:
                    raise losses.error_for(error, commands, losses.not_run(habit, allocations, error)) from None
                self.report(habit.submission)
                count = len(commands)
                break
        else:
            count = self._plan_and_run(keep)
        if pending.discards and self.stream.heeds_discards:
            self._forget_final_discards(pending, count)

    def _plan_and_run(self, keep: int) -> int:
        """Return how many commands were submitted by a plan."""
        pending = self._pending
        commands = pending.commands
        try:
            parts = take_snapshots(pending, lambda allocation: allocation.fate())
            if keep:
                parts = parts[:1] + [part for part in parts[1:] if part.stop <= len(commands) - keep]
            plans = [self._planner.find(part.snapshot) for part in parts]
            if plans[0] is not None and parts[0].stop == len(commands):
                self._planner.note_block(parts[0].snapshot, plans[0])
            overruns = find_overruns(parts, plans)
        except Exception as error:  # the launches are still owed
            self._run_one_by_one(error)
            return 0
        if overruns:
            self._run_one_by_one(refused=overruns)
            return 0
        count = parts[-1].stop
        self._pending = pending.rest(count)
        self._submitted += count
        differences = []
        for (snapshot, start, allocations, bases), plan in zip(parts, plans, strict=True):
            reached, stop = start, start + snapshot.length
            try:
                if plan is None:
                    for reached in range(start, stop):
                        shape, _, _, values = commands[reached]
                        shape.run(self.stream, values)
                    self.report(unplanned(snapshot.shapes[: snapshot.length]))
                else:
                    plan.run(self.stream, commands, start, allocations, bases)
                    self.report(plan.submission)
            except VerificationError as difference:  # its plan has run, and the later ones are still owed
                differences.append(difference)
            except AllocationError as error:
                lost = [start + k for k in losses.not_run(plan, allocations, error)] if plan else range(reached, stop)
                self._drop_pending()  # they may need what was not computed
                raise losses.error_for(error, commands, [*lost, *range(stop, len(commands))]) from None
        if differences:
            raise differences[0]
        return count

    def _drop_pending(self) -> Pending:
        pending, self._pending = self._pending, Pending()
        self._submitted += len(pending.commands)
        return pending

    def _run_as_written(self, command: Command) -> None:
        shape, _, _, values = command
        shape.run(self.stream, values)
        if self.regions:
            self.report(as_written(shape))

    def _run_one_by_one(self, failure: Exception | None = None, refused: Mapping[int, Exception] = {}) -> None:
        """Run all that can run. A kernel that cannot be loaded is the user's error; any other failure is ours."""
        pending = self._drop_pending()
        count = len(pending.commands)
        if failure is not None and count > 1:
            self.report(Submission(0, refusals=(Refusal(0, count - 1, Reason.INTERNAL_ERROR, repr(failure)),)))
        errors = dict(sorted(refused.items()))
        for position, command in enumerate(pending.commands):
            try:
                if position not in refused:
                    self._run_as_written(command)
            except (CompileError, LocalMemoryError) as error:
                errors[position] = error
            except AllocationError as error:
                raise losses.error_for(error, pending.commands, {*errors, *range(position, count)}) from None
        if errors:
            (first := next(iter(errors.values()))).add_note(losses.describe(pending.commands, errors))
            raise first
        if self.stream.heeds_discards:
            self._forget_final_discards(pending, count)
        if failure is not None:
            self.warn_of_failure(failure)

    def _forget_final_discards(self, pending: Pending, count: int) -> None:
        last_uses = {each.allocation: k for k, (_, _, pointers, _) in enumerate(pending.commands) for each in pointers}
        final = (view for k, view in pending.discards if last_uses.get(view.start.allocation, -1) < k <= count)
        self._forget(final)

    def _forget(self, views: Iterable[View]) -> None:
        for view in views:
            allocation = view.start.allocation
            if allocation.is_resident and view.is_dense and not allocation.exposed:
                start, stop = view.span
                self.stream.discard(allocation.address() + start, stop - start)

    def warn_of_failure(self, failure: Exception) -> None:
        """A loop would meet the same fault at every step."""
        if type(failure) not in self._warned_of:
            warning = InternalErrorWarning(f"kfuse could not fuse, and ran the launches unfused: {failure!r}")
            warning.__cause__ = failure
            warnings.warn(warning, stacklevel=2)
            self._warned_of.add(type(failure))
