"""Lists the stores that a fused kernel leaves out, for reports."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from kfuse.fusion.accesses import BufferAccess, spanned_bytes
from kfuse.fusion.emission.instances import MemberAccess
from kfuse.fusion.launch import Buffer


class Eliminated(NamedTuple):
    """Bytes that a launch writes through one of its inputs, and that never reach memory."""

    launch: int
    input: int
    nbytes: int


def list_eliminated(writes: Iterable[MemberAccess]) -> tuple[Eliminated, ...]:
    """Bytes that are written several times count once, for their first writer. Launches are places in the group."""
    by_writer: dict[tuple[int, int], list[BufferAccess]] = collections.defaultdict(list)
    for member, access in writes:
        by_writer[member, access.site.origin].append(access)
    counted: dict[Buffer | None, list[BufferAccess]] = collections.defaultdict(list)
    eliminated = []
    for (member, index), accesses in sorted(by_writer.items()):
        earlier = counted[accesses[0].buffer]
        if new_bytes := spanned_bytes(earlier + accesses) - spanned_bytes(earlier):
            eliminated.append(Eliminated(member, index, new_bytes))
            earlier += accesses
    return tuple(eliminated)
