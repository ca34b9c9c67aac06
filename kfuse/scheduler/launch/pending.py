"""The commands that have been accepted and not yet submitted."""

from __future__ import annotations

import operator
import struct

from kfuse.scheduler.launch.commands import Command
from kfuse.scheduler.memory.allocation import Allocation
from kfuse.scheduler.memory.views import View

_record_of = operator.itemgetter(1)
_encode_position = struct.Struct("<q").pack


def encode_layout(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bytes:
    """A discard's record is its position, this, its offset and its allocation's handle."""
    return struct.pack(f"<{2 + 2 * len(shape)}q", itemsize, len(shape), *shape, *strides)


def _encode_view(view: View) -> bytes:
    place = struct.pack("<qQ", view.start.offset, view.start.allocation.handle)
    view.encoded = encode_layout(view.shape, view.strides, view.dtype.itemsize) + place
    return view.encoded


class Pending:
    """A batch of commands. *Numbers* count from a queue's first command, and *positions* from the batch's."""

    __slots__ = ("commands", "discards", "first", "orderings", "switches")

    def __init__(self, first: int = 0) -> None:
        self.first = first
        """The number of the first command, and so how many have been submitted."""
        self.commands: list[Command] = []
        self.discards: list[tuple[int, View]] = []
        """Each with the position of the command after it."""
        self.orderings: list[tuple[int, int]] = []
        self.switches: list[int] = []
        """Fusion is on at first, and goes off or on again in front of the commands at these positions."""

    def tape(self, start: int, stop: int, horizon: int) -> bytes:
        """Return the records of a stretch and of what follows it up to `horizon`, and then those of their discards."""
        records = list(map(_record_of, self.commands[start:horizon]))
        for position, view in self.discards:
            if start < position <= stop or stop < position < horizon:
                records += _encode_position(position - start), view.encoded or _encode_view(view)
        return b"".join(records)

    def last_uses(self) -> dict[Allocation, int]:
        """Return the position of the last command that names each allocation."""
        return {each: position for position, command in enumerate(self.commands) for each in command.allocations}

    def repeated(self, times: int) -> Pending:
        every = Pending()
        for start in range(0, times * len(self.commands), len(self.commands)):
            every.commands += self.commands
            every.discards += [(start + position, view) for position, view in self.discards]
            every.orderings += [(start + before, start + after) for before, after in self.orderings]
        return every

    def rest(self, count: int) -> Pending:
        """Return what is left once the first `count` commands have been submitted."""
        rest = Pending(self.first + count)
        if count < len(self.commands):
            rest.commands = self.commands[count:]
            rest.discards = [(position - count, view) for position, view in self.discards if position > count]
            rest.orderings = [(before - count, after - count) for before, after in self.orderings if before >= count]
        return rest
