"""Which writes nobody outside their own group will read."""

import bisect
import collections
import functools
import heapq
from collections.abc import Collection, Iterator

import islpy as isl

from kfuse.fusion.accesses import BufferAccess, accesses_of
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.budgets import bounded
from kfuse.fusion.launch import Batch, Buffer, Discard

_MOST_COVERING_WRITES = 64

Event = tuple[float, BufferAccess | Discard]
"""A launch's position, or a fraction below it for a discard that precedes that launch."""


class Liveness:
    """Follows values in program order, which every order that keeps the dependencies agrees with."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._next_replay = reads_from_before(batch) if batch.repeats else []
        self._events: dict[Buffer | None, list[Event]] = collections.defaultdict(list)
        for position, launch in enumerate(batch.launches + batch.following):
            for access in sorted(accesses_of(launch), key=lambda access: not access.reads):
                self._events[access.buffer].append((position, access))
        for discard in batch.discards:
            bisect.insort(self._events[discard.start.buffer], (discard.position - 0.5, discard), key=_time)

    @functools.cached_property
    def dying(self) -> frozenset[Buffer]:
        """The buffers that are abandoned, or of which anything is discarded."""
        return self._batch.abandoned.union(discard.start.buffer for discard in self._batch.discards)

    @bounded(otherwise=False)
    def is_dead(self, position: int, write: BufferAccess, group: Collection[int]) -> bool:
        """Whether what a launch writes is read, if at all, only by the launches at the positions `group`."""
        if write.buffer is None or write.offset is None:
            return False
        if write.buffer not in self.dying and not self._may_lose_its_ends(position, write.buffer, write.span):
            return False
        remaining = write.possible_bytes  # the bytes that may still hold what was written
        wanted = write.possible_bytes  # those that have not been discarded
        for time, event in self._after(position, write.buffer):
            if isinstance(event, Discard):
                wanted = wanted.subtract(_discarded(event))  # a later read still gets what it would without fusion
            elif not event.may_overlap(write):
                continue
            elif event.reads and time not in group and not remaining.is_disjoint(event.possible_bytes):
                return False
            else:
                remaining = remaining.subtract(event.overwritten)
            if remaining.is_empty():
                return True
        if any(
            read.may_overlap(write) and not remaining.is_disjoint(read.possible_bytes) for read in self._next_replay
        ):
            return False
        return write.buffer in self._batch.abandoned or remaining.is_disjoint(wanted)

    def _may_lose_its_ends(self, position: int, buffer: Buffer, span: tuple[int, int]) -> bool:
        """A quick test, by spans. Following each of many columns of one array through all the others is quadratic."""

        def later_spans() -> Iterator[tuple[int, int]]:
            events = (event for _, event in self._after(position, buffer))
            return (event.span for event in events if isinstance(event, BufferAccess) and event.writes)

        return all(any(first <= end <= last for first, last in later_spans()) for end in span)

    def _after(self, position: int, buffer: Buffer) -> Iterator[Event]:
        """Yield what happens to a buffer next. Of one launch, the reads come first."""
        timelines = [self._events[key] for key in ((None, buffer) if buffer.exposed else (buffer,))]
        later = [
            map(events.__getitem__, range(bisect.bisect_right(events, float(position), key=_time), len(events)))
            for events in timelines
        ]
        return heapq.merge(*later, key=lambda event: (event[0], isinstance(event[1], Discard) or not event[1].reads))


def reads_from_before(batch: Batch) -> list[BufferAccess]:
    """Return the reads that may see what a buffer held before the batch.

    Once isl has given up on a read, all later ones of its buffer count too. They would mostly be as hard.
    """
    too_hard: set[Buffer | None] = set()
    writes: dict[Buffer | None, list[BufferAccess]] = collections.defaultdict(list)
    reads: dict[BufferAccess, None] = {}
    for accesses in map(accesses_of, dict.fromkeys(batch.launches)):  # a repeat reads nothing that its first did not
        for read in (each for each in accesses if each.reads):
            is_covered = None if read.buffer in too_hard else _is_covered(read, writes[read.buffer])
            if is_covered is None:
                too_hard.add(read.buffer)
            if not is_covered:
                reads[read] = None
        for access in accesses:
            if access.writes:
                writes[access.buffer].append(access)
    return list(reads)


@bounded(otherwise=None)
def _is_covered(read: BufferAccess, earlier: list[BufferAccess]) -> bool:
    if read.offset is None or not earlier:
        return False
    missing = read.possible_bytes
    for write in filter(read.may_overlap, reversed(earlier[-_MOST_COVERING_WRITES:])):
        if (missing := missing.subtract(write.overwritten)).is_empty():
            return True
    return False


def _time(event: Event) -> float:
    return event[0]


def _discarded(discard: Discard) -> isl.Set:
    indices = sets.box((0, extent - 1) for extent in (*discard.shape, discard.itemsize))
    return sets.tidy(indices.apply(sets.linear((*discard.strides, 1), discard.start.offset).as_map()))
