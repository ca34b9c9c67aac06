"""Watches launches that nobody waits for, and has plans made in the background for those that repeat.

Watching costs the program time, so it works in bursts, and rests until it has taken only a small share of that.
"""

import contextlib
import time
from collections.abc import Iterable

from kfuse.planner import background
from kfuse.scheduler.launch.commands import Command
from kfuse.scheduler.launch.pending import Pending
from kfuse.scheduler.memory.views import View
from kfuse.scheduler.plans import release
from kfuse.scheduler.plans.cache import Order
from kfuse.scheduler.plans.keys import PlanKey, parts_of
from kfuse.scheduler.plans.planning import Planning
from kfuse.scheduler.plans.ready import ReadyPlan
from kfuse.scheduler.plans.trace import Trace

SHARE = 0.005
_MOST_SAVED, _MOST_OWED = 0.015, 0.025  # seconds of work
_STUDIED_LENGTHS = (256, 1100)  # the first shows most loops, and the second two stretches of independent steps
_LAUNCHES_BETWEEN_LOOKS = 64
_MOST_UNSEEN = 8  # after so many batches that were planned at first sight, a batch must have come before


class Watcher:
    """The trace and the background orders of one queue, by its numbers. The caller holds the device's lock."""

    def __init__(self, planning: Planning) -> None:
        self.due = 0
        """The number of the next launch that it wants to be shown."""
        self._planning = planning
        self._orders: dict[PlanKey, tuple[Order, bool]] = {}
        """Those under way, each with whether it is for a general plan."""
        self._trace: Trace | None = None
        self._first = 0
        """The number of the trace's first launch."""
        self._is_whole = False
        """Whether the trace starts at a flush."""
        self._rests_until, self._unseen, self._streamed_until = 0.0, 0, -1
        release.HOLDERS.add(self)

    @property
    def has_time(self) -> bool:
        return time.perf_counter() >= self._rests_until

    def start_batch(self, pending: Pending) -> None:
        """Take the launches since the last flush, which may be none."""
        if self._orders:
            self._collect()
        self._trace = Trace.of(pending) if self.has_time else None
        self._first, self._is_whole = pending.first, True
        self.due = pending.first + _LAUNCHES_BETWEEN_LOOKS * (self._trace is None)

    def end_batch(self, *, is_last: bool) -> None:
        """Only a region's last batch is planned at first sight. A busy planner slows the program a little, and a loop
        that reads at every step soon shows whether its batches repeat."""
        if trace := self._trace:
            self._trace = None
            self._study(trace, is_batch=self._is_whole, at_first_sight=is_last)

    def note(self, command: Command, number: int) -> None:
        if self._orders and (self._trace is None or number % _LAUNCHES_BETWEEN_LOOKS == 0):
            self._collect()
        if self._trace is not None and not self._trace:  # a replay may have taken some numbers
            self._first = number
        if self._trace is None or self._first + len(self._trace) != number:
            if self._orders or not self.has_time:  # a trace from mid-loop would ask for its step again, rotated
                self._trace, self.due = None, number + _LAUNCHES_BETWEEN_LOOKS
                return
            self._trace, self._first, self._is_whole = Trace(), number, False
        begun, trace, self._trace = time.perf_counter(), self._trace, None  # an interrupt leaves no half of a command
        trace.add(command)
        self.charge(begun)
        if len(trace) in _STUDIED_LENGTHS:
            self._study(trace, is_batch=False)
        self._trace = trace if len(trace) < _STUDIED_LENGTHS[-1] else None

    def note_discards(self, views: Iterable[View]) -> None:
        if trace := self._trace:
            for view in views:
                trace.discard(len(trace), view)

    def note_orderings(self, earlier: Iterable[int], number: int) -> None:
        if self._trace:
            self._trace.orderings += [
                (each - self._first, number - self._first) for each in earlier if each >= self._first
            ]

    def note_stretch(self, first: int, stop: int) -> None:
        """While stretches of a loop go out one after another, there is nothing to learn."""
        if first == self._streamed_until:
            self._trace, self.due = None, stop + _STUDIED_LENGTHS[-1]
            self._collect()
        self._streamed_until = stop

    def ask_for(self, key: PlanKey, *, at_first_sight: bool = True) -> ReadyPlan | None:
        """Return a plan that is ready and may gain. Otherwise order one, if it is worth that."""
        found = self._planning.find(key, at_first_sight=at_first_sight and self._unseen < _MOST_UNSEEN)
        if isinstance(found, ReadyPlan):
            return found if self._offer(found, is_general=found.key.facts != key.facts) else None
        if found and found not in self._orders and background.has_room() and not found.has_dropped_kernels:
            order = Order(found, self._planning.device)
            with contextlib.suppress(RuntimeError):  # no thread can start, as at exit
                background.submit(order.request, order.answer, is_general=found is not key)
                self._orders[found] = order, found is not key
                self._unseen += at_first_sight
        return None

    def forget_dropped(self) -> None:
        for key in list(self._orders):
            if key.has_dropped_kernels:
                self._orders.pop(key, None)

    def charge(self, begun: float) -> None:
        """Count the time since then as spent on watching."""
        now = time.perf_counter()
        rests_until = max(self._rests_until, now - _MOST_SAVED / SHARE) + (now - begun) / SHARE
        self._rests_until = min(rests_until, now + _MOST_OWED / SHARE)

    def _study(self, trace: Trace, *, is_batch: bool, at_first_sight: bool = False) -> None:
        """Ask for the stretches that repeat, or for a whole batch. What the ends of a trace cut off is neither."""
        begun = time.perf_counter()
        try:
            parts = parts_of(trace)
            for key, (_, stop, horizon, _), _, _ in parts:
                if is_batch or stop < horizon:
                    self.ask_for(key, at_first_sight=at_first_sight and len(parts) == 1)
        except Exception as failure:
            self._planning.warn_of(failure)
        self.charge(begun)

    def _collect(self) -> None:
        """Take the plans that have come."""
        for order, is_general in list(self._orders.values()):  # a finaliser may remove some meanwhile
            if not order.answer.done():
                continue
            begun = time.perf_counter()
            self._orders.pop(order.key, None)
            plan, failure = self._planning.cache.receive(order)
            self._offer(plan, is_general=is_general)
            self.charge(begun)
            if failure:
                self._planning.warn_of(failure)

    def _offer(self, plan: ReadyPlan, *, is_general: bool) -> bool:
        """A plan that fuses nothing still runs once, so that the report has its reasons."""
        if plan.gains:
            self._planning.index.add(plan, is_general=is_general)
        return plan.gains
