"""The executor's tables, row by row. `executor.h` says what each row means."""

import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from kfuse.executor import library

Place = tuple[int, int]
"""An address on the tape: where its offset stands, and where the pointer to its allocation does."""

_CONDITION, _MOVE, _CALL = struct.Struct("5I2q"), struct.Struct("5Iq"), struct.Struct("P8I2Q")
_COUNT = struct.Struct("Q")
_WORD = 8
_EQUALS, _BUFFER, _ALIASES, _WRITES, _REACHES, _AT_MOST = range(6)
"""The kinds of `kfuse_condition`."""
CONSTANT, BYTES, ADDRESS, SCRATCH = range(4)
"""The kinds of `kfuse_move`."""


def _table(rows: Sequence[bytes]) -> bytes:
    return b"".join([_COUNT.pack(len(rows)), *rows])


def equals(at: int, data: bytes) -> Iterator[bytes]:
    for start in range(0, len(data), _WORD):
        word = data[start : start + _WORD]
        yield _CONDITION.pack(_EQUALS, at + start, 0, 0, 0, int.from_bytes(word, "little", signed=True), len(word))


def is_buffer(place: Place, misalignment: int, fates: Iterable[int]) -> bytes:
    return _CONDITION.pack(_BUFFER, *place, 0, 0, misalignment, sum(1 << fate for fate in fates))


def aliases(place: Place, other: Place, distance: int) -> bytes:
    return _CONDITION.pack(_ALIASES, *place, *other, distance, 0)


def stays_inside(place: Place, start: int, stop: int, *, even_if_imported: bool) -> bytes:
    return _CONDITION.pack(_REACHES if even_if_imported else _WRITES, *place, 0, 0, start, stop)


def is_below(at: int, size: int, limit: int) -> bytes:
    """For an unsigned integer of up to 8 bytes."""
    return _CONDITION.pack(_AT_MOST, at, 0, 0, 0, limit - 1, size)


def is_natural(at: int, size: int) -> bytes:
    """For a signed integer, which is not negative if its top bit is clear."""
    return is_below(at + size - 1, 1, 0x80)


Matcher = Callable[[bytes], bool]


def key(size: int, conditions: Sequence[bytes]) -> bytes:
    return _COUNT.pack(size) + _table(conditions)


def matcher(size: int, conditions: Sequence[bytes]) -> Matcher:
    """Return what tells whether a tape has `size` bytes, and meets the conditions under which a plan is right."""
    return functools.partial(library.match, key(size, conditions))


class Move(NamedTuple):
    kind: int
    target: int
    size: int
    source: Place = (0, 0)
    value: int = 0

    def shifted(self, target: int, source: int) -> "Move":
        """Return the same move, for arguments and a tape that have so many bytes in front of them."""
        offset, allocation = self.source
        return Move(self.kind, self.target + target, self.size, (offset + source, allocation + source), self.value)


class Packer(Protocol):
    def __call__(self, tape: bytes, scratch: int = 0, /) -> bytes | None: ...


def packer(size: int, moves: Iterable[Move]) -> Packer:
    """Return what makes `size` bytes of packed arguments from a tape, or None if an allocation has no memory yet."""
    return functools.partial(library.pack, table_of(moves), size)


def table_of(moves: Iterable[Move]) -> bytes:
    return _table([_MOVE.pack(kind, target, size, *source, value) for kind, target, size, source, value in moves])


def call(function: int, extents: Iterable[int], shared_bytes: int, is_cooperative: bool, arguments: range) -> bytes:
    """`extents` are those of the grid and then the block."""
    return _CALL.pack(function, *extents, shared_bytes, is_cooperative, arguments.start, len(arguments))


def chain(calls: Sequence[bytes]) -> bytes:
    return _table(calls)
