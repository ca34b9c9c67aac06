"""What sim knows of memory: which bytes are allocated, and the poison in those that hold nothing."""

import bisect
import ctypes
from array import array

from kfuse.backends.host.memory import bytes_at
from kfuse.backends.host.records import POISON, Extent, Launch
from kfuse.errors import DeviceError

_EXTENT_WORDS = ctypes.sizeof(Extent) // 8


def poison(address: int, nbytes: int) -> None:
    """Fill memory with `POISON`, whose low byte goes to the even addresses."""
    if not nbytes:
        return
    memory, pattern = bytes_at(address, nbytes), POISON.to_bytes(2, "little")
    memory[0], memory[-1] = pattern[address % 2], pattern[(address + nbytes - 1) % 2]
    aligned = memory[address % 2 :]
    aligned[: aligned.size // 2 * 2].view("<u2")[:] = POISON


class Allocations:
    """The live allocations, as the sorted array of `Extent` that kernels search. It starts with an empty one at 0."""

    def __init__(self) -> None:
        self._starts = [0]
        self._extents = array("Q", [0] * _EXTENT_WORDS)

    def add(self, address: int, nbytes: int) -> None:
        index, extent = bisect.bisect(self._starts, address), array("Q", bytes(Extent(address, nbytes)))
        word = index * _EXTENT_WORDS
        self._starts[index:index], self._extents[word:word] = [address], extent  # no interrupt comes between these

    def remove(self, address: int) -> None:
        index = bisect.bisect_left(self._starts, address)
        del self._starts[index], self._extents[index * _EXTENT_WORDS : (index + 1) * _EXTENT_WORDS]

    def require(self, action: str, address: int, nbytes: int) -> None:
        """Raise unless some bytes lie within one allocation."""
        if nbytes and address + nbytes > self._last_before(address).stop:
            raise DeviceError(f"{action} of {nbytes} bytes at {address:#x}, outside every live allocation")

    def around(self, address: int) -> range | None:
        """Return the allocation that an address lies in, or just behind."""
        found = self._last_before(address)
        return found if found.start and address <= found.stop else None

    def show_to(self, launch: Launch) -> None:
        """Let a launch see the table, which must not change until it is over."""
        launch.allocations, launch.allocation_count = self._extents.buffer_info()[0], len(self._starts)

    def _last_before(self, address: int) -> range:
        """Return the addresses of the last allocation that starts at or before this one."""
        first_word = (bisect.bisect(self._starts, address) - 1) * _EXTENT_WORDS
        start, size = self._extents[first_word : first_word + 2]
        return range(start, start + size)
