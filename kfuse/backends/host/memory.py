"""Host memory as device memory."""

import ctypes
import os
from abc import abstractmethod
from collections import deque
from contextlib import suppress

import numpy as np

from kfuse.backends.device import ALLOCATION_ALIGNMENT, Bytes, Call, Chain, Executable, Stream
from kfuse.backends.host.faults import KernelFault
from kfuse.errors import DeviceError
from kfuse.frontends.kernel import Dim3
from kfuse.ir.types import round_up

PHYSICAL_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def aligned_bytes(nbytes: int, alignment: int = ALLOCATION_ALIGNMENT) -> Bytes:
    try:
        if nbytes > PHYSICAL_BYTES:  # the system may promise it, and kill the process later
            raise MemoryError
        padded = np.empty(nbytes + alignment, np.uint8)
    except MemoryError:
        raise DeviceError(f"out of memory: the host cannot provide {nbytes:,} bytes") from None
    start = -padded.ctypes.data % alignment
    return padded[start : start + nbytes]


def bytes_at(address: int, nbytes: int) -> Bytes:
    return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(address)), np.uint8)


class Pool:
    """Keeps up to `limit` bytes of freed memory, since fresh pages cost a fault each.

    Finalisers give memory back at any moment, so there is no lock: every step is one atomic operation on a container.
    """

    def __init__(self, limit: int = PHYSICAL_BYTES // 8) -> None:
        self._limit = limit
        self._live: dict[int, Bytes] = {}
        self._idle: dict[int, deque[tuple[int, Bytes]]] = {}
        """By size, with the size that was freed longest ago first."""

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._idle.copy().items())

    def take(self, nbytes: int) -> int:
        size = round_up(max(nbytes, 1), max(ALLOCATION_ALIGNMENT, 1 << nbytes.bit_length() >> 4))  # wastes under 1/8
        try:
            address, block = self._idle[size].pop()
        except LookupError:
            block = self._fresh(size)
            address = block.ctypes.data
        self._live[address] = block
        return address

    def give(self, address: int) -> None:
        block = self._live.pop(address)
        if block.size <= self._limit:
            self._idle[block.size] = blocks = self._idle.pop(block.size, deque())
            blocks.append((address, block))
            self._trim()

    def _fresh(self, size: int) -> Bytes:
        try:
            return aligned_bytes(size)
        except DeviceError:
            self._idle.clear()
            return aligned_bytes(size)

    def _trim(self) -> None:
        excess = self.idle_bytes - self._limit
        for size, blocks in self._idle.copy().items() if excess > 0 else ():
            with suppress(IndexError):
                while excess > 0:
                    blocks.popleft()
                    excess -= size


class HostStream(Stream):
    """A stream whose calls return when they are done."""

    @abstractmethod
    def launch(self, executable: Executable, grid: Dim3, block: Dim3, shared_bytes: int, arguments: bytes) -> None:
        """Run one kernel."""

    def run(self, chain: Chain, arguments: bytes) -> None:
        start = 0
        for call in chain.calls:
            executable, grid, block, shared_bytes, size, _, _ = call
            own = arguments[start : (start := start + size)]
            try:
                self.launch(executable, grid, block, shared_bytes, own)
            except KernelFault as fault:
                raise DeviceError(f"kernel {call.title}, {self.explain(fault, call, own)}") from None

    def explain(self, fault: KernelFault, call: Call, arguments: bytes) -> str:
        return fault.problem

    def upload(self, address: int, source: Bytes) -> None:
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def download(self, target: Bytes, address: int) -> None:
        ctypes.memmove(target.ctypes.data, address, target.nbytes)

    def clear(self, address: int, nbytes: int) -> None:
        ctypes.memset(address, 0, nbytes)
