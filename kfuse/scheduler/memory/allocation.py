"""Allocations, who may still read them, and who used them last."""

from __future__ import annotations

import ctypes
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from kfuse.backends.device import Device, Stream
from kfuse.errors import DeviceError
from kfuse.executor.library import AllocationState
from kfuse.report.history import History
from kfuse.scheduler.memory.addresses import AddressMap

_EPOCHS = itertools.count(1)


class Owner(Protocol):
    """A `Scheduler`, as the allocations, arrays, events and recordings that belong to it see it."""

    device: Device
    stream: Stream
    lock: AbstractContextManager[object]
    addresses: AddressMap[Allocation]

    @property
    def submitted(self) -> int: ...
    @property
    def has_pending(self) -> bool: ...
    @property
    def recorder(self) -> Owner | None: ...
    @property
    def regions(self) -> Sequence[History]: ...
    def submit(self, build: Callable[..., Any], arguments: Sequence[Any]) -> object: ...
    def flush(self, cause: str | None = None) -> None: ...
    def flush_for_reading(self, allocation: Allocation) -> None: ...
    def require_device(self, allocations: Iterable[Allocation]) -> None: ...
    def adopt(self, allocations: Iterable[Allocation]) -> None: ...


class AllocationError(DeviceError):
    """A device could not provide an allocation."""


class Claim:
    """Held by whatever may still read an allocation: its arrays and exports. Pending commands hold none."""

    __slots__ = ("__weakref__", "_state", "keeper")
    keeper: object

    def __init__(self, state: AllocationState) -> None:
        state.claims += 1  # first, so that an interrupt leaves one too many, and not too few
        self._state = state

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:  # globals go first
        if (state := getattr(self, "_state", None)) is None:
            return
        state.claims -= 1
        if state.graphs and not state.claims and not is_finalizing():
            _next_epoch()


class Allocation:
    """Memory that is not allocated until something needs its address, so that a temporary never is."""

    __slots__ = ("__weakref__", "_starts_zeroed", "handle", "owner", "state")

    epoch: ClassVar[int] = 0
    """Moves on whenever an allocation's fate, owner or memory changes in a way that a graph may need to know."""

    def __init__(self, owner: Owner, nbytes: int, *, zeroed: bool = False) -> None:
        self.state = AllocationState(0, nbytes)
        self.handle = ctypes.addressof(self.state)
        """What stands for it in a command's record."""
        self.owner = owner
        """The scheduler that used it last."""
        self._starts_zeroed = zeroed

    def locate(self, offset: int) -> Pointer:
        return Pointer(self, offset)

    def at(self, address: int) -> Pointer:
        return Pointer(self, address - self.address())

    def expose(self) -> None:
        """Note that its address has been exported, or handed to a kernel that may keep it."""
        if not self.state.is_exposed:
            self.owner.addresses.exposed.add(self)
            self.state.is_exposed = True
            _next_epoch()

    def publish(self) -> None:
        """Enter it in the address map, since its address may come back as a number."""
        address, nbytes, addresses = self.address(), self.state.size, self.owner.addresses
        if nbytes and not addresses.overlapping(address, address + nbytes):
            addresses.assign(address, address + nbytes, self)

    def hand_to(self, owner: Owner) -> None:
        self.owner = owner
        _next_epoch()

    def hold(self) -> None:
        """Count one more graph. Each of them may read what anything else wrote."""
        self.state.graphs += 1
        _next_epoch()

    def address(self) -> int:
        state, stream = self.state, self.owner.stream
        if not (address := state.address):
            try:
                address = stream.allocate(state.size)
            except (DeviceError, MemoryError) as cause:
                problem = str(cause) or f"out of memory: the host cannot provide {state.size:,} bytes"
                raise AllocationError(problem) from None
            if self._starts_zeroed and state.size:
                stream.clear(address, state.size)
            state.address = address  # last, so that an interrupt cannot leave it without its zeros
        return int(address)

    def release(self) -> None:
        address, self.state.address = self.state.address, 0
        if address and self.state.graphs:
            _next_epoch()
        if address:
            self.owner.stream.free(address)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if hasattr(self, "state") and self.state.address and not is_finalizing():
            self.release()


def _next_epoch() -> None:
    Allocation.epoch = next(_EPOCHS)


@dataclass(slots=True, unsafe_hash=True)  # never changed; a frozen one, or a named tuple, is slow to make and to read
class Pointer:
    allocation: Allocation
    offset: int
    is_read_only: bool = False
    """Whether it came with an array that its library has marked so. Other arrays may write the same memory."""

    def located(self) -> Pointer:
        """Return the same place in the allocation that this one has turned out to be part of."""
        return self.allocation.locate(self.offset)

    def encode(self) -> bytes:
        return (self.allocation.address() + self.offset).to_bytes(8, "little")
