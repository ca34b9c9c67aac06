"""The memory that CuPy uses while a graph is recorded, and which allocation an address in its work means."""

from __future__ import annotations

import bisect
import collections
import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import cupy
import numpy as np

from kfuse.backends.cuda.driver import memory_at
from kfuse.scheduler.imports import allocation_for
from kfuse.scheduler.memory import Allocation, Pointer, allocate, span_of
from kfuse.scheduler.scheduler import Scheduler

_ADDRESSES = range(1 << 20, 1 << 57)
"""A number outside this range is no address."""


class _Older(NamedTuple):
    """Memory that CuPy's arrays had before the recording."""

    start: int
    stop: int
    keepers: list[Any]


class CupyMemory:
    """Each of CuPy's allocations is one of kfuse's, and so a temporary if its arrays die before the recording ends."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._addresses = scheduler, scheduler.peers.addresses
        self._older = _arrays_so_far(scheduler.device.ordinal)
        self._own: set[Allocation] = set()
        self._dead: collections.deque[Allocation] = collections.deque()

    def allocate(self, nbytes: int) -> Any:
        """Serve as CuPy's allocator."""
        view, claim = allocate(self._scheduler, (nbytes,), np.dtype(np.uint8))
        allocation = view.start.allocation
        address = allocation.address() if nbytes else 0
        if nbytes:
            self._addresses.assign(address, address + nbytes, allocation)
            self._own.add(allocation)
            weakref.finalize(claim, _note_death, weakref.ref(self), weakref.ref(allocation)).atexit = False
        memory = cupy.cuda.UnownedMemory(address, nbytes, (allocation, claim), self._scheduler.device.ordinal)
        return cupy.cuda.MemoryPointer(memory, 0)

    def take_the_dead(self) -> list[Allocation]:
        """Return the allocations whose arrays have died since the last call. Later work cannot name them."""
        return [self._dead.popleft() for _ in range(len(self._dead))]

    def release(self, dead: list[Allocation]) -> None:
        """Give memory back that no captured address refers to any more. A plan that needs it allocates it anew."""
        self._own.difference_update(dead)
        for allocation in dead:
            if not allocation.exposed:
                self._addresses.forget(allocation.address(), allocation.address() + allocation.nbytes)
                allocation.release()

    def pin_all(self) -> list[Allocation]:
        """Return the recording's live allocations, which now keep their addresses and their values."""
        for allocation in self._own:
            allocation.expose()
        return list(self._own)

    def owners(self, addresses: Iterable[int] | None) -> list[object]:
        """Return what keeps the older arrays at some addresses alive, or else all of them."""
        return list(self._older if addresses is None else filter(None, map(self._older_at, addresses)))

    def resolve(self, address: int) -> Pointer | None:
        """Return where a number points, if it is an address."""
        if address not in _ADDRESSES:
            return None
        if older := self._older_at(address):
            return allocation_for(self._scheduler, *older).at(address)
        for byte in (address, address - 1):  # a pointer may stand just behind its array
            for _, allocation in self._addresses.overlapping(byte, byte + 1):
                return allocation.at(address)
        if not (memory := memory_at(address)).nbytes:
            return None
        return allocation_for(self._scheduler, memory.start, memory.start + memory.nbytes, None).at(address)

    def _older_at(self, address: int) -> _Older | None:
        index = bisect.bisect(self._older, address, key=lambda each: each.start) - 1
        return self._older[index] if index >= 0 and address < self._older[index].stop else None


def _note_death(memory: weakref.ref[CupyMemory], allocation: weakref.ref[Allocation]) -> None:
    if (recording := memory()) is not None and (dead := allocation()) is not None:
        recording._dead.append(dead)


def _arrays_so_far(ordinal: int | None) -> list[_Older]:
    """Return the memory of CuPy's live arrays, in order and with overlaps merged.

    A kernel's arguments are bare addresses, and only the garbage collector can list the arrays that own them.
    """
    merged: list[_Older] = []
    for start, stop, keeper in sorted(_spans(ordinal), key=lambda span: span[0]):
        if merged and start < merged[-1].stop:
            merged[-1] = merged[-1]._replace(stop=max(stop, merged[-1].stop))
            merged[-1].keepers.append(keeper)
        else:
            merged.append(_Older(start, stop, [keeper]))
    return merged


def _spans(ordinal: int | None) -> Iterator[tuple[int, int, Any]]:
    array_type = cupy.ndarray
    for array in [each for each in gc.get_objects() if issubclass(type(each), array_type)]:
        if array.size and array.data is not None and array.data.device_id == ordinal:
            yield *span_of(array.data.ptr, array.shape, array.strides, array.itemsize), array.data.mem
