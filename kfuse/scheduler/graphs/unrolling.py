"""Replays in a row as one batch, so that tiles can run the steps of a time loop of which a graph holds only a few.

Replays whose indices keep changing are fused in any way, as a region's launches would be.
"""

import functools
import math
from collections.abc import Iterator

from kfuse.backends.device import Stream
from kfuse.scheduler.graphs.schedules import Schedule
from kfuse.scheduler.launch.pending import Pending
from kfuse.scheduler.plans import overruns
from kfuse.scheduler.plans.cache import wait_for
from kfuse.scheduler.plans.keys import Fate, Part, parts_of
from kfuse.scheduler.plans.planning import Planning
from kfuse.scheduler.plans.stretches import dependent_steps
from kfuse.scheduler.plans.trace import Trace

_LEAST_TIMES, _LEAST_TIMES_FOR_INDICES = 8, 128  # fewer replays are not worth another plan
_HALVINGS = 4  # the end of a long loop takes shorter batches


class Unroller:
    """Plans replays of some commands as they are needed. Once a batch gains nothing, no shorter one is tried."""

    def __init__(
        self, once: Pending, single: Schedule, fate: Fate, planning: Planning, stream: Stream, *, for_indices: bool
    ) -> None:
        """`single` runs one replay, and is told why more of them are not tiled. `for_indices` takes its facts."""
        self._once, self._single, self._fate, self._planning, self._stream = once, single, fate, planning, stream
        self._for_indices, may_gain = for_indices, for_indices or planning.device.target.is_gpu
        self._shortest = 2 if may_gain and once.commands and not once.switches else math.inf
        self._known: dict[int, Schedule] = {}

    def batches(self, times: int) -> Iterator[tuple[int, Schedule]]:
        """Yield schedules for the first of some replays, each with how many it stands for."""
        least = _LEAST_TIMES_FOR_INDICES if self._for_indices else _LEAST_TIMES
        for count in self._counts[: 1 if self._for_indices else None] if times >= max(least, self._shortest) else ():
            while self._shortest <= count <= times and (schedule := self._known.get(count) or self._plan(count)):
                yield count, schedule
                times -= count

    @functools.cached_property
    def _counts(self) -> list[int]:
        """The lengths of batches, longest first. One that would be cut into several stretches is left out."""
        most = dependent_steps(Trace.of(self._once.repeated(2)), 0, len(self._once.commands))
        return [most >> k for k in range(_HALVINGS) if len(self._parts(most >> k)) == 1]

    def _parts(self, count: int) -> list[Part]:
        trace = Trace.of(self._once.repeated(count))
        if self._for_indices:
            trace.facts = [each for plan in self._single.plans for each in plan.key.facts[: plan.key.length]] * count
        return parts_of(trace, self._fate, repeats=True)

    def _plan(self, count: int) -> Schedule | None:
        (part,) = self._parts(count)
        key = part.key._replace(only_loops=not self._for_indices)
        found = self._planning.order([part._replace(key=key)], _HALVINGS)
        wait_for(found)
        (plan,), failure = self._planning.receive(found)
        if failure:
            self._planning.warn_of(failure)
        apart = count * sum(len(each.answer.plan.steps) for each in self._single.plans)
        if plan is None or not 0 < len(plan.answer.plan.steps) < apart or not overruns.fits(part, plan):
            self._shortest = count + 1
            if plan and not self._known:
                self._single.add_remarks(plan.answer.plan.remarks)
            return None
        plan.note_kept()
        schedule = Schedule([plan], self._planning.device, self._stream, is_lasting=True)
        return self._known.setdefault(count, schedule)
