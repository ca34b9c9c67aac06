"""The program's allocations, as its forwarder reports them."""

import bisect
import weakref
from collections.abc import Iterable
from typing import cast

from kfuse.backends.device import ALLOCATION_ALIGNMENT
from kfuse.scheduler.memory.allocation import Allocation, Owner, Pointer


class Remote(Allocation):
    """An allocation of the program's. It is exposed, since the program may hide an address anywhere."""

    __slots__ = ("is_shared", "start", "stop")

    def __init__(self, start: int, stop: int, is_shared: bool) -> None:
        base = start & -ALLOCATION_ALIGNMENT
        super().__init__(cast(Owner, None), stop - base)
        self.state.address, self.state.is_exposed = base, True
        self.start, self.stop, self.is_shared = start, stop, is_shared

    def __del__(self, _: object = None, /) -> None:
        """It is not ours to free."""


_BLOCKS: weakref.WeakValueDictionary[int, Remote] = weakref.WeakValueDictionary()
"""The lives of a pool's blocks, by their serial numbers."""


class Memory:
    """The allocations at one moment."""

    def __init__(self) -> None:
        self._sorted: list[Remote] = []
        self.variables: dict[tuple[int, int, str], int] = {}
        """The address of each, by its context, its module and its symbol. All moments share this."""
        self._is_kept = False
        self._blocks: list[Remote] = []

    def with_blocks(self, blocks: Iterable[tuple[int, int, int]]) -> "Memory":
        """Return it as one entry sees it, which is with some blocks of a pool in front of their allocations."""
        if not (own := [_BLOCKS.setdefault(serial, Remote(start, stop, False)) for serial, start, stop in blocks]):
            return self
        seen = Memory()
        seen._sorted, seen.variables, seen._blocks = self._sorted, self.variables, own
        return seen

    def kept(self) -> "Memory":
        """Return it for a launch that is studied later. From then on, a change makes a copy."""
        self._is_kept = True
        return self

    def with_change(self, start: int, added: Remote | None) -> "Memory":
        """Return the memory in which another allocation, or none, starts at an address."""
        changed = self
        if self._is_kept:
            changed = Memory()
            changed._sorted, changed.variables = list(self._sorted), self.variables
        places = (find(self._sorted, start, key=_start_of) for find in (bisect.bisect_left, bisect.bisect_right))
        changed._sorted[slice(*places)] = [added] if added else []
        return changed

    def find(self, address: int) -> Remote | None:
        """Return the allocation that an address lies in, or else just behind."""
        for block in self._blocks:
            if block.start <= address < block.stop:
                return block
        count = bisect.bisect(self._sorted, address, key=_start_of)
        return self._sorted[count - 1] if count and address <= self._sorted[count - 1].stop else None

    def pointer_at(self, address: int) -> Pointer | None:
        found = self.find(address)
        return Pointer(found, address - found.state.address) if found else None


def _start_of(allocation: Remote) -> int:
    return allocation.start
