"""The server's end of the link to a program. client/link.c is the other.

The program sends a call's name and the words that are its arguments. The server then gives *orders*, the last of which
has the result. So the library knows nothing of what any call means.
"""

import enum
import socket
import struct
from typing import NamedTuple

_REQUEST = struct.Struct("<64s14Q")
_ORDER = struct.Struct("<5Q")
_OUTCOME_BYTES = 8


class Order(enum.IntEnum):
    """Each is followed by its operands. An offset is a place in the arena."""

    RETURN = 0  # status
    REPLY = enum.auto()
    STORE = enum.auto()  # address, size, value
    READ = enum.auto()  # address, size, offset
    WRITE = enum.auto()  # address, size, offset
    RESERVE = enum.auto()  # 0, size
    PROTECT = enum.auto()  # address, size, protection
    PRINT = enum.auto()  # address, size, 1 for stdout or 2 for stderr
    PUSH = enum.auto()  # context
    POP = enum.auto()
    CALL_BACK = enum.auto()  # function, three arguments. It waits until the call has let go of the link


class Request(NamedTuple):
    name: str
    context: int
    thread: int
    is_per_thread: bool
    """Whether the null stream means the thread's own."""
    arguments: list[int]


class Link:
    """Orders go out together, when an answer is needed. Raises `ConnectionError` once the program has ended."""

    request: Request
    """The call that is being answered."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._orders = connection, bytearray()
        _, (self.arena_file,), _, _ = socket.recv_fds(connection, 1, 1)

    def receive(self) -> Request:
        name, context, thread, is_per_thread, *arguments = _REQUEST.unpack(self._exchange(_REQUEST.size))
        self.request = Request(name.rstrip(b"\0").decode(), context, thread, bool(is_per_thread), arguments)
        return self.request

    def order(self, order: Order, subject: int = 0, first: int = 0, second: int = 0, third: int = 0) -> None:
        self._orders += _ORDER.pack(order, subject, first, second, third)

    def outcome(self) -> int:
        """Wait until the orders are carried out. Return the result of the last, or 0 if one has failed."""
        self.order(Order.REPLY)
        return int.from_bytes(self._exchange(_OUTCOME_BYTES), "little")

    def _exchange(self, nbytes: int) -> bytes:
        self._connection.sendall(self._orders)
        self._orders.clear()
        if len(data := self._connection.recv(nbytes, socket.MSG_WAITALL)) < nbytes:
            raise ConnectionError
        return data
