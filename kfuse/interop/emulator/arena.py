"""One file in memory, which the program and its server map at the same address, and which holds all device memory.

So no address of the device's is also one of the host's. The program's pages are closed, but for those that it may use.
"""

import bisect
import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterator

from kfuse.backends.device import ALLOCATION_ALIGNMENT
from kfuse.backends.host.memory import PHYSICAL_BYTES
from kfuse.errors import DeviceError
from kfuse.interop.emulator.abi import Failure, Status, require
from kfuse.interop.emulator.link import Link, Order
from kfuse.ir.types import round_up

_SIZE = 2 * PHYSICAL_BYTES  # sim doubles each allocation
_MOST_TRIES = 8
_MOST_KEPT_BYTES = 32 << 20
"""A larger piece goes back to the system. Smaller ones keep their pages, since fresh ones cost a fault each."""
_OPEN, _CLOSED = mmap.PROT_READ | mmap.PROT_WRITE, 0

_LIBC = ctypes.CDLL(None)
_LIBC.mmap.restype = ctypes.c_size_t
_LIBC.mmap.argtypes = [ctypes.c_size_t] * 6
_LIBC.munmap.argtypes = [ctypes.c_size_t] * 2
_LIBC.madvise.argtypes = [ctypes.c_size_t] * 3


class Arena:
    """Lends the lowest piece that fits, so addresses come back soon, as a GPU's do."""

    def __init__(self, link: Link) -> None:
        self._link, self.start = link, _map_in_both(link)
        self._holes = [(self.start + mmap.PAGESIZE, self.start + _SIZE)]

    def __contains__(self, address: int) -> bool:
        return 0 <= address - self.start < _SIZE

    @contextlib.contextmanager
    def piece(self, nbytes: int, *, is_open: bool = False) -> Iterator[int]:
        """Yield the address of some bytes. If `is_open`, the program can use them too."""
        alignment = mmap.PAGESIZE if is_open else ALLOCATION_ALIGNMENT
        size = round_up(max(nbytes, 1), alignment)
        address = self._take(size, alignment)
        try:
            if is_open:
                self._link.order(Order.PROTECT, address, size, _OPEN)
                require(self._link.outcome(), Status.CUDA_ERROR_OUT_OF_MEMORY)
            yield address
        finally:
            if is_open:
                self._link.order(Order.PROTECT, address, size, _CLOSED)
            self._give(address, address + size)

    def _take(self, size: int, alignment: int) -> int:
        for index, (start, stop) in enumerate(self._holes):
            if (address := round_up(start, alignment)) + size <= stop:
                rests = (start, address), (address + size, stop)
                self._holes[index : index + 1] = [rest for rest in rests if rest[0] < rest[1]]
                return address
        raise Failure(Status.CUDA_ERROR_OUT_OF_MEMORY)

    def _give(self, start: int, stop: int) -> None:
        if stop - start > _MOST_KEPT_BYTES:
            first = round_up(start, mmap.PAGESIZE)
            _LIBC.madvise(first, stop - stop % mmap.PAGESIZE - first, mmap.MADV_REMOVE)
        holes, index = self._holes, bisect.bisect(self._holes, (start, stop))
        if index < len(holes) and holes[index][0] == stop:
            stop = holes.pop(index)[1]
        if index and holes[index - 1][1] == start:
            start = holes.pop(index := index - 1)[0]
        holes.insert(index, (start, stop))


def _map_in_both(link: Link) -> int:
    """The program proposes addresses, since a sanitizer leaves it few. It keeps each, so that the next one differs."""
    os.ftruncate(link.arena_file, _SIZE)
    for _ in range(_MOST_TRIES):
        link.order(Order.RESERVE, 0, _SIZE)
        proposed = link.outcome()
        if (mapped := _LIBC.mmap(proposed, _SIZE, _OPEN, mmap.MAP_SHARED, link.arena_file, 0)) == proposed:
            return proposed
        _LIBC.munmap(mapped, _SIZE)
    raise DeviceError(f"the emulated device needs {_SIZE >> 30} GiB of addresses, which `ulimit -v` may forbid")
