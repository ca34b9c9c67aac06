"""Runs a recording: plans it for the values at hand, and keeps what the device needs to run it again."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cachetools

from kfuse.counters import COUNTERS
from kfuse.errors import LaunchError
from kfuse.fusion.refusal import Objection, Reason
from kfuse.report import Submission
from kfuse.scheduler.event import Event
from kfuse.scheduler.graphs.recording import Recording
from kfuse.scheduler.graphs.schedules import Schedule, feeds_itself
from kfuse.scheduler.graphs.unrolling import Unroller
from kfuse.scheduler.launch.commands import allocations_of
from kfuse.scheduler.launch.pending import Pending
from kfuse.scheduler.memory.allocation import Allocation
from kfuse.scheduler.plans import overruns
from kfuse.scheduler.plans.cache import wait_for
from kfuse.scheduler.plans.index import RUNS_BETWEEN_SAMPLES
from kfuse.scheduler.plans.keys import Part, parts_of
from kfuse.scheduler.plans.planning import Planning, collect_garbage_for, let_go_of_dropped, why_unplanned
from kfuse.scheduler.plans.policy import EAGER_VARIANTS
from kfuse.scheduler.plans.ready import ReadyPlan
from kfuse.scheduler.plans.trace import Trace
from kfuse.scheduler.scheduler import Scheduler

_RECORDED_VARIANTS = 128  # what was recorded is meant to run often, so more of it is worth a plan
_MOST_SCHEDULES, _MOST_RECENT = 8, 256


@dataclass(eq=False)
class _Binding:
    """The commands for some values, and their plans."""

    pending: Pending
    parts: list[Part]
    schedule: Schedule
    allocations: list[Allocation]
    fates: list[object]
    """What its keys rely on in each allocation."""
    overrun: Exception | None
    epoch: int = -1
    """The last time at which the allocations were found to be this queue's."""
    unrollers: dict[Schedule, Unroller] = field(default_factory=dict)
    """By the schedule for one replay: its own, or a general one."""

    @functools.cached_property
    def tape(self) -> bytes:
        return b"".join([command.record for command in self.pending.commands])

    @functools.cached_property
    def feeds_itself(self) -> bool:
        return feeds_itself(self.parts, self.schedule.plans)

    def has_kernels_of(self, other: "_Binding | None") -> bool:
        """A number of another type can make Numba launch another kernel."""
        pairs = zip(self.pending.commands, other.pending.commands, strict=False) if other else None
        return pairs is not None and all(own.config is theirs.config for own, theirs in pairs)


class Replays:
    """The bindings and schedules of one recording. The caller holds the device's lock."""

    def __init__(self, recording: Recording, scheduler: Scheduler) -> None:
        self.recording, self._scheduler = recording, scheduler
        self._planning = Planning(scheduler.device)
        self._patches = recording.patches()
        self._default: _Binding | None = None
        self._latest: Schedule | None = None
        """What the last replay ran, unless that had no values."""
        self._schedules: cachetools.LRUCache[object, Schedule] = cachetools.LRUCache(_MOST_SCHEDULES)
        self._for_numbers: collections.deque[Schedule] = collections.deque(maxlen=_MOST_SCHEDULES)
        """Those that have served the default arrays with other numbers, since their fates last changed."""
        self._recent_indices: set[bytes] = set()
        self._repeats = 0

    def run(self, values: Mapping[str, Any], times: int) -> Event:
        scheduler = self._scheduler
        if scheduler.regions or scheduler.has_pending:
            scheduler.flush("a replay")
        if not times:
            return scheduler.count_one()
        binding = self._default
        if values and not self._planning.verifies and (patched := self._patched(values)):
            binding, schedule, tape = patched
        else:
            if values or binding is None or binding.epoch != Allocation.epoch:
                binding = self._ready(values)
            schedule, tape = binding.schedule, binding.tape
        self._latest = schedule if values else None
        if times > 1 and binding is self._default and schedule is binding.schedule:
            times = self._run_unrolled(binding, times, itertools.repeat(tape))
        for _ in range(times):
            if self._planning.verifies:
                self._verify(binding)
            else:
                schedule.run(binding.pending.commands, tape)
            if scheduler.regions:
                self._report(schedule)
        return scheduler.count_one()

    def run_each(self, names: Collection[str], every: Iterator[Mapping[str, Any]], times: int) -> Event:
        """Replay once with each of some values for the same `Param`s, all of which have been checked."""
        self._scheduler.flush("a replay")
        if not self._any_steers(names) and not self._bind({}).overrun:
            times = self._run_unrolled(self._ready({}), times, map(self._tape_for, every))
        may_unroll = self._any_steers(names) and self._patches.keys() >= set(names) and not self._planning.verifies
        for done, values in enumerate(every, 1):
            before = self._latest
            self.run(values, 1)
            if may_unroll and before and before is self._latest and before.is_general and before in self._for_numbers:
                self._run_with_indices(before, every, times - done)
                may_unroll = False
        return self._scheduler.count_one()

    def _run_with_indices(self, general: Schedule, every: Iterator[Mapping[str, Any]], times: int) -> None:
        """Run as many of some replays in batches as can be, once their indices are known to keep changing."""
        if self._bind({}).overrun:
            return
        binding = self._ready({})
        for count, schedule in self._unroller(binding, general).batches(times):
            batch, tape = list(itertools.islice(every, count)), b""
            with contextlib.suppress(ValueError):  # a number may need another kernel
                tape = b"".join([self._patch(binding.tape, values)[0] for values in batch])
            if tape and schedule.matches(tape):
                schedule.run(binding.pending.commands * count, tape)
                self._report(schedule)
            else:
                for values in batch:
                    self.run(values, 1)

    def _run_unrolled(self, binding: _Binding, times: int, tapes: Iterator[bytes]) -> int:
        """Run as many of some replays in tiles as can be, and return how many are left."""
        if binding.schedule.is_planned and binding.schedule.has_refusals and not self._planning.verifies:
            for count, schedule in self._unroller(binding, binding.schedule).batches(times):
                schedule.run(binding.pending.commands * count, b"".join(itertools.islice(tapes, count)))
                self._report(schedule)
                times -= count
        return times

    def _unroller(self, binding: _Binding, single: Schedule) -> Unroller:
        if single not in binding.unrollers:
            parts = binding.pending, single, self.recording.fate, self._planning, self._scheduler.stream
            binding.unrollers[single] = Unroller(*parts, for_indices=single is not binding.schedule)
        return binding.unrollers[single]

    def _tape_for(self, values: Mapping[str, Any]) -> bytes:
        patched = self._patched(values)
        return patched[2] if patched else self._ready(values).tape

    def _report(self, schedule: Schedule) -> None:
        for submission in schedule.submissions:
            self._scheduler.dispatcher.report(submission)

    def check(self, fixed: Mapping[str, Any], series: Mapping[str, Sequence[Any]], times: int) -> None:
        """Raise what any of some replays would, as far as that needs no plan. `series` has a value for each time."""
        try:
            for name, values in {**{name: [value] for name, value in fixed.items()}, **series}.items():
                for patch, value in itertools.product(self._patches[name], values):
                    patch.convert(value)
        except (KeyError, ValueError):
            for k in range(times):
                self.recording.try_out({**fixed, **{name: values[k] for name, values in series.items()}})

    def record_into(self, outer: Recording, every: Iterable[Mapping[str, Any]]) -> Event:
        if outer.scheduler is not self._scheduler:
            raise LaunchError("a graph cannot be replayed while another queue on its device is recording")
        outer.catch_up()
        outer.keepers.append(self.recording.keepers)
        start = outer.length
        for values in every:
            pending = self.recording.bind(values)
            self._scheduler.adopt(allocations_of(pending.commands))
            outer.splice(pending)
        return outer.event_for_all(start)

    def submissions(self) -> list[Submission]:
        return (self._latest or self._bind({}).schedule).submissions

    def feeds_itself(self, values: Mapping[str, Any]) -> bool:
        """Whether a replay may read what the one before it wrote."""
        return self._bind(values if self._any_steers(values) else {}).feeds_itself

    def _any_steers(self, names: Iterable[str]) -> bool:
        """Whether new values for some `Param`s may change which bytes a replay touches."""
        return any(name not in self._patches or any(each.steers for each in self._patches[name]) for name in names)

    def _patched(self, values: Mapping[str, Any]) -> tuple[_Binding, Schedule, bytes] | None:
        """The quick way for new numbers, which only replaces their bytes. The usual way says what is wrong with one."""
        if not values.keys() <= self._patches.keys():
            return None
        if (default := self._default) is None or default.epoch != Allocation.epoch:
            if self._bind({}).overrun:
                return None
            default = self._ready({})
        try:
            (tape, indices), schedule = self._patch(default.tape, values), default.schedule
        except ValueError:
            return None
        if indices:
            for schedule in (default.schedule, *self._for_numbers):
                if schedule.matches(tape):
                    break
            else:
                return None
            if schedule.is_general and self._is_sampled(indices):
                return None
            COUNTERS.plan_hits += len(schedule.plans)
        return default, schedule, tape

    def _patch(self, tape: bytes, numbers: Mapping[str, Any]) -> tuple[bytes, bytes]:
        """Return a tape with other numbers, and the bytes of those that are indices."""
        data, indices = bytearray(tape), b""
        for name, value in numbers.items():
            for start, stop, convert, steers in self._patches[name]:
                data[start:stop] = number = convert(value)
                indices += number * steers
        return bytes(data), indices

    def _is_sampled(self, indices: bytes) -> bool:
        """Count a run of a general plan. Now and then the policy gets to see indices that have come back."""
        if indices in self._recent_indices:
            self._repeats += 1
            return self._repeats % RUNS_BETWEEN_SAMPLES == 0
        if len(self._recent_indices) >= _MOST_RECENT:
            self._recent_indices.clear()
        self._recent_indices.add(indices)
        return False

    def _ready(self, values: Mapping[str, Any]) -> _Binding:
        """Return a binding that can run now: it stays in bounds, and its allocations are this queue's."""
        binding = self._bind(values)
        if binding.overrun:
            raise binding.overrun
        self._scheduler.adopt(binding.allocations)
        self._scheduler.adopt_unnamed(binding.pending.commands)
        binding.epoch = Allocation.epoch
        is_for_numbers = values and values.keys() <= self._patches.keys() and binding.schedule.is_planned
        if is_for_numbers and binding.schedule not in self._for_numbers and binding.has_kernels_of(self._default):
            self._for_numbers.appendleft(binding.schedule)
        return binding

    def _bind(self, values: Mapping[str, Any]) -> _Binding:
        if values:
            return self._plan(self.recording.bind(values), is_default=False)
        default = self._default
        if default is None or default.fates != self._fates(default.allocations):
            self._for_numbers.clear()
            pending = default.pending if default else self.recording.bind({})
            self._default = default = self._plan(pending, is_default=True)
        return default

    def _fates(self, allocations: Iterable[Allocation]) -> list[object]:
        return [each.state.whole or self.recording.fate(each.state) for each in allocations]

    def _plan(self, pending: Pending, *, is_default: bool) -> _Binding:
        collect_garbage_for(pending)
        planning, parts = self._planning, parts_of(Trace.of(pending), self.recording.fate, repeats=True)
        allocations = list(dict.fromkeys(allocations_of(pending.commands)))
        fates = self._fates(allocations)
        plans, overrun, failure = self._plans_for(parts, _RECORDED_VARIANTS if is_default else EAGER_VARIANTS)
        if (schedule := self._schedules.get(tuple(plans))) is None:
            schedule = Schedule(plans, planning.device, self._scheduler.stream, is_lasting=is_default)
            for plan in set(plans):
                plan.note_kept()
                let_go_of_dropped(plan)
            if schedule.is_planned:
                self._schedules[tuple(plans)] = schedule
        if failure:
            planning.warn_of(failure)
        return _Binding(pending, parts, schedule, allocations, fates, overrun)

    def _plans_for(
        self, parts: Sequence[Part], eager: int
    ) -> tuple[list[ReadyPlan], Exception | None, BaseException | None]:
        """Return a plan for each part, which may run it as written, the first overrun, and any fault of kfuse's."""
        planning = self._planning
        found = planning.order(parts, eager)
        wait_for(found)
        received, failure = planning.receive(found)
        plans, errors = [], dict[int, overruns.OverrunError]()
        for part, plan in zip(parts, received, strict=True):
            objection = why_unplanned(part) if plan is None else overruns.WRONG_GUESS
            try:
                if plan and plan.loaded and not overruns.fits(part, plan):
                    errors |= overruns.find_overruns(part, plan)
                    plan = None
            except Exception as error:  # if a launch itself is at fault, loading it as written raises again
                plan, failure, objection = None, error, Objection(Reason.INTERNAL_ERROR, repr(error))
            plans.append(plan or ReadyPlan.as_written(part.key, planning.device, *objection))
        return plans, errors[min(errors)] if errors else None, failure

    def _verify(self, binding: _Binding) -> None:
        for (_, (start, stop, horizon, _), _, _), plan in zip(binding.parts, binding.schedule.plans, strict=True):
            tape = binding.pending.tape(start, stop, horizon)
            plan.verified.run(self._scheduler.stream, binding.pending.commands[start:stop], tape)
