"""The bursts of entries that a forwarder shows now and then: how they are cut up, and when to ask for the next."""

import enum
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from kfuse.interop.driver.commands import Seen

LENGTH = 1100  # as in bursts.c
_FIRST_LOOK, _LONGEST_STEP = 100, 256
_SHORTEST_REST, _LONGEST_REST, _SHARE = 0.005, 1.0, 0.05


class Gap(enum.IntEnum):
    """What has come between two entries of a lane."""

    NONE = 0
    WAIT = 1
    OTHER = 2


@dataclass
class Excerpt:
    """What a burst has shown of a lane's entries between two submissions."""

    context: int
    has_start: bool
    has_end: bool = False
    entries: list[Seen] = field(default_factory=list)
    next_look: int = _FIRST_LOOK

    def from_a_step(self) -> list[Seen]:
        """A loop that is joined midway starts at its oldest kernel, so that its plan is the same in every run."""
        if self.has_start:
            return self.entries
        kernels = [math.inf if each.is_a_free else each.entry.shape.kernel for each in self.entries[:_LONGEST_STEP]]
        return self.entries[kernels.index(min(kernels)) :]


class Excerpts:
    """Gathers each lane's entries into excerpts, which end at a gap of `least_gap` or more."""

    def __init__(self, least_gap: Gap) -> None:
        self._least_gap = least_gap
        self._open: dict[int, Excerpt] = {}
        self._finished: list[Excerpt] = []

    def add(self, context: int, lane: int, gap: int, seen: Seen) -> None:
        if (is_a_cut := gap >= self._least_gap) and lane in self._open:
            self._finished.append(excerpt := self._open.pop(lane))
            excerpt.has_end = True
        if lane not in self._open:
            self._open[lane] = Excerpt(context, is_a_cut)
        self._open[lane].entries.append(seen)

    def finish(self, *, has_end: bool) -> None:
        for excerpt in self._open.values():
            excerpt.has_end = has_end
        self._finished += self._open.values()
        self._open.clear()

    def due(self) -> Iterator[Excerpt]:
        """Yield those that are finished, and those that have grown much: a slow program takes long for a burst."""
        finished, self._finished = self._finished, []
        yield from finished
        for excerpt in self._open.values():
            if len(excerpt.entries) >= excerpt.next_look:
                excerpt.next_look = 2 * len(excerpt.entries)
                yield excerpt


class Pace:
    """When to ask for the next burst: soon while there is something to learn, and then less and less often."""

    def __init__(self) -> None:
        self._rest, self._due = _SHORTEST_REST, float("inf")

    def rest(self, worked_seconds: float) -> None:
        self._due = time.monotonic() + max(self._rest, min(worked_seconds / _SHARE, 8 * self._rest))
        self._rest = min(2 * self._rest, _LONGEST_REST)

    def hurry(self) -> None:
        self._rest = _SHORTEST_REST

    def timeout(self) -> float | None:
        return None if self._due == float("inf") else max(self._due - time.monotonic(), 0)

    def take(self) -> bool:
        """Return whether a burst is due, which it then no longer is."""
        if is_due := time.monotonic() >= self._due:
            self._due = float("inf")
        return is_due
