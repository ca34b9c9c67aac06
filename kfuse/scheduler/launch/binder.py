"""From a call's arguments to a command: the checked way, which leaves a table for `repeat` to take later calls."""

from __future__ import annotations

import enum
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kfuse.scheduler.launch.commands import Arguments, Command, LaunchConfig, Signature, lets_escape
from kfuse.scheduler.launch.launcher import MOST_CONFIGS, WORD, Launcher
from kfuse.scheduler.memory.allocation import Owner

Nesting = tuple[type[tuple[Any, ...]], tuple["Nesting", ...]] | None
"""The class of a tuple and the nesting of its items, or None for anything else: a *leaf*."""

_MOST_BINDERS = 16
_ROW = struct.Struct("2P4I")


class Role(enum.IntEnum):
    """How a value gets into a record. A number that is unusual for its role goes through its slot's function."""

    ITEMS, SETTING, REAL, SIGNED, UNSIGNED, BYTES, POINTER, ARRAY, VARIABLE, END = range(10)


def take_apart(value: Any, leaves: list[Any]) -> Nesting:
    """Add what nested tuples hold to `leaves`, where a recording can see the arrays and `Param`s among them."""
    if isinstance(value, tuple):
        return type(value), tuple([take_apart(item, leaves) for item in value])
    leaves.append(value)
    return None


def put_together(nesting: Nesting, leaves: Iterator[Any]) -> Any:
    """Undo `take_apart`."""
    if nesting is None:
        return next(leaves)
    kind, items = nesting
    return tuple.__new__(kind, [put_together(item, leaves) for item in items])


class Slot(NamedTuple):
    """Where a leaf goes in the arguments, and how another leaf of its class gets there."""

    offset: int
    size: int
    role: Role = Role.END
    """`END` if its class does not tell."""
    function: Callable[[Any], Any] | None = None
    """Returns a number's bytes, or an `ARRAY`'s bytes and allocation, or raises `ValueError`."""
    address: int = 0
    """Where in the slot an array's address stands."""

    @property
    def convert(self) -> Callable[[Any], bytes] | None:
        return self.function if self.role <= Role.BYTES else None


class Layout(NamedTuple):
    """One call, laid out for its kernel."""

    arguments: Arguments
    slots: list[Slot]
    """One for each leaf. A further one takes the launch's shared bytes."""
    binders: list[Binder]
    """What later calls try."""


class _Configs(dict[tuple[Any, ...], LaunchConfig]):
    """One binder's launch configurations, by their grid, block and shared bytes as those were spelled."""

    def __init__(self, launcher: Launcher, signature: Signature) -> None:
        self._launcher, self._signature = launcher, signature

    def __missing__(self, shape: tuple[Any, ...]) -> LaunchConfig:
        if (config := LaunchConfig.of(self._launcher, self._signature, *shape)) is None:
            raise ValueError("an empty grid has no command")
        if len(self) >= MOST_CONFIGS:  # a cachetools cache would be a fifth of a launch
            self.clear()
        return self.setdefault(shape, config)


class Binder(NamedTuple):
    """The table for calls that are spelled alike."""

    table: bytes
    named: list[object]
    """The objects whose addresses the table holds."""
    takes: object
    """Equal for binders that take the same calls."""


@dataclass(frozen=True)
class LaunchBuilder:
    """The checked way to a launch's command, as `Scheduler.submit` takes it. It leaves a binder for the next call."""

    lay_out: Callable[[Owner, Any, Sequence[Any], Any], Layout]
    """Takes a scheduler, a kernel, its arguments and the shared bytes, and says what is wrong with them."""
    nesting: Nesting

    def layout(self, owner: Owner, kernel: Any, grid: Any, block: Any, shared_bytes: Any, *leaves: Any) -> Layout:
        return self.lay_out(owner, kernel, put_together(self.nesting, iter(leaves)), shared_bytes)

    def __call__(self, owner: Owner, kernel: Any, grid: Any, block: Any, shared: Any, *leaves: Any) -> list[Command]:
        given = put_together(self.nesting, iter(leaves))
        arguments, slots, binders = self.lay_out(owner, kernel, given, shared)
        commands = arguments.commands(grid, block, shared)
        if commands and all(map(_is_constant, (grid, block, shared))) and _can_bind(commands[0], slots, leaves):
            binder = _binder_for(commands[0].config, slots, (grid, block, shared, given))
            if all(each.takes != binder.takes for each in binders):
                binders[:] = [binder, *binders[: _MOST_BINDERS - 1]]
        return commands


def _binder_for(config: LaunchConfig, slots: list[Slot], call: tuple[Any, ...]) -> Binder:
    launcher, signature, left = config.launcher, config.signature, iter(slots)
    handles = dict(signature.places)

    def rows_of(value: Any) -> Iterator[tuple[Any, ...]]:
        if isinstance(value, tuple):
            yield type(value), None, Role.ITEMS, 0, len(value), 0
            yield from (row for item in value for row in rows_of(item))
        else:
            offset, size, role, function, address = next(left, Slot(0, 0, Role.SETTING))
            yield type(value), function, role, WORD + offset, size, handles.get(WORD + offset + address, 0)

    rows = [row for value in reversed(call) for row in rows_of(value)]
    takes = signature, [(kind, role is Role.ARRAY and function, size) for kind, function, role, _, size, _ in rows]
    for offset, variable in launcher.addresses.items():
        rows.append((None, variable.allocation, Role.VARIABLE, 0, 0, handles[WORD + offset]))
    rows.append((None, None, Role.END, 0, 0, 0))
    head = struct.pack("PQ", id(configs := _Configs(launcher, signature)), signature.record_bytes)
    table = head + b"".join(_ROW.pack(id(kind), id(function), *rest) for kind, function, *rest in rows)
    return Binder(table, [configs, rows], takes)


def _can_bind(command: Command, slots: list[Slot], leaves: Sequence[Any]) -> bool:
    """Whether any leaves of the same classes give the same signature, and need nothing done for them."""
    launcher, signature = command.config.launcher, command.config.signature
    nulls = {slot.offset for slot, leaf in zip(slots, leaves, strict=False) if leaf is None}
    return (
        all(slot.role is not Role.END for slot in slots)
        and not (signature.may_roam or signature.guessed or len(command.allocations) > len(signature.addresses))
        and not any(lets_escape(launcher, k) for k in signature.addresses)
        and all(launcher.fields[k][0] in nulls for k in signature.nulls)
    )


def _is_constant(extents: object) -> bool:
    """Whether a grid or a block cannot change after the call, as one of the user's own class might."""
    return all(isinstance(each, int | np.integer) for each in (extents if isinstance(extents, tuple) else [extents]))
