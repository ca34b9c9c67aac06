"""The program, as a driver in its own process would have it: its memory and its standard streams."""

import ctypes
import functools
import mmap
import struct
from collections.abc import Iterable, Sequence
from typing import TypeVar

from kfuse.interop.emulator.abi import Resource, require
from kfuse.interop.emulator.arena import Arena
from kfuse.interop.emulator.link import Link, Order

STDOUT, STDERR = 1, 2

S = TypeVar("S", bound=ctypes.Structure)


class Host:
    """Reads and writes the program's memory. An address that the program cannot use makes the call fail."""

    def __init__(self, link: Link) -> None:
        self.link, self.arena = link, Arena(link)
        self.constant = functools.cache(lambda text: self.publish(text + b"\0", Resource()))
        """Returns the address of a string that lasts for good."""

    def copy(self, pairs: Iterable[tuple[int, int]], nbytes: int) -> None:
        """Copy to each target from its source. Either may lie in the arena or in the program's own memory."""
        for target, source in pairs:
            if target in self.arena and source in self.arena:
                ctypes.memmove(target, source, nbytes)
            elif target in self.arena:
                self.link.order(Order.READ, source, nbytes, target - self.arena.start)
            elif source in self.arena:
                self.link.order(Order.WRITE, target, nbytes, source - self.arena.start)
            else:
                self.write(target, self.read(source, nbytes))
        require(self.link.outcome())

    def gather(self, pieces: Sequence[tuple[int, int, int]], nbytes: int) -> bytes:
        """Return bytes that are made of pieces, each with its address, its offset and its size. The rest is zero."""
        with self.arena.piece(nbytes) as window:
            for address, offset, size in pieces:
                self.link.order(Order.READ, address, size, window + offset - self.arena.start)
            require(self.link.outcome())
            data = bytearray(nbytes)
            for _, offset, size in pieces:
                data[offset : offset + size] = ctypes.string_at(window + offset, size)
        return bytes(data)

    def read(self, address: int, nbytes: int) -> bytes:
        return self.gather([(address, 0, nbytes)], nbytes)

    def array(self, address: int, count: int, code: str = "Q") -> tuple[int, ...]:
        data = self.read(address, count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def structure(self, address: int, of: type[S]) -> S:
        return of.from_buffer_copy(self.read(address, ctypes.sizeof(of)))

    def string(self, address: int) -> bytes:
        """It is read page by page, since the next may not exist."""
        pages: list[bytes] = []
        while not pages or b"\0" not in pages[-1]:
            pages.append(self.read(address, mmap.PAGESIZE - address % mmap.PAGESIZE))
            address += len(pages[-1])
        return b"".join(pages).partition(b"\0")[0]

    def write(self, address: int, data: bytes) -> None:
        with self.arena.piece(len(data)) as window:
            ctypes.memmove(window, data, len(data))
            self.link.order(Order.WRITE, address, len(data), window - self.arena.start)
            require(self.link.outcome())

    def store(self, address: int, value: float, code: str = "Q") -> None:
        """Answer through one of the program's pointers. `code` is `struct`'s."""
        require(address)
        data = struct.pack(code, value)
        self.link.order(Order.STORE, address, len(data), int.from_bytes(data, "little"))

    def offer(self, address: int, value: int, code: str = "Q") -> None:
        """Answer through a pointer that may be null."""
        if address:
            self.store(address, value, code)

    def publish(self, data: bytes, owner: Resource) -> int:
        """Return the address of a copy that the program can read while its owner lives."""
        address = owner.at_release.enter_context(self.arena.piece(len(data), is_open=True))
        ctypes.memmove(address, data, len(data))
        return address

    def print(self, text: str, stream: int) -> None:
        """Put text behind what the program has printed, in the buffer of C's stream."""
        data = text.encode(errors="replace")
        with self.arena.piece(len(data), is_open=True) as window:
            ctypes.memmove(window, data, len(data))
            self.link.order(Order.PRINT, window, len(data), stream)
            self.link.outcome()


def words(values: Iterable[int]) -> bytes:
    return b"".join(value.to_bytes(8, "little") for value in values)
