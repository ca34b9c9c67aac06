"""Commands, and those that have been recorded and not yet submitted.

These are plain tuples and lists, since a launch has about two microseconds to get here.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Final, Protocol

from kfuse.scheduler.memory import Allocation, Pointer, View

if TYPE_CHECKING:
    from kfuse.scheduler.launcher import Shape

Value = Pointer | bytes


class Fields(Protocol):
    """An argument's bytes, of which some may be addresses."""

    def __getitem__(self, place: slice, /) -> Value: ...


ADDRESS: Final = True
Facts = tuple[bytes | bool | None, ...]
"""What a proof may use of each input: that it is an `ADDRESS`, the bytes of an index or a null pointer, or nothing."""

Command = tuple["Shape", Facts, tuple[Pointer, ...], tuple[Value, ...]]
"""A launch: its shape, its facts, those of its inputs that are addresses, and all of its inputs."""


def allocations_of(commands: Iterable[Command]) -> Iterator[Allocation]:
    return (pointer.allocation for _, _, pointers, _ in commands for pointer in pointers)


class Pending:
    __slots__ = ("commands", "discards", "orderings", "switches")

    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.discards: list[tuple[int, View]] = []
        """Each with the number of commands before it."""
        self.orderings: list[tuple[int, int]] = []
        self.switches: list[int] = []
        """Fusion is on at first, and goes off or on again in front of the commands at these positions."""

    def located(self) -> Pending:
        """Return the same, with each merged allocation replaced by the one that it is part of."""
        located = Pending()
        located.commands = [
            (shape, facts, tuple(map(Pointer.located, own)), values) for shape, facts, own, values in self.commands
        ]
        located.discards = [(position, replace(view, start=view.start.located())) for position, view in self.discards]
        located.orderings, located.switches = self.orderings, self.switches
        return located

    def rest(self, start: int) -> Pending:
        """Return what is left once the first `start` commands have been submitted."""
        rest = Pending()
        if start < len(self.commands):
            rest.commands = self.commands[start:]
            rest.discards = [(position - start, view) for position, view in self.discards if position > start]
            rest.orderings = [(before - start, after - start) for before, after in self.orderings if before >= start]
        return rest
