"""What `queue.record()` writes down, and the commands that it stands for under given values of its `Param`s."""

import array
import bisect
import ctypes
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from kfuse.errors import LaunchError
from kfuse.executor.library import AllocationState
from kfuse.scheduler.array import Array, view_of
from kfuse.scheduler.event import Event, RecordedEvent
from kfuse.scheduler.graphs.param import Param, defaults
from kfuse.scheduler.launch.binder import LaunchBuilder
from kfuse.scheduler.launch.commands import Command, allocations_of
from kfuse.scheduler.launch.launcher import WORD
from kfuse.scheduler.launch.pending import Pending
from kfuse.scheduler.memory.allocation import Allocation, Owner
from kfuse.scheduler.memory.views import View

MOST_RECORDED = 1_000_000
_BUFFERS = (array.array, bytearray, ctypes.Array, memoryview)
_LAUNCH_SETTINGS = 4  # the kernel, the grid, the block and the shared bytes come before a kernel's own arguments


Build = Callable[..., list[Command]]
"""Takes a scheduler and a call's arguments, checks them, and returns the commands that do it."""


class Capture(Protocol):
    """Collects another library's work while a graph is recorded."""

    def drain(self) -> None:
        """Add to the recording what has been done since the last call."""

    def close(self, error: BaseException | None) -> None:
        """End, whatever happens. `error` is what the block raised."""


class Patch(NamedTuple):
    """The bytes that one use of a `Param` has on a tape."""

    start: int
    stop: int
    convert: Callable[[Any], bytes]
    steers: bool
    """Whether they may decide which bytes of the arrays are touched."""


class _Call(NamedTuple):
    """A call with `Param`s, which is made again whenever one of them is replaced."""

    build: Build
    arguments: Sequence[Any]
    names: frozenset[str]
    patches: list[tuple[str, Patch | None]]
    """For each use of a `Param`: its place in the record, if that is all that a new value changes."""


class _Entry(NamedTuple):
    commands: list[Command]
    call: _Call | None
    after: list[int]
    fuses: bool


class Recording:
    """The calls and discards of one graph, in order."""

    def __init__(self, scheduler: Owner, *, fuses: bool) -> None:
        self.scheduler, self.fuses, self.identity = scheduler, fuses, object()
        self.params: dict[str, Param] = {}
        self.allocations: set[Allocation] = set()
        self.capture: Capture | None = None
        self.keepers: list[object] = []
        """What other libraries' captured work needs."""
        self.finders: set[Callable[[int], int]] = set()
        """Return the current streams of the libraries whose arrays it uses."""
        self._own_graphs: dict[AllocationState, int] = {}
        """1 for each allocation, but 0 where a `Param` steers, so that no one replay shows what the next will read."""
        self._outer_regions = list(scheduler.regions)
        self._entries: list[_Entry] = []
        self._discards: list[tuple[int, View, str]] = []
        """Each with the number of calls before it, and the name of its `Param` if it has one."""
        weakref.finalize(self, _let_go, self.allocations).atexit = False

    def add(self, commands: list[Command], build: Build, arguments: Sequence[Any], after: list[int]) -> Event:
        self.catch_up()
        self.require_room(1)
        names = self._declare(arguments)
        self._hold(_allocations_in(arguments))  # an empty grid gives no command, until a Param changes it
        call = None
        if names:
            patches, steers = self._uses_of_params(build, arguments, commands)
            call = _Call(build, list(map(_frozen, arguments)), names, patches)
            self._own_graphs |= {each.state: 0 for each in _allocations_in(arguments) if steers}
        return self._append(_Entry(commands, call, after, self._fuses_now()))

    def add_captured(self, commands: list[Command]) -> None:
        self.require_room(1)
        self._append(_Entry(commands, None, [], self._fuses_now()))

    def catch_up(self) -> None:
        if self.capture is not None:
            self.capture.drain()

    def discard(self, views: Sequence[View], given: Sequence[object]) -> None:
        self.catch_up()
        self.require_room(len(views))
        self._declare(given)
        for view, spelling in zip(views, given, strict=True):
            self._discards.append((len(self._entries), view, spelling.name if isinstance(spelling, Param) else ""))

    def splice(self, other: Pending) -> None:
        """Add one replay of another graph. What that did not fuse stays unfused."""
        self.require_room(len(other.commands) + len(other.discards))
        start = len(self._entries)
        after: dict[int, list[int]] = {}
        for earlier, later in other.orderings:
            after.setdefault(later, []).append(start + earlier)
        for position, command in enumerate(other.commands):
            fuses = self.fuses and bisect.bisect(other.switches, position) % 2 == 0
            self._append(_Entry([command], None, after.get(position, []), fuses))
        self._discards += [(start + position, view, "") for position, view in other.discards]

    def event_for_all(self, start: int) -> Event:
        """Return an event that stands for all that was recorded since there were `start` calls."""
        return self._append(_Entry([], None, list(range(start, self.length)), self.fuses))

    @property
    def length(self) -> int:
        return len(self._entries)

    def fate(self, allocation: AllocationState) -> int:
        """Return what may happen to an allocation after a replay, other than in one with the same footprints."""
        return allocation.fate(self._own_graphs.get(allocation, 0))

    def check(self, values: Mapping[str, Any]) -> None:
        """Refuse what the calls themselves would not notice."""
        resizes = any(isinstance(each, int | np.integer | tuple) for each in values.values())
        for name, value in values.items():
            if name not in self.params:
                known = f"it has {', '.join(map(repr, self.params))}" if self.params else "it has none"
                raise LaunchError(f"the graph has no Param {name!r}; {known}")
            default = self.params[name].default
            if not isinstance(default, Array) or not isinstance(value, Array):
                continue
            if value.dtype != default.dtype or (value.shape != default.shape and not resizes):
                sides = (f"{side.dtype} of shape {side.shape}" for side in (default, value))
                raise LaunchError("the Param {!r} was recorded with {}, and cannot take {}".format(name, *sides))

    def bind(self, values: Mapping[str, Any]) -> Pending:
        pending, starts, fuses = Pending(), [0], True
        for commands, call, after, entry_fuses in self._entries:
            if call is not None and not call.names.isdisjoint(values):
                commands = self._repeat(call, values)
            if commands and entry_fuses != fuses:
                pending.switches.append(starts[-1])
                fuses = entry_fuses
            if commands and after:
                pending.orderings += [(position, starts[-1]) for position in self._positions(after, starts)]
            pending.commands += commands
            starts.append(len(pending.commands))
        for count, view, name in self._discards:
            if values.get(name, view) is not None:
                pending.discards.append((starts[count], view_of(values[name], repr(name)) if name in values else view))
        return pending

    def patches(self) -> dict[str, list[Patch]]:
        """Return the places on the default tape of those `Param`s that are only ever passed as a kernel's numbers."""
        patches: dict[str, list[Patch]] = {name: [] for name in self.params}
        others, start = {name for _, _, name in self._discards}, 0
        for commands, call, _, _ in self._entries:
            for name, patch in call.patches if call else ():
                if patch is None:
                    others.add(name)
                else:
                    patches[name].append(patch._replace(start=start + patch.start, stop=start + patch.stop))
            start += sum(len(command.record) for command in commands)
        return {name: each for name, each in patches.items() if name not in others}

    def try_out(self, values: Mapping[str, Any]) -> None:
        """Raise what binding these values would."""
        self.check(values)
        for call in (entry.call for entry in self._entries if entry.call and not entry.call.names.isdisjoint(values)):
            self._repeat(call, values)

    def require_room(self, calls: int) -> None:
        if len(self._entries) + len(self._discards) + calls > MOST_RECORDED:
            advice = "record one step, and repeat it with graph.replay(n)"
            raise LaunchError(f"a graph holds at most {MOST_RECORDED:,} launches and discards: {advice}")

    def _fuses_now(self) -> bool:
        inner = [region for region in self.scheduler.regions if region not in self._outer_regions]
        return not inner[-1].why_unfused if inner else self.fuses

    def _uses_of_params(
        self, build: Build, arguments: Sequence[Any], commands: list[Command]
    ) -> tuple[list[tuple[str, Patch | None]], bool]:
        """Return a call's patches, and whether its footprint depends on a `Param`. A copy's or a fill's does not."""
        params = [(k, each.name) for k, each in enumerate(arguments, -_LAUNCH_SETTINGS) if isinstance(each, Param)]
        if not isinstance(build, LaunchBuilder) or not commands or params[0][0] < 0:
            return [(name, None) for _, name in params], isinstance(build, LaunchBuilder)
        slots, launcher = build.layout(self.scheduler, *defaults(arguments)).slots, commands[0].config.launcher
        steering = launcher.traits.index_inputs | launcher.traits.tested_pointers
        patches: list[tuple[str, Patch | None]] = []
        any_steers = False
        for k, name in params:
            slot, patch = slots[k], None
            inputs, start = launcher.inputs_in(slot.offset, slot.size), WORD + slot.offset
            any_steers |= (steers := not steering.isdisjoint(inputs))
            if slot.convert and launcher.pointers.isdisjoint(inputs):
                patch = Patch(start, start + slot.size, slot.convert, steers)
            patches.append((name, patch))
        return patches, any_steers

    def _append(self, entry: _Entry) -> Event:
        self._hold(set(allocations_of(entry.commands)))
        self._entries.append(entry)
        return RecordedEvent(self.scheduler, len(self._entries) - 1, self.identity)

    def _hold(self, allocations: set[Allocation]) -> None:
        for allocation in allocations - self.allocations:
            allocation.hold()
            self.allocations.add(allocation)
            self._own_graphs[allocation.state] = 1

    def _positions(self, entries: list[int], starts: list[int]) -> Iterator[int]:
        """Yield the commands of some calls. A call without any stands for those that it came after."""
        for k in entries:
            yield from range(starts[k], starts[k + 1]) or self._positions(self._entries[k].after, starts)

    def _repeat(self, call: _Call, values: Mapping[str, Any]) -> list[Command]:
        arguments = [values.get(each.name, each.default) if type(each) is Param else each for each in call.arguments]
        try:
            commands = call.build(self.scheduler, *arguments)
            self.scheduler.require_device(allocations_of(commands))
        except LaunchError as error:
            names = ", ".join(map(repr, sorted(call.names.intersection(values))))
            raise LaunchError(f"with the value given for the Param {names}, {error}") from None
        return commands

    def _declare(self, arguments: Sequence[object]) -> frozenset[str]:
        known, params = dict(self.params), [each for each in arguments if isinstance(each, Param)]
        for param in params:
            if not _is_same(known.setdefault(param.name, param).default, param.default):
                raise LaunchError(f"the graph has a Param {param.name!r} already, with another default: rename one")
        self.params = known
        return frozenset(param.name for param in params)


def _allocations_in(arguments: Sequence[Any]) -> set[Allocation]:
    return {each._view.start.allocation for each in arguments if isinstance(each, Array)}


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Array) and isinstance(other, Array):  # another library's array is wrapped anew each time
        return one._view == other._view
    return one is other or (np.isscalar(one) and type(one) is type(other) and bool(one == other))


def _frozen(argument: Any) -> Any:
    """Return an argument as it is now. A recording is no reason to think that the user can still read an array."""
    if isinstance(argument, Array):
        return Array(argument._view, claim=None)
    if isinstance(argument, Param):  # its default array stays readable, through the Param
        return argument if isinstance(argument.default, Array) else Param(argument.name, _frozen(argument.default))
    if isinstance(argument, list | tuple):
        return (list if isinstance(argument, list) else tuple)(map(_frozen, argument))
    if isinstance(argument, ctypes.Structure):
        return type(argument).from_buffer_copy(argument)
    if isinstance(argument, np.generic):  # a record may be a view of an array
        return argument.copy()
    is_host_array = hasattr(argument, "__array__") or isinstance(argument, _BUFFERS)
    return np.asarray(argument).copy() if is_host_array else argument


def _let_go(allocations: Collection[Allocation]) -> None:
    for allocation in allocations:
        allocation.state.graphs -= 1
