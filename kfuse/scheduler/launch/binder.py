"""From a call's arguments to a command: the checked way, and the quick way for later calls with the same types."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kfuse.errors import LaunchError
from kfuse.scheduler.launch.commands import Arguments, Command, LaunchConfig, Signature, layout_of, lets_escape
from kfuse.scheduler.launch.launcher import MOST_CONFIGS, WORD, Launcher
from kfuse.scheduler.memory.allocation import Allocation, Owner

Nesting = tuple[type[tuple[Any, ...]], tuple["Nesting", ...]] | None
"""The class of a tuple and the nesting of its items, or None for anything else: a *leaf*."""

_UNUSUAL = (AttributeError, TypeError, ValueError, OverflowError, struct.error, LaunchError)
_new = tuple.__new__  # a named tuple's own constructor would be a tenth of a launch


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
    convert: Callable[[Any], Any] | None = None
    """Returns a number's bytes, or raises `ValueError`."""
    code: str = ""
    """The `struct` code that gives the same bytes or fails, if there is one."""
    read: Callable[[Any], tuple[Any, Allocation]] | None = None
    """Returns what `code` packs for an array, and its allocation."""
    address: int = 0
    """Where in the slot an array's address stands."""


class Layout(NamedTuple):
    """One call, laid out for its kernel."""

    arguments: Arguments
    slots: list[Slot]
    """One for each leaf. A further one takes the launch's shared bytes."""
    binders: dict[Any, Any]
    """Where later calls look, by the classes of their grid, their block and their arguments."""


class Binder:
    """Makes the commands of calls that are spelled alike, from a table. It declines whatever needs a second look."""

    def __init__(self, launcher: Launcher, signature: Signature, slots: list[Slot], leaves: int) -> None:
        self.takes, self._launcher, self._signature = _what_it_takes(signature, slots), launcher, signature
        self.otherwise: Binder | None = None
        """The next for the same classes. Numba compiles a kernel for each dtype and rank."""
        addresses = {launcher.fields[k][0] for k in signature.addresses}
        numbered = list(enumerate(slots))
        self._arrays = [(k, each.read, each.offset + each.address in addresses) for k, each in numbered if each.read]
        self._converted = [(k, each.convert) for k, each in numbered if each.convert and not each.code]
        self._variables = [pointer.allocation for pointer in launcher.variables.values()]
        self._takes_shared_bytes = len(slots) > leaves
        fields = [(0, WORD, "Q"), *((WORD + each.offset, each.size, each.code or f"{each.size}s") for each in slots)]
        layout = layout_of(fields, WORD + launcher.argument_bytes) + f"{len(signature.addresses)}Q"
        self._pack = struct.Struct(layout).pack
        self._configs: dict[tuple[Any, ...], LaunchConfig] = {}
        """By their grid, block and shared bytes as those were spelled."""

    def bind(self, owner: Owner, grid: Any, block: Any, shared_bytes: Any, leaves: Sequence[Any]) -> Command | None:
        """Return None, having done nothing, unless `owner` used the arrays last and the numbers fit."""
        values, allocations = list(leaves), []
        try:
            for k, read, is_used in self._arrays:
                values[k], allocation = read(values[k])
                if is_used:
                    allocations.append(allocation)
            for k, convert in self._converted:
                values[k] = convert(values[k])
            if self._takes_shared_bytes:
                values.append(shared_bytes)
            allocations += self._variables
            for allocation in allocations:
                if allocation.owner is not owner:
                    return None
                values.append(allocation.handle)
            config = self._configs.get((grid, block, shared_bytes)) or self._configure(grid, block, shared_bytes)
            return _new(Command, (config, self._pack(id(config), *values), allocations))
        except _UNUSUAL:
            return self.otherwise.bind(owner, grid, block, shared_bytes, leaves) if self.otherwise else None

    def _configure(self, *shape: Any) -> LaunchConfig:
        if (config := LaunchConfig.of(self._launcher, self._signature, *shape)) is None:
            raise ValueError("an empty grid has no command")
        if all(map(_is_constant, shape)):
            if len(self._configs) >= MOST_CONFIGS:  # a cachetools cache would be a fifth of a launch
                self._configs.clear()
            self._configs[shape] = config
        return config


class _Unnester:
    """Stands in the place of a binder for calls with tuples, whose classes say nothing of what they hold."""

    def __init__(self) -> None:
        self.binders: dict[tuple[Any, ...], Binder] = {}

    def bind(self, owner: Owner, grid: Any, block: Any, shared_bytes: Any, arguments: Sequence[Any]) -> Command | None:
        leaves: list[Any] = []
        binder = self.binders.get((take_apart(tuple(arguments), leaves), *map(type, leaves)))
        return binder.bind(owner, grid, block, shared_bytes, leaves) if binder else None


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
        if commands and _is_constant(grid) and _is_constant(block) and _can_bind(commands[0], slots, leaves):
            key: tuple[Any, ...] = (type(grid), type(block), *map(type, given))
            if any(isinstance(each, tuple) for each in given):
                binders, key = binders.setdefault(key, _Unnester()).binders, (self.nesting, *map(type, leaves))
            _add_binder(binders, key, commands[0].config, slots, len(leaves))
        return commands


def _add_binder(binders: dict[Any, Any], key: object, config: LaunchConfig, slots: list[Slot], leaves: int) -> None:
    known = binders.get(key)
    while known is not None and known.takes != _what_it_takes(config.signature, slots):
        known = known.otherwise
    if known is None:
        binder = Binder(config.launcher, config.signature, slots, leaves)
        binder.otherwise, binders[key] = binders.get(key), binder


def _what_it_takes(signature: Signature, slots: list[Slot]) -> object:
    return signature, [slot.read for slot in slots]


def _can_bind(command: Command, slots: list[Slot], leaves: Sequence[Any]) -> bool:
    """Whether any leaves of the same classes give the same signature, and need nothing done for them."""
    launcher, signature = command.config.launcher, command.config.signature
    nulls = {slot.offset for slot, leaf in zip(slots, leaves, strict=False) if leaf is None}
    return (
        all(slot.convert or slot.read for slot in slots)
        and not (signature.may_roam or signature.guessed or len(command.allocations) > len(signature.addresses))
        and not any(lets_escape(launcher, k) for k in signature.addresses)
        and all(launcher.fields[k][0] in nulls for k in signature.nulls)
    )


def _is_constant(extents: object) -> bool:
    """Whether a grid or a block cannot change after the call, as one of the user's own class might."""
    return all(isinstance(each, int | np.integer) for each in (extents if isinstance(extents, tuple) else [extents]))
