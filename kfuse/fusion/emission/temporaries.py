"""Lists the stores that a fused kernel leaves out, for reports."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from kfuse.fusion.emission.instances import MemberTouch
from kfuse.fusion.launch import Buffer
from kfuse.fusion.touches import Touch, spanned_bytes


class Eliminated(NamedTuple):
    """Bytes that a launch writes through one of its inputs, and that never reach memory."""

    launch: int
    input: int
    nbytes: int


def list_eliminated(writes: Iterable[MemberTouch]) -> tuple[Eliminated, ...]:
    """Bytes that are written several times count once, for their first writer. Launches are places in the group."""
    by_writer: dict[tuple[int, int], list[Touch]] = collections.defaultdict(list)
    for member, touch in writes:
        assert touch.access is not None
        by_writer[member, touch.access.site.origin].append(touch)
    counted: dict[Buffer | None, list[Touch]] = collections.defaultdict(list)
    eliminated = []
    for (member, index), touches in sorted(by_writer.items()):
        earlier = counted[touches[0].buffer]
        if new_bytes := spanned_bytes(earlier + touches) - spanned_bytes(earlier):
            eliminated.append(Eliminated(member, index, new_bytes))
            earlier += touches
    return tuple(eliminated)
