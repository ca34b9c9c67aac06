"""Allocations, and places in them."""

from __future__ import annotations

import functools
import itertools
import math
import sys
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from kfuse.errors import DeviceError

if TYPE_CHECKING:
    from kfuse.scheduler.scheduler import Scheduler

KEPT, ABANDONED, EXPOSED, MERGED = range(4)
"""What may happen to an allocation after the commands so far: a read, nothing, or an access that kfuse cannot see.
One that is merged has turned out to be part of another, which `locate` gives."""

_ADDRESS_SPACE = 1 << 47
_EPOCHS = itertools.count(1)


class AllocationError(DeviceError):
    """A device could not provide an allocation. It holds no reference to that, since errors are kept and pickled."""

    allocation_id = 0

    def is_of(self, allocation: Allocation) -> bool:
        return self.allocation_id == id(allocation)


class Claim:
    """Held by whatever may still read an allocation: its arrays and exports. Pending commands hold none."""

    __slots__ = ("__weakref__", "keeper")
    keeper: object


class Allocation:
    """Memory that is not allocated until something needs its address, so that a temporary never is."""

    __slots__ = ("__weakref__", "_address", "_claim", "_starts_zeroed", "exposed", "graphs", "nbytes", "owner")

    epoch: ClassVar[int] = 0
    """Moves on whenever the fate or the owner of an allocation changes in a way that a graph may need to know."""

    def __init__(self, owner: Scheduler, nbytes: int, claim: Claim, *, zeroed: bool = False) -> None:
        self._address = 0
        self._claim, self._starts_zeroed = weakref.ref(claim), zeroed
        self.nbytes = nbytes
        self.owner = owner
        """The scheduler that used it last."""
        self.exposed = False
        """Whether its address has been exported, or handed to a kernel that may keep it."""
        self.graphs = 0
        """How many graphs use it. Each of them may read what anything else wrote."""

    def fate(self, own_graphs: int = 0) -> int:
        if self.exposed:
            return EXPOSED
        return ABANDONED if self._claim() is None and self.graphs == own_graphs else KEPT

    def claim(self) -> Claim:
        if (claim := self._claim()) is None:
            self._claim = weakref.ref(claim := Claim(), _next_epoch if self.graphs else None)
        return claim

    def locate(self, offset: int) -> Pointer:
        return Pointer(self, offset)

    def at(self, address: int) -> Pointer:
        return Pointer(self, address - self.address())

    def expose(self) -> None:
        if not self.exposed:
            self.exposed = True
            self.owner.peers.exposed.add(self)
            _next_epoch()

    def hand_to(self, owner: Scheduler) -> None:
        self.owner = owner
        _next_epoch()

    def hold(self) -> None:
        """Count one more graph."""
        self.graphs += 1
        if (claim := self._claim()) is not None:
            self._claim = weakref.ref(claim, _next_epoch)
        _next_epoch()

    @property
    def is_resident(self) -> bool:
        return bool(self._address)

    def address(self) -> int:
        if not self._address:
            try:
                self._address = self.owner.stream.allocate(self.nbytes)
            except (DeviceError, MemoryError) as cause:
                error = AllocationError(str(cause) or f"out of memory: the host cannot provide {self.nbytes:,} bytes")
                error.allocation_id = id(self)
                raise error from None
            if self._starts_zeroed and self.nbytes:
                self.owner.stream.clear(self._address, self.nbytes)
        return self._address

    def release(self) -> None:
        address, self._address = self._address, 0
        if address:
            self.owner.stream.free(address)

    def __del__(self) -> None:
        if self._address and not sys.is_finalizing():
            self.release()


def _next_epoch(_: object = None) -> None:
    Allocation.epoch = next(_EPOCHS)


@dataclass(slots=True, unsafe_hash=True)  # never changed; a frozen one, or a named tuple, is slow to make and to read
class Pointer:
    allocation: Allocation
    offset: int

    def located(self) -> Pointer:
        return self.allocation.locate(self.offset)

    def encode(self) -> bytes:
        return (self.allocation.address() + self.offset).to_bytes(8, "little")


@dataclass(slots=True, unsafe_hash=True)
class View:
    """Elements of an allocation, laid out as in NumPy."""

    start: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> tuple[int, int]:
        """The offset of the first byte, and that after the last."""
        return span_of(self.start.offset, self.shape, self.strides, self.dtype.itemsize)

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill the bytes from `start` on, in any order of axes."""
        return self.span == (self.start.offset, self.start.offset + self.size * self.dtype.itemsize)


def span_of(first: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    if 0 in shape:
        return first, first
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return first + sum(min(reach, 0) for reach in reaches), first + sum(max(reach, 0) for reach in reaches) + itemsize


@functools.lru_cache(maxsize=256)
def row_major_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= extent or 1
    return tuple(reversed(strides))


def allocate(
    owner: Scheduler, shape: tuple[int, ...], dtype: np.dtype[Any], *, zeroed: bool = False
) -> tuple[View, Claim]:
    claim, nbytes = Claim(), math.prod(shape) * dtype.itemsize
    if nbytes >= _ADDRESS_SPACE:
        raise DeviceError(f"out of memory: no device has the {nbytes:,} bytes of {dtype} with the shape {shape}")
    allocation = Allocation(owner, nbytes, claim, zeroed=zeroed)
    return View(Pointer(allocation, 0), shape, row_major_strides(shape, dtype.itemsize), dtype), claim
