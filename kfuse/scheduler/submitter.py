"""Submits a queue's pending commands: by a plan or as written, each exactly once, whatever interrupts that."""

import functools
import itertools
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence

from kfuse.backends.device import Device, Stream
from kfuse.counters import COUNTERS
from kfuse.errors import CompileError, DeviceError, Error, LocalMemoryError, VerificationError
from kfuse.executor.library import ABANDONED
from kfuse.fusion.refusal import Objection, Reason, Refusal
from kfuse.interrupts import finish
from kfuse.report import Submission
from kfuse.report.history import History
from kfuse.scheduler.launch.commands import Command, allocations_of
from kfuse.scheduler.launch.pending import Pending
from kfuse.scheduler.memory.allocation import Allocation, AllocationError, Claim
from kfuse.scheduler.memory.views import View
from kfuse.scheduler.plans import overruns
from kfuse.scheduler.plans.cache import Found, wait_for
from kfuse.scheduler.plans.index import Prefix
from kfuse.scheduler.plans.keys import Part, parts_of
from kfuse.scheduler.plans.loaded import Runnable
from kfuse.scheduler.plans.planning import Planning, collect_garbage_for, let_go_of_dropped, why_unplanned
from kfuse.scheduler.plans.ready import ReadyPlan
from kfuse.scheduler.plans.trace import Trace


class Work:
    """Some pending commands, cut into stretches, with their plans or the orders for them."""

    def __init__(self, pending: Pending) -> None:
        self._pending, self._length, self._epoch = pending, len(pending.commands), Allocation.epoch
        self.parts: list[Part] = []
        self.found: list[Found] = []
        self.failure: BaseException | None = None
        """A fault of kfuse's own, after which all that is pending runs as written."""

    def is_for(self, pending: Pending) -> bool:
        """Whether nothing that its keys rely on has changed while the lock was free."""
        return (pending, len(pending.commands), Allocation.epoch) == (self._pending, self._length, self._epoch)


class Submitter:
    """A queue's pending commands, and the ways to run them. The caller holds the device's lock."""

    __slots__ = ("__dict__", "pending")  # `repeat` reads it

    def __init__(self, device: Device, stream: Stream, regions: Sequence[History]) -> None:
        self.pending, self.planning = Pending(), Planning(device)
        self._stream, self._regions = stream, regions
        self._looping: tuple[int, weakref.ref[ReadyPlan]] | None = None
        """The number of the command after the last stretch of a loop, and its plan, whose program may be dropped."""

    def report(self, submission: Submission) -> None:
        for region in self._regions:
            region.add(submission)

    # Plans that are known

    def match(
        self, prefix: Prefix, start: int, horizon: int, *, is_flush: bool = False
    ) -> tuple[ReadyPlan, bytes] | None:
        """Return a plan for the commands between two positions, which led to `prefix`, and their tape."""
        pending, tape, length = self.pending, b"", 0
        if pending.orderings:
            return None
        if horizon < len(pending.commands):  # what the later ones name is no temporary of the plan's
            _claims = [Claim(each.state) for each in allocations_of(pending.commands[horizon:])]
        for plan in prefix.plans:
            if plan.key.length != length:
                length = plan.key.length
                tape = pending.tape(start, start + length, horizon)
            if plan.matches(tape) and (not is_flush or start + length == horizon):
                return None if is_flush and self.planning.index.is_sampled(plan) else (plan, tape)
        return None

    def run_known(self, plan: ReadyPlan, tape: bytes, *, waits: bool) -> None:
        """Run the first pending commands by their plan."""
        pending = self.pending
        try:
            _ = plan.loaded
        except Exception as failure:  # a plan from the background is loaded only now
            self.planning.index.remove(plan)
            self.run_as_written(failure)
            return
        COUNTERS.plan_hits += 1
        self._run_plan(plan, tape, pending, waits)
        if pending.discards and self._stream.heeds_discards:
            self._forget_final_discards(pending)

    # Plans that are waited for

    def prepare(self, stop: int | None = None, keep: int = 0) -> Work:
        """Find or order plans up to `stop`. Stretches among the last `keep` commands stay, unless there is no other."""
        work = Work(pending := self.pending)
        try:
            collect_garbage_for(pending)
            trace = Trace.of(pending)
            if self._looping and self._looping[0] == pending.first and (last := self._looping[1]()):
                trace.strike_as_in(last.key.configs, last.key.facts)
            parts = parts_of(trace, stop=stop)
            parts[1:] = [each for each in parts[1:] if each.stretch.stop <= len(pending.commands) - keep]
            work.parts, work.found = parts, self.planning.order(parts)
        except Exception as failure:  # the launches are still owed
            work.failure = failure
        return work

    def run(self, work: Work, *, waits: bool) -> None:
        """Run work whose orders have been answered. A launch that cannot run does not keep the others from it."""
        origin, refused, differences = self.pending, dict[int, Exception](), []
        try:
            plans, failure = self.planning.receive(work.found)
            are_fit = [not plan or overruns.fits(part, plan) for part, plan in zip(work.parts, plans, strict=True)]
            for part, plan, fits in zip(work.parts, plans, are_fit, strict=True):
                if plan and plan.loaded and not fits:
                    refused |= overruns.find_overruns(part, plan)
        except Exception as error:
            work.failure = error
        if refused and work.parts[-1].stretch.horizon < len(origin.commands):  # the rest goes too, so it is checked
            wait_for((work := self.prepare()).found)
            self.run(work, waits=waits)
            return
        if work.failure or refused:
            self.run_as_written(work.failure, refused)
            return
        last_uses = {} if all(plans) and all(are_fit) else origin.last_uses()
        for part, plan, fits in zip(work.parts, plans, are_fit, strict=True):
            start, stop, horizon, _ = part.stretch
            if plan is None or not fits:
                self._report_refusal(stop - start, why_unplanned(part) if plan is None else overruns.WRONG_GUESS)
                self._run_one_by_one(stop - start, origin, last_uses, refused)
                continue
            if plan is self.planning.cache.get(plan.key) and (waits or plan.gains):
                self.planning.index.add(plan, is_general=plan.key.facts != part.key.facts)
            try:
                self._run_plan(plan, self.pending.tape(0, stop - start, horizon - start), origin, waits)
            except VerificationError as difference:  # its plan has run, and the later ones are still owed
                differences.append(difference)
            let_go_of_dropped(plan)
        self._conclude(origin, refused, failure)
        if differences:
            raise differences[0]

    # As written

    def run_as_written(self, failure: BaseException | None = None, refused: Mapping[int, Exception] = {}) -> None:
        """Run all that can run. A kernel that cannot be loaded is the user's error; any other failure is ours."""
        origin, errors = self.pending, dict(refused)
        if failure is not None:
            self._report_refusal(len(origin.commands), Objection(Reason.INTERNAL_ERROR, repr(failure)))
        self._run_one_by_one(len(origin.commands), origin, origin.last_uses(), errors)
        self._conclude(origin, errors, failure)

    def run_without_a_plan(self, count: int) -> None:
        """Run the first commands as written. After an `AllocationError`, those that did not run are pending."""
        origin, errors = self.pending, dict[int, Exception]()
        self._run_one_by_one(count, origin, origin.last_uses(), errors, may_wait=True)
        self._conclude(origin, errors, None)

    def forget(self, views: Iterable[View]) -> None:
        """Tell the stream of discards that no pending command comes before."""
        for view in views:
            state = view.start.allocation.state
            if state.address and view.is_dense and not state.is_exposed:
                start, stop = view.span
                self._stream.discard(state.address + start, stop - start)

    # Running

    def _run_plan(self, plan: ReadyPlan, tape: bytes, origin: Pending, waits: bool) -> None:
        """Run a plan whole or not at all, since a store may have been dropped for the sake of a later kernel."""
        stream, commands, rest = self._stream, self.pending.commands, self.pending.rest(plan.key.length)
        runnable = plan.verified if self.planning.verifies else plan.settled[waits]
        runnable = runnable or plan.next_run(stream, commands, waits)
        state = stream.state
        before = state.launched
        try:
            try:
                runnable.run(stream, commands, tape)
                self.pending = rest
            except BaseException as error:
                if state.launched > before and not isinstance(error, Error):
                    finish(functools.partial(self._go_on, runnable, commands, tape, before, rest))
                raise
        except VerificationError:
            self.pending = rest
            raise
        except DeviceError as error:
            stop = rest.first - origin.first
            lost = list(range(stop, len(origin.commands)))
            for kernel in runnable.submission.kernels[state.launched - before :]:
                lost += map((stop - plan.key.length).__add__, kernel.members)
            raise self._give_up(error, origin, lost) from None
        finally:
            for region in self._regions if self.pending is rest else ():
                region.add(runnable.submission)
        if plan.key.length < len(plan.key.configs):
            self._looping = rest.first, weakref.ref(plan)
        if not waits and not plan.gains:
            self.planning.index.remove(plan)

    def _go_on(self, runnable: Runnable, commands: list[Command], tape: bytes, before: int, rest: Pending) -> None:
        runnable.run(self._stream, commands, tape, self._stream.state.launched - before)
        self.pending = rest

    def _run_one_by_one(
        self,
        count: int,
        origin: Pending,
        last_uses: Mapping[Allocation, int],
        errors: dict[int, Exception],
        *,
        may_wait: bool = False,
    ) -> None:
        """Run the first commands, but for those in `errors`. Those that fail join them, by position in `origin`."""
        pending, stream = self.pending, self._stream
        start, before = pending.first - origin.first, stream.state.launched

        def retire_what_ran() -> None:
            left = (k for k in itertools.count() if start + k not in errors)
            self.pending = pending.rest(min(next(itertools.islice(left, stream.state.launched - before, None)), count))

        try:
            for position, command in enumerate(pending.commands[:count], start):
                try:
                    if position not in errors:
                        command.run(stream)
                        self.report(command.config.without_a_plan if may_wait else command.config.as_written)
                except (CompileError, LocalMemoryError) as error:
                    errors[position] = error
                for each in command.allocations:  # without fusion, a dropped array would be gone by now
                    if last_uses[each] == position and each.state.fate() == ABANDONED:
                        each.release()
            self.pending = pending.rest(count)
        except BaseException as error:
            finish(retire_what_ran)
            if isinstance(error, DeviceError) and not (may_wait and isinstance(error, AllocationError)):
                lost = {*errors, *range(self.pending.first - origin.first, len(origin.commands))}
                raise self._give_up(error, origin, lost) from None
            raise

    def _give_up(self, error: DeviceError, origin: Pending, lost: Collection[int]) -> DeviceError:
        """Drop what is pending, which may need what was not computed, and return the error that names it."""
        self.pending = Pending(origin.first + len(origin.commands))
        if isinstance(error, AllocationError):
            return DeviceError(f"{error}. {_name_the_lost(origin, lost)}. The queue is still usable")
        if len(lost) > 1:  # the error itself names the launch that failed
            error.add_note(_name_the_lost(origin, lost))
        return error

    def _conclude(self, origin: Pending, errors: Mapping[int, Exception], failure: BaseException | None) -> None:
        if errors:
            (first := errors[min(errors)]).add_note(_name_the_lost(origin, errors))
            raise first
        if origin.discards and self._stream.heeds_discards:
            self._forget_final_discards(origin)
        if failure is not None:
            self.planning.warn_of(failure)

    def _report_refusal(self, count: int, objection: Objection) -> None:
        if count > 1:
            self.report(_refusal_of_the_next(count, objection))

    def _forget_final_discards(self, origin: Pending) -> None:
        count, last_uses = self.pending.first - origin.first, origin.last_uses()
        self.forget(view for k, view in origin.discards if last_uses.get(view.start.allocation, -1) < k <= count)


@functools.lru_cache(maxsize=256)
def _refusal_of_the_next(count: int, objection: Objection) -> Submission:
    return Submission(0, refusals=(Refusal(0, count - 1, *objection),))


def _name_the_lost(origin: Pending, lost: Iterable[int]) -> str:
    runs, commands = [], origin.commands
    for _, numbered in itertools.groupby(enumerate(sorted(lost)), lambda pair: pair[1] - pair[0]):
        run = [position for _, position in numbered]
        names = ", ".join(dict.fromkeys(commands[position].config.launcher.kernel.name for position in run))
        runs.append(f"{run[0]}{f' to {run[-1]}' * (len(run) > 1)} ({names})")
    return f"Of the {len(commands)} launches that were pending, counted from 0, these did not run: {', '.join(runs)}"
