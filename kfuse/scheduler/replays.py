"""Runs a recording: plans it for the values at hand, and keeps what the device needs to run it again."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kfuse.backends.device import Replayer
from kfuse.errors import CompileError, DeviceError, LaunchError
from kfuse.fusion.schedule.dependencies import without_shortcuts
from kfuse.report import Submission
from kfuse.scheduler import feedback
from kfuse.scheduler.commands import Command, Pending, allocations_of
from kfuse.scheduler.event import Event
from kfuse.scheduler.floats import with_floats
from kfuse.scheduler.memory import Allocation
from kfuse.scheduler.overruns import find_overruns
from kfuse.scheduler.planning import Planner
from kfuse.scheduler.policy import EAGER_VARIANTS
from kfuse.scheduler.prepared import ReadyPlan, prepare_unplanned
from kfuse.scheduler.recording import Recording
from kfuse.scheduler.snapshots import Part, take_snapshots
from kfuse.workers import WorkerDiedError

_RECORDED_VARIANTS = 128  # what was recorded is meant to run often, so more of it is worth a plan
_MOST_REPLAYERS = 8


@dataclass(eq=False)
class _Schedule:
    """The plans for commands that may differ in their floats, and in nothing else."""

    outline: list[object]
    allocations: list[Allocation]
    fates: list[int]
    parts: list[Part]
    plans: tuple[ReadyPlan, ...]
    is_planned: bool
    is_in_bounds: bool = False
    feeds_itself: bool | None = None
    replayer: Replayer | None = None

    def arguments(self, commands: Sequence[Command]) -> bytes:
        """Return the packed arguments of all its kernels."""
        return b"".join(
            [
                segment.arguments(commands, part.start, part.allocations, part.bases)
                for part, plan in zip(self.parts, self.plans, strict=True)
                for segment in plan.segments
            ]
        )


@dataclass(eq=False)
class _Binding:
    pending: Pending
    schedule: _Schedule
    epoch: int = -1
    """The last time at which the arguments were packed, and the allocations found to be this queue's."""
    arguments: bytes = b""


class Replays:
    """The caller holds the device's lock."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self._scheduler = recording, recording.scheduler
        self._planner = Planner(self._scheduler.device)
        self._float_uses = recording.float_uses()
        self._default: _Binding | None = None
        self._latest: _Binding | None = None
        self._replayers: dict[tuple[ReadyPlan, ...], Replayer] = {}

    def run(self, values: Mapping[str, Any], times: int) -> Event:
        scheduler = self._scheduler
        scheduler.flush("a replay")
        if not times:
            return scheduler.count_one()
        binding = self._default
        if values and values.keys() <= self._float_uses.keys():
            binding = self._with_floats(values)
        elif values or binding is None or binding.epoch != Allocation.epoch:
            binding = self._ready(values)
        self._latest, schedule = binding, binding.schedule
        if self._planner.verifies:
            for _, (part, plan) in itertools.product(range(times), zip(schedule.parts, schedule.plans, strict=True)):
                plan.run(scheduler.stream, binding.pending.commands, part.start, part.allocations, part.bases)
        elif (replayer := schedule.replayer) is not None:
            for _ in range(times):
                replayer.run(binding.arguments)
        for _ in range(times) if scheduler.regions else ():
            for plan in schedule.plans:
                scheduler.report(plan.submission)
        return scheduler.count_one()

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
        binding = self._bind({}) if self._latest in (None, self._default) else self._latest
        assert binding is not None
        return [plan.submission for plan in binding.schedule.plans]

    def feeds_itself(self, values: Mapping[str, Any]) -> bool:
        """Whether a replay may read what the one before it wrote."""
        schedule = self._bind(values).schedule
        if schedule.feeds_itself is None:
            schedule.feeds_itself = not schedule.is_planned or feedback.feeds_itself(schedule.parts, schedule.plans)
        return schedule.feeds_itself

    def _with_floats(self, values: Mapping[str, Any]) -> _Binding:
        default = self._default
        if default is None or default.epoch != Allocation.epoch:
            default = self._ready({})
        pending = Pending()
        if (commands := with_floats(default.pending.commands, self._float_uses, values)) is None:
            return self._ready(values)
        pending.commands = commands
        return _Binding(pending, default.schedule, arguments=default.schedule.arguments(commands))

    def _ready(self, values: Mapping[str, Any]) -> _Binding:
        binding = self._bind(values)
        schedule, commands = binding.schedule, binding.pending.commands
        if not schedule.is_in_bounds and (overruns := find_overruns(schedule.parts, schedule.plans)):
            raise overruns[min(overruns)]
        schedule.is_in_bounds = True
        self._scheduler.adopt(schedule.allocations)
        self._scheduler.adopt_unnamed(commands)
        binding.arguments = schedule.arguments(commands)
        if schedule.replayer is None and commands:
            schedule.replayer = self._replayer(schedule.plans, is_lasting=schedule.is_planned or not values)
        binding.epoch = Allocation.epoch
        return binding

    def _bind(self, values: Mapping[str, Any]) -> _Binding:
        pending = self._default.pending if self._default and not values else self.recording.bind(values)
        outline: list[object] = [command[:3] for command in pending.commands]
        outline.append(pending.discards)
        known = (each.schedule for each in (self._latest, self._default) if each is not None)
        fitting = (each for each in known if each.outline == outline and each.fates == self._fates(each.allocations))
        schedule = next((each for each in fitting if each.is_planned or not values), None)
        eager = EAGER_VARIANTS if values else _RECORDED_VARIANTS
        binding = _Binding(pending, schedule or self._schedule(pending, outline, eager))
        if not values:
            self._latest = binding if self._latest is self._default else self._latest
            self._default = binding
        return binding

    def _fates(self, allocations: Iterable[Allocation]) -> list[int]:
        return list(map(self.recording.fate, allocations))

    def _schedule(self, pending: Pending, outline: list[object], eager: int) -> _Schedule:
        parts = take_snapshots(pending, self.recording.fate, repeats=True) if pending.commands else []
        try:
            found = [self._planner.find(part.snapshot, eager) for part in parts]
        except Exception as failure:
            if isinstance(failure, CompileError | DeviceError) and not isinstance(failure, WorkerDiedError):
                raise
            self._scheduler.warn_of_failure(failure)
            found = [None] * len(parts)
        plans = tuple(
            plan or prepare_unplanned(snapshot.to_batch(), snapshot.shapes, self._scheduler.device)
            for (snapshot, *_), plan in zip(parts, found, strict=True)
        )
        allocations = list(dict.fromkeys(allocation for part in parts for allocation in part.allocations))
        return _Schedule(outline, allocations, self._fates(allocations), parts, plans, all(found))

    def _replayer(self, plans: tuple[ReadyPlan, ...], *, is_lasting: bool) -> Replayer:
        if (replayer := self._replayers.pop(plans, None)) is None:
            stream = self._scheduler.stream
            calls = [call for plan in plans for segment in plan.segments for call in segment.chain.calls]
            chain = self._scheduler.device.chain(calls)
            if not is_lasting:
                return Replayer(stream, chain)
            replayer = stream.replayer(chain, without_shortcuts(_edges([plan.submission for plan in plans])))
        self._replayers[plans] = replayer
        if len(self._replayers) > _MOST_REPLAYERS:
            del self._replayers[next(iter(self._replayers))]
        return replayer


def _edges(submissions: Sequence[Submission]) -> Iterator[tuple[int, int]]:
    """Yield each stretch's own edges, and those from all its last kernels to all the first ones of the next."""
    start, ends = 0, set[int]()
    for submission in submissions:
        own = [(start + before, start + after) for before, after in submission.edges]
        kernels = set(range(start, start := start + len(submission.kernels)))
        yield from own
        yield from itertools.product(ends, kernels.difference(after for _, after in own))
        ends = kernels.difference(before for before, _ in own)
