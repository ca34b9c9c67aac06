"""The memory of one device that other libraries know by its address."""

from __future__ import annotations

import bisect
import collections
import weakref
from typing import TYPE_CHECKING, NamedTuple

from kfuse.backends.device import Marker

if TYPE_CHECKING:
    from kfuse.scheduler.memory import Allocation

_FIRST_SWEEP = 256


class Range(NamedTuple):
    start: int
    stop: int
    allocation: weakref.ref[Allocation]


class AddressSpace:
    """Ranges never overlap. The caller holds the device's lock, except in `retire`."""

    def __init__(self) -> None:
        self._ranges: list[Range] = []
        self._next_sweep = _FIRST_SWEEP
        self._retired: collections.deque[tuple[Marker, object]] = collections.deque()

    def overlapping(self, start: int, stop: int) -> list[tuple[Range, Allocation]]:
        ranges = self._ranges[self._slice(start, stop)]
        return [(each, allocation) for each in ranges if (allocation := each.allocation()) is not None]

    def assign(self, start: int, stop: int, allocation: Allocation) -> None:
        """Replace whatever overlaps."""
        self._ranges[self._slice(start, stop)] = [Range(start, stop, weakref.ref(allocation))]
        if len(self._ranges) > self._next_sweep:
            self._ranges = [each for each in self._ranges if each.allocation() is not None]
            self._next_sweep = max(2 * len(self._ranges), _FIRST_SWEEP)

    def forget(self, start: int, stop: int) -> None:
        del self._ranges[self._slice(start, stop)]

    def retire(self, keeper: object, last_use: Marker) -> None:
        """Keep another library's memory from being reused until the device is done with it."""
        self._retired.append((last_use, keeper))

    def collect(self) -> None:
        while self._retired and self._retired[0][0].done:
            self._retired.popleft()

    def _slice(self, start: int, stop: int) -> slice:
        first = bisect.bisect_right(self._ranges, start, key=lambda each: each.stop)
        return slice(first, bisect.bisect_left(self._ranges, stop, key=lambda each: each.start))
