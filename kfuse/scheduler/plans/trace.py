"""Commands reduced to what a plan may rely on. A trace keeps no memory alive, so it can outlast what it describes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kfuse.executor.library import AllocationState
from kfuse.scheduler.launch.commands import Command, LaunchConfig
from kfuse.scheduler.launch.pending import Pending
from kfuse.scheduler.memory.views import View

Fact = bytes | int | None
"""An index's bytes, or a limit that it is a natural number below, or None if it is taken as unknown."""
Facts = tuple[Fact, ...]
Location = tuple[AllocationState, int]
"""The allocation and the offset of an address."""


class Discarded(NamedTuple):
    position: int
    allocation: AllocationState
    offset: int
    layout: tuple[tuple[int, ...], tuple[int, ...], int]
    """The view's shape, strides and item size."""


class Trace:
    """A batch as in `Pending`, with a column for each part of a command."""

    def __init__(self) -> None:
        self.configs: list[LaunchConfig] = []
        self.facts: list[Facts] = []
        self.pointers: list[tuple[Location, ...]] = []
        self.discards: list[Discarded] = []
        self.orderings: list[tuple[int, int]] = []
        self.switches: list[int] = []

    @classmethod
    def of(cls, pending: Pending) -> Trace:
        trace = cls()
        for command in pending.commands:
            trace.add(command)
        for position, view in pending.discards:
            trace.discard(position, view)
        trace.orderings, trace.switches = list(pending.orderings), pending.switches
        return trace

    def __len__(self) -> int:
        return len(self.configs)

    def add(self, command: Command) -> None:
        config, record, allocations = command
        signature, states = config.signature, [each.state for each in allocations]
        self.facts.append(signature.read_facts(record))
        self.pointers.append(tuple(zip(states, signature.read_offsets(record), strict=False)))
        self.configs.append(config)

    def strike_as_in(self, configs: Sequence[LaunchConfig], facts: Sequence[Facts]) -> None:
        """Make unknown what is so in a stretch, for as long as the trace goes on with its loop."""
        for position, (config, known) in enumerate(zip(configs, facts, strict=True)):
            if position == len(self) or self.configs[position] is not config:
                break
            self.facts[position] = tuple(map(_as_vague, known, self.facts[position]))

    def discard(self, position: int, view: View) -> None:
        layout = view.shape, view.strides, view.dtype.itemsize
        self.discards.append(Discarded(position, view.start.allocation.state, view.start.offset, layout))


def is_below(fact: Fact, limit: int) -> bool:
    if isinstance(fact, bytes):
        return int.from_bytes(fact, "little") < limit
    return fact is not None and fact <= limit


def _as_vague(model: Fact, own: Fact) -> Fact:
    if isinstance(model, int):
        return model if is_below(own, model) else own
    return model and own
