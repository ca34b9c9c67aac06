"""The memory that CuPy uses while a graph is recorded, and which allocation an address in its work means."""

from __future__ import annotations

import collections
import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import cupy
import numpy as np

from kfuse.backends.cuda.driver import memory_at
from kfuse.scheduler.memory.allocation import Allocation, Owner, Pointer
from kfuse.scheduler.memory.imports import allocation_for
from kfuse.scheduler.memory.views import allocate, span_of

_ADDRESSES = range(1 << 20, 1 << 57)
"""A number outside this range is no address."""


class CupyMemory:
    """Each of CuPy's allocations is one of kfuse's, and so a temporary if its arrays die before the recording ends."""

    def __init__(self, scheduler: Owner) -> None:
        self._scheduler, self._addresses = scheduler, scheduler.addresses
        self._older: dict[Allocation, list[Any]] = {}
        """What keeps each allocation of the arrays from before the recording alive."""
        for start, stop, keepers in _arrays_so_far(scheduler.device.ordinal):
            self._older.setdefault(allocation_for(scheduler, start, stop, keepers), []).append(keepers)
        self._own: set[Allocation] = set()
        self._dead: collections.deque[Allocation] = collections.deque()

    def allocate(self, nbytes: int) -> Any:
        """Serve as CuPy's allocator."""
        view, claim = allocate(self._scheduler, (nbytes,), np.dtype(np.uint8))
        allocation = view.start.allocation
        address = allocation.address() if nbytes else 0
        if nbytes:
            allocation.publish()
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
            if not allocation.state.is_exposed:
                self._addresses.forget(allocation.address(), allocation.address() + allocation.state.size)
                allocation.release()

    def pin_all(self) -> list[Allocation]:
        """Return the recording's live allocations, which now keep their addresses and their values."""
        for allocation in self._own:
            allocation.expose()
        return list(self._own)

    def owners(self, addresses: Iterable[int] | None) -> list[object]:
        """Return what keeps the older arrays at some addresses alive, or else all of them."""
        found = self._older if addresses is None else map(self._addresses.find, addresses)
        return [self._older[each] for each in found if each in self._older]

    def resolve(self, address: int) -> Pointer | None:
        """Return where a number points, if it is an address."""
        if address not in _ADDRESSES:
            return None
        if allocation := self._addresses.find(address):
            return allocation.at(address)
        if not (memory := memory_at(address)).nbytes:
            return None
        return allocation_for(self._scheduler, memory.start, memory.start + memory.nbytes, None).at(address)


def _note_death(memory: weakref.ref[CupyMemory], allocation: weakref.ref[Allocation]) -> None:
    if (recording := memory()) is not None and (dead := allocation()) is not None:
        recording._dead.append(dead)


def _arrays_so_far(ordinal: int | None) -> list[tuple[int, int, list[Any]]]:
    """Return the memory of CuPy's live arrays, in order and with overlaps merged.

    A kernel's arguments are bare addresses, and only the garbage collector can list the arrays that own them.
    """
    merged: list[tuple[int, int, list[Any]]] = []
    for start, stop, keeper in sorted(_spans(ordinal), key=lambda span: span[0]):
        if merged and start < merged[-1][1]:
            first, last, keepers = merged.pop()
            keepers.append(keeper)
            merged.append((first, max(stop, last), keepers))
        else:
            merged.append((start, stop, [keeper]))
    return merged


def _spans(ordinal: int | None) -> Iterator[tuple[int, int, Any]]:
    array_type = cupy.ndarray
    for array in [each for each in gc.get_objects() if issubclass(type(each), array_type)]:
        if array.size and array.data is not None and array.data.device_id == ordinal:
            yield *span_of(array.data.ptr, array.shape, array.strides, array.itemsize), array.data.mem
