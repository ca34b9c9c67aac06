"""A group's own numbers for its buffers, so that launches which differ only in their arrays are planned once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from kfuse.fusion.accesses import BufferAccess
from kfuse.fusion.launch import Address, Buffer, Launch


@dataclass(frozen=True, eq=False)
class Numbering:
    """Numbers some of a batch's buffers in the order in which they were met. No proof depends on the numbers."""

    buffers: tuple[Buffer, ...] = ()
    own: dict[Buffer, Buffer] = field(default_factory=dict)
    """What the group calls each of them."""

    def including(self, launches: Iterable[Launch]) -> Numbering:
        met = (value.buffer for launch in launches for value in launch.inputs if isinstance(value, Address))
        own = self.own.copy()
        for buffer in met:
            own.setdefault(buffer, Buffer(len(own), buffer.exposed))
        return Numbering(tuple(own), own)

    def renumber(self, launch: Launch) -> Launch:
        inputs = (
            Address(self.own[each.buffer], each.offset) if isinstance(each, Address) else each for each in launch.inputs
        )
        return launch._replace(inputs=tuple(inputs))

    def in_batch(self, buffer: Buffer) -> Buffer:
        return self.buffers[buffer.number]

    def access_in_batch(self, access: BufferAccess) -> BufferAccess:
        return replace(access, buffer=self.in_batch(access.buffer)) if access.buffer else access


NO_BUFFERS = Numbering()


def renumbered(launch: Launch) -> Launch:
    """Return a launch as a group of its own would have it."""
    return NO_BUFFERS.including([launch]).renumber(launch)
