"""The plan cache."""

import collections
import contextlib
import functools
from typing import NamedTuple

from kfuse.backends.cache import forget_compiled
from kfuse.backends.device import Device
from kfuse.counters import COUNTERS
from kfuse.scheduler import hooks, release
from kfuse.scheduler.blueprints import blueprint_for, name_by_content
from kfuse.scheduler.launcher import Shape
from kfuse.scheduler.policy import EAGER_VARIANTS, Policy
from kfuse.scheduler.prepared import ReadyPlan, prepare
from kfuse.scheduler.recognition import Recognizer, recognizer_for
from kfuse.scheduler.snapshots import Snapshot
from kfuse.scheduler.stretches import SHORT
from kfuse.scheduler.verification import VerifiedPlan
from kfuse.settings import is_on

MOST_CACHED_LAUNCHES = 16_384
SIGHTINGS_FOR_A_HABIT = 16
_MOST_HABITS, _HABITS_PER_SHAPE = 64, 4
_LEAST_WEIGHT = 32  # a plan keeps its kernels loaded, however short it is


class _Cache:
    """Two generations, which forget what was not used lately and hash a key only once for a hit."""

    def __init__(self) -> None:
        self.young: dict[Snapshot, ReadyPlan] = {}
        self._old: dict[Snapshot, ReadyPlan] = {}
        self._weight = 0
        release.HOLDERS.add(self)

    def forget_dropped(self) -> None:
        gone = {key: plan for key, plan in (self.young | self._old).items() if key.has_dropped_kernels}
        self.young, self._old = (
            {k: each for k, each in half.copy().items() if k not in gone} for half in (self.young, self._old)
        )
        forget_compiled(
            {call.executable for plan in gone.values() for part in plan.segments for call in part.chain.calls}
        )

    def get(self, snapshot: Snapshot) -> ReadyPlan | None:
        if (plan := self.young.get(snapshot)) is None and (plan := self._old.pop(snapshot, None)) is not None:
            self.add(snapshot, plan)
        return plan

    def add(self, snapshot: Snapshot, plan: ReadyPlan) -> None:
        if self._weight >= MOST_CACHED_LAUNCHES:
            self._old, self.young, self._weight = self.young, {}, 0
        self.young[snapshot] = plan
        self._weight += max(snapshot.length, _LEAST_WEIGHT)


@functools.cache
def _cache_of(device: Device, verifies: bool) -> _Cache:
    return _Cache()


class Habit(NamedTuple):
    """A block that keeps coming back."""

    recognize: Recognizer
    plan: ReadyPlan


class Planner:
    """Plans for one queue or graph, with the cache of its device. The caller holds the device's lock."""

    def __init__(self, device: Device) -> None:
        self._device, self._policy, self.verifies = device, Policy(), is_on("KFUSE_VERIFY")
        self._cache = _cache_of(device, self.verifies)
        self.habits: dict[Shape, list[Habit]] = {}
        """By the shape of their first launch."""
        self._sightings: collections.Counter[ReadyPlan] = collections.Counter()
        release.HOLDERS.add(self)

    def forget_dropped(self) -> None:
        self.habits, self._sightings = {}, collections.Counter()
        self._policy.forget_dropped()

    def note_block(self, snapshot: Snapshot, plan: ReadyPlan) -> None:
        """Count a whole batch that no habit recognised, and make one of it once that is likely to pay."""
        if snapshot.has_dropped_kernels:
            return
        if len(self._sightings) > _MOST_HABITS:
            self._sightings.clear()
            self.habits.clear()
        self._sightings[plan] += 1
        if self._sightings[plan] == SIGHTINGS_FOR_A_HABIT and snapshot.length <= SHORT:
            habits = self.habits.setdefault(snapshot.shapes[0], [])
            habits[:] = [Habit(recognizer_for(snapshot, plan.written), plan), *habits[: _HABITS_PER_SHAPE - 1]]

    def find(self, snapshot: Snapshot, eager: int = EAGER_VARIANTS) -> ReadyPlan | None:
        """Return a plan, or None for launches that change too often to be worth one."""
        if (plan := self._cache.get(snapshot)) is None:
            if (chosen := self._policy.choose(snapshot, eager)) is None:
                return None
            if chosen is snapshot or (plan := self._cache.get(chosen)) is None:
                plan = make_plan(chosen, self._device)
                self._cache.add(chosen, plan := VerifiedPlan.of(plan) if self.verifies else plan)
                for launcher in {shape.launcher for shape in chosen.shapes if shape.launcher.is_dropped}:
                    release.note_dropped(launcher)  # it was dropped while its launch was pending
                release.catch_up()
                return plan
        COUNTERS.plan_hits += 1
        return plan


def make_plan(snapshot: Snapshot, device: Device) -> ReadyPlan:
    with contextlib.ExitStack() as stack:
        for hook in hooks.AROUND_PLANNING:
            stack.enter_context(hook())
        name, batch = name_by_content(snapshot, device), snapshot.to_batch()
        return prepare(name, blueprint_for(name, batch, device, fuses=snapshot.fuses), batch, snapshot.shapes, device)
