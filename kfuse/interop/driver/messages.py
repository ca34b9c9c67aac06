"""The messages between a process and its session, as in channel.h. Each is some words, and then some bytes."""

import contextlib
import enum
import functools
import io
import math
import queue
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

_HEADER, _SHAPE = struct.Struct("<2I"), struct.Struct("<8I")
_SIZE_AND_TIME, _BLOCK = struct.Struct("<2Q"), struct.Struct("<3Q")
_LOOK_SECONDS = 0.025
WORD = 8
HAS_LAYOUT = slice(3 * WORD, 4 * WORD)
"""In the news of a kernel: whether it can be held at all, which takes PTX."""
ENTRY_HEAD = _SHAPE.size + 2 * WORD
UNKNOWN_KERNEL, FILL, COPY, FREE, WHOLE_GRAPH, FIRST_KERNEL = range(6)
Note = Callable[[int, bytes], None]

News = enum.IntEnum(
    "News",
    "CONTEXT MODULE KERNEL ALLOCATION FREED SEEN QUESTION BATCH GRAPH SWITCHED WRITTEN RAN BLAMED TIMES DIFFERENCE "
    "DOUBTED LINE MARKED REPORT RECALL EXPECTED EXIT",
    start=0,
)
"""From the forwarder. `Session` has a method for each, whose parameters are its words and its bytes."""


class Order(enum.IntEnum):
    """To the forwarder."""

    DESCRIPTION = 0
    """Who can notice a kernel, and where its arguments hold addresses."""
    FUNCTION = 1
    """A fused kernel's code."""
    PLAN = 2
    """Which entries a plan is right for."""
    WAY = 3
    """One way to run a plan."""
    TURNS = 4
    """Which of them to run next."""
    WATCH = 5
    """Show so many entries more."""
    SCHEDULE = 6
    """The answer to a question, or to a batch."""
    TWIN = 7
    """What to do about a graph."""
    JUDGEMENT = 8
    """Whether a difference ends the program."""
    ANSWER = 9
    """A region's `History`, and any difference that `KFUSE_VERIFY` has found, as a pickle."""
    RECALLED = 10
    """All that the disk cache has was sent before this."""
    PRINT = 11
    FAREWELL = 12


Timed = enum.IntEnum("Timed", "WAY KERNEL GRAPH", start=0)


class Reach(enum.IntFlag):
    """Who could notice an entry."""

    PRINTS = 1
    ROAMS = 2
    OPAQUE = 4
    READS_SHARED = 8
    WRITES_SHARED = 16
    UNLISTED = 32
    MAY_STRAY = 64
    BORDERS_SHARED = 128


class Shape(NamedTuple):
    """transfers.c says what these numbers are for a fill or a copy."""

    kernel: int
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def decode(data: bytes) -> "Shape":
        kernel, x, y, z, width, height, depth, shared_bytes = _SHAPE.unpack(data)
        return Shape(kernel, (x, y, z), (width, height, depth), shared_bytes)

    def encode(self) -> bytes:
        return _SHAPE.pack(self.kernel, *self.grid, *self.block, self.shared_bytes)


class Entry(NamedTuple):
    """A launch, a fill, a copy or a free, with real addresses."""

    shape: Shape
    arguments: bytes
    time: int = 0
    blocks: tuple[tuple[int, int, int], ...] = ()
    """Those of a pool that it may mean, each with its serial number and its ends."""

    def word_at(self, offset: int) -> int:
        return int.from_bytes(self.arguments[offset : offset + WORD], "little")


def entries_in(data: bytes) -> Iterator[Entry]:
    stop = 0
    while (start := stop) < len(data):
        size, time = _SIZE_AND_TIME.unpack_from(data, start + _SHAPE.size)
        end = start + ENTRY_HEAD + size
        stop = end + WORD + _BLOCK.size * int.from_bytes(data[end : end + WORD], "little")
        blocks = tuple(_BLOCK.iter_unpack(data[end + WORD : stop]))
        yield Entry(Shape.decode(data[start : start + _SHAPE.size]), data[start + ENTRY_HEAD : end], time, blocks)


def words(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % WORD)


class Channel(io.TextIOBase):
    """The session's end of the socket. As a file, it is the program's stderr.

    A thread takes the forwarder's bytes at once, so that none stays behind at exit.
    """

    def __init__(self, connection: socket.socket, has_terminal: bool) -> None:
        self._connection, self._has_terminal, self._lock = connection, has_terminal, threading.Lock()
        self._news: queue.SimpleQueue[list[tuple[int, bytes]] | None] = queue.SimpleQueue()

    def listen(self, note: Note, look: Callable[[], bool], on_end: Iterable[Callable[[], None]]) -> None:
        """The thread shows each message to `note` first. After a kernel or a graph it calls `look` while that asks."""

        def listen_and_end() -> None:
            try:
                with contextlib.suppress(OSError):
                    self._listen(note, look)
            finally:
                self._news.put(None)
                for each in on_end:
                    each()

        threading.Thread(target=listen_and_end, daemon=True).start()

    def send(self, kind: Order, *parts: bytes) -> None:
        body = b"".join(parts)
        with self._lock, contextlib.suppress(OSError):  # the process has ended
            self._connection.sendall(_HEADER.pack(kind, len(body)) + padded(body), socket.MSG_NOSIGNAL)

    def write(self, text: str) -> int:
        self.send(Order.PRINT, text.encode(errors="backslashreplace"))
        return len(text)

    def isatty(self) -> bool:
        return self._has_terminal

    def wake(self, _cause: object = None) -> None:
        """Make `receive` return. Any thread may call this."""
        self._news.put([])

    def receive(self, timeout: float | None) -> Iterator[tuple[int, bytes]]:
        """Wait for news, and yield all that there is. Raise `EOFError` after the last."""
        with contextlib.suppress(queue.Empty):
            while (messages := self._news.get(timeout=timeout)) is not None:
                yield from messages
                timeout = 0
            raise EOFError

    def _listen(self, note: Note, look: Callable[[], bool]) -> None:
        unread, events, next_look = bytearray(), select.poll(), math.inf
        events.register(self._connection, select.POLLIN)
        while True:
            if events.poll(None if next_look == math.inf else 1000 * _LOOK_SECONDS):
                if not (chunk := self._connection.recv(1 << 20)):
                    return
                unread += chunk
                for kind, body in (messages := _take_messages(unread)):
                    note(kind, body)
                    next_look = 0 if kind in (News.KERNEL, News.GRAPH) else next_look
                self._news.put(messages)
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + _LOOK_SECONDS if look() else math.inf


def _take_messages(unread: bytearray) -> list[tuple[int, bytes]]:
    messages, start = [], 0
    while start + _HEADER.size <= len(unread):
        kind, size = _HEADER.unpack_from(unread, start)
        if (stop := start + _HEADER.size + size + -size % WORD) > len(unread):
            break
        messages.append((kind, bytes(unread[start + _HEADER.size : start + _HEADER.size + size])))
        start = stop
    del unread[:start]
    return messages
