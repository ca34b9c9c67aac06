"""The address map of a device: which allocation an address means, and which allocations others can see."""

import bisect
import collections
import weakref
from typing import Generic, NamedTuple, TypeVar

from kfuse.backends.device import Marker, Stream

A = TypeVar("A")
_FIRST_SWEEP = 256


class Range(NamedTuple, Generic[A]):
    start: int
    stop: int
    allocation: weakref.ref[A]


class AddressMap(Generic[A]):
    """The memory that anybody knows by its address. Ranges never overlap. The caller holds the device's lock."""

    def __init__(self) -> None:
        self.exposed: weakref.WeakSet[A] = weakref.WeakSet()
        """The allocations that a pointer of unknown origin may lead to."""
        self._ranges: list[Range[A]] = []
        self._next_sweep = _FIRST_SWEEP
        self._retired: collections.deque[tuple[Marker | Stream, object]] = collections.deque()

    def find(self, address: int) -> A | None:
        """Return the allocation that an address lies in, or else just behind."""
        found = self.overlapping(address - 1, address + 1)
        return found[-1][1] if found else None

    def overlapping(self, start: int, stop: int) -> list[tuple[Range[A], A]]:
        ranges = self._ranges[self._slice(start, stop)]
        return [(each, allocation) for each in ranges if (allocation := each.allocation()) is not None]

    def assign(self, start: int, stop: int, allocation: A) -> None:
        """Replace whatever overlaps."""
        self._ranges[self._slice(start, stop)] = [Range(start, stop, weakref.ref(allocation))]
        if len(self._ranges) > self._next_sweep:
            self._ranges = [each for each in self._ranges if each.allocation() is not None]
            self._next_sweep = max(2 * len(self._ranges), _FIRST_SWEEP)

    def forget(self, start: int, stop: int) -> None:
        del self._ranges[self._slice(start, stop)]

    def retire(self, keeper: object, stream: Stream) -> None:
        """Keep another library's memory from being reused until a stream is done with it. It needs no lock."""
        self._retired.append((stream if stream.is_capturing else stream.mark(), keeper))

    def collect(self) -> None:
        """Let go of the retired memory that the device is done with."""
        for _ in range(len(self._retired)):
            last_use, keeper = self._retired[0]
            if isinstance(last_use, Stream):  # it could not be marked then
                self.retire(keeper, last_use)
            elif not last_use.done:
                return
            self._retired.popleft()

    def _slice(self, start: int, stop: int) -> slice:
        first = bisect.bisect_right(self._ranges, start, key=lambda each: each.stop)
        return slice(first, bisect.bisect_left(self._ranges, stop, key=lambda each: each.start))
