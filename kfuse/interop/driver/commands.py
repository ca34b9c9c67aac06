"""Makes commands of the forwarder's entries, and cuts them into stretches as a queue would."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import NamedTuple, cast

import numpy as np

from kfuse.errors import LaunchError
from kfuse.executor.library import AllocationState
from kfuse.interop.driver.device import RemoteDevice
from kfuse.interop.driver.kernels import NativeKernel
from kfuse.interop.driver.memory import Memory
from kfuse.interop.driver.messages import COPY, FILL, FREE, WORD, Entry, Reach, words
from kfuse.scheduler.launch import transfers
from kfuse.scheduler.launch.commands import Arguments, Command
from kfuse.scheduler.memory.allocation import Owner
from kfuse.scheduler.memory.views import View
from kfuse.scheduler.plans.keys import Part, parts_of
from kfuse.scheduler.plans.trace import Trace


class Seen(NamedTuple):
    """An entry, with the allocations that there were when it was shown."""

    entry: Entry
    memory: Memory
    position: int = 0
    """Among all of the program's launches."""
    follows_a_wait: bool = False
    line: str = ""
    """The user's file and line that made it, if they are known."""

    @property
    def is_a_free(self) -> bool:
        return self.entry.shape.kernel == FREE


class Held(NamedTuple):
    """An entry that the forwarder may hold."""

    seen: Seen
    work: Command | View
    """A free is the view that it discards."""
    is_visible: bool = False
    takes_arrays: bool = False
    """Then none of its pointers is meant for a neighbour."""

    @property
    def size(self) -> int:
        """Of its arguments, which have the addresses of variables only once its kernel is described."""
        if isinstance(self.work, View) or self.seen.entry.shape.kernel in (FILL, COPY):
            return len(self.seen.entry.arguments)
        return self.work.config.launcher.argument_bytes


class Piece(NamedTuple):
    """A stretch, with the entries from its start to its horizon."""

    part: Part
    entries: list[Held]
    length: int
    """How many of them it runs."""

    @property
    def position(self) -> int:
        return self.entries[0].seen.position

    @property
    def is_in_a_loop(self) -> bool:
        """Whether the same step follows it, or more of a long sequence without steps."""
        key, stretch = self.part.key, self.part.stretch
        return stretch.stop < stretch.horizon and (stretch.is_irregular or key.configs[key.length] is key.configs[0])

    @property
    def launches(self) -> list[Seen]:
        return [held.seen for held in self.entries if not held.seen.is_a_free]


class Translator:
    """Makes commands of one context's entries. `defers_all` is as in `Settings`."""

    def __init__(self, number: int, device: RemoteDevice, kernels: Mapping[int, NativeKernel], defers_all: bool):
        self._number, self._kernels, self._defers_all = number, kernels, defers_all
        self._owner = cast(Owner, SimpleNamespace(device=device))  # a transfer needs no more of it

    def runs_in(self, entries: Iterable[Seen]) -> Iterator[list[Held]]:
        """Yield what lies before, between and after the entries that cannot be held."""
        launches = [(seen, self._launch(seen)) for seen in entries]
        wide = {each for _, held in launches if held for each in _arrays_of_double_words(held)}
        run: list[Held] = []
        for seen, launch in launches:
            if held := launch if seen.entry.shape.kernel in self._kernels else self._transfer(seen, wide):
                run.append(held)
            else:
                yield run
                run = []
        yield run

    def _transfer(self, seen: Seen, wide: Collection[AllocationState]) -> Held | None:
        """A copy fuses best if its threads take the same elements as the kernels' do."""
        target, source = (seen.memory.pointer_at(seen.entry.word_at(at)) for at in (0, WORD))
        kind, (low, high, height), (target_pitch, source_pitch, value), element = seen.entry.shape
        if target is None or (kind == COPY and source is None):
            return None
        if kind == FREE:
            return Held(seen, View(target, (target.allocation.state.size - target.offset,), (1,), np.dtype("u1")))
        width = low | high << 32
        usual = 8 if any(each and each.allocation.state in wide for each in (target, source)) else 4
        word = math.gcd(usual, width, target_pitch, source_pitch, target.offset, source.offset if source else 0)
        shape, of = (height, width // word), np.dtype(f"u{word}")
        written = View(target, shape, (target_pitch, word), of)
        if source:
            return Held(seen, transfers.copy(self._owner, written, View(source, shape, (source_pitch, word), of))[0])
        pattern = int.from_bytes(value.to_bytes(element, "little") * (word // element), "little")
        return Held(seen, transfers.fill(self._owner, written, pattern)[0])

    def _launch(self, seen: Seen) -> Held | None:
        (shape, data, *_), memory, kernel = seen.entry, seen.memory, self._kernels.get(seen.entry.shape.kernel)
        if kernel is None or (launcher := kernel.launcher) is None or kernel.reach & Reach.OPAQUE:
            return None
        for offset, variable in launcher.variables.items():
            address = memory.variables.get((self._number, kernel.module.number, variable.name))
            data += words(address) if address and len(data) == offset else b""
        if len(data) != launcher.argument_bytes:
            return None
        is_visible, entry = bool(kernel.reach & Reach.PRINTS), Entry(shape, data)
        for offset, is_written in kernel.pointers:
            if address := entry.word_at(offset):
                found = memory.find(address)
                if found is None or (found.is_shared and is_written and not self._defers_all):
                    return None
                is_visible |= found.is_shared
        arguments = Arguments(launcher)
        arguments.put(0, data)
        arguments.resolve(launcher.pointers, memory.pointer_at, guess=True)  # it may be meant for the neighbour
        try:
            commands = arguments.commands(shape.grid, shape.block, shape.shared_bytes)
        except LaunchError:
            return None
        return Held(seen, commands[0], is_visible, kernel.takes_arrays) if commands else None


def _arrays_of_double_words(launch: Held) -> Iterator[AllocationState]:
    assert isinstance(launch.work, Command)
    config, _, allocations = launch.work
    pairs = zip(config.signature.addresses, allocations, strict=False)
    return (allocation.state for index, allocation in pairs if index in config.launcher.traits.double_words)


def pieces_of(run: list[Held]) -> list[Piece]:
    """A free belongs to the piece before it, and to none if it comes first."""
    trace, places = Trace(), []
    for place, held in enumerate(run):
        if isinstance(held.work, View):
            trace.discard(len(trace), held.work)
        else:
            trace.add(held.work)
            places.append(place)
    places.append(len(run))
    pieces = []
    for part in parts_of(trace):
        start, stop, horizon, _ = part.stretch
        end = max(places[stop], places[horizon - 1] + 1)
        pieces.append(Piece(_without_idle_discards(part), run[places[start] : end], places[stop] - places[start]))
    return pieces


def _without_idle_discards(part: Part) -> Part:
    """Drop from the key the frees of buffers that no launch writes, since they make no difference to the plan."""
    key = part.key
    inputs = ((config.launcher.traits, k) for config in key.configs for k in config.signature.addresses)
    pairs = zip(inputs, key.buffers, strict=True)
    written = {buffer for (traits, k), buffer in pairs if traits.roams or k in traits.written}
    return part._replace(key=key._replace(discards=tuple(each for each in key.discards if each[1] in written)))
