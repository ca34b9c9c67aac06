"""The tape of a plan's key: where each command and buffer stands on it, and the conditions that it must meet."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kfuse.executor import tables
from kfuse.executor.library import ABANDONED, EXPOSED, KEPT
from kfuse.executor.tables import Place
from kfuse.planner.jobs import Answer
from kfuse.scheduler.launch.commands import Command
from kfuse.scheduler.launch.launcher import WORD
from kfuse.scheduler.launch.pending import encode_layout
from kfuse.scheduler.memory.allocation import Allocation
from kfuse.scheduler.plans.keys import PlanKey


class Use(NamedTuple):
    """One address of one command."""

    position: int
    slot: int
    place: Place
    offset: int
    """As in the key."""

    def allocation_in(self, commands: Sequence[Command]) -> Allocation:
        return commands[self.position].allocations[self.slot]


class TapeLayout:
    def __init__(self, key: PlanKey) -> None:
        self._key = key
        self.starts = list(itertools.accumulate((each.signature.record_bytes for each in key.configs), initial=0))
        """Of each record, and then of the discards."""
        slots = (
            (position, slot, (start + offset, start + handle))
            for position, (config, start) in enumerate(zip(key.configs, self.starts, strict=False))
            for slot, (offset, handle) in enumerate(config.signature.places)
        )
        self._uses = [Use(*slot, offset) for slot, offset in zip(slots, key.offsets, strict=True)]
        self.first_uses = list(dict(sorted(zip(key.buffers, self._uses, strict=True), reverse=True)).values())[::-1]
        """Of each buffer."""
        self.size = self.starts[-1]
        self.discards: list[tuple[int, bytes, Use]] = []
        """Where each starts, its position and layout, and its address."""
        for position, _, offset, layout in key.discards:
            start, head = self.size, position.to_bytes(WORD, "little") + encode_layout(*layout)
            self.size += len(head) + 2 * WORD
            self.discards.append((start, head, Use(position, 0, (self.size - 2 * WORD, self.size - WORD), offset)))

    @property
    def places(self) -> list[Place]:
        return [use.place for use in (*self._uses, *(use for _, _, use in self.discards))]

    def fact_conditions(self, shift: int = 0) -> Iterator[bytes]:
        """Yield the conditions on indices, for a tape with `shift` bytes in front of this one."""
        for config, facts, start in zip(self._key.configs, self._key.facts, self.starts, strict=False):
            for index, fact in zip(config.signature.indices, facts, strict=True):
                at, size = config.signature.fields[index]
                if isinstance(fact, int):
                    yield tables.is_below(shift + start + at, size, fact)
                else:
                    yield from tables.equals(shift + start + at, fact or b"")

    def conditions(self, answer: Answer) -> list[bytes]:
        """Return those under which a tape has this key, but for its orderings, and keeps within its allocations."""
        key, firsts = self._key, self.first_uses
        configs = zip(self.starts, (id(config).to_bytes(WORD, "little") for config in key.configs), strict=False)
        fixed, addresses = list(configs), list(zip(key.buffers, self._uses, strict=True))
        for (_, buffer, _, _), (start, head, use) in zip(key.discards, self.discards, strict=True):
            fixed.append((start, head))
            addresses.append((buffer, use))
        conditions = [row for start, data in fixed for row in tables.equals(start, data)]  # they make the rest safe
        conditions += self.fact_conditions()
        for buffer, use in addresses:
            if use is not (first := firsts[buffer]):
                conditions.append(tables.aliases(use.place, first.place, use.offset - first.offset))
        following = {buffer for buffer, use in zip(key.buffers, self._uses, strict=True) if use.position >= key.length}
        for buffer, (first, fate) in enumerate(zip(firsts, key.fates, strict=True)):
            fates = (KEPT, ABANDONED) if buffer in following and fate != EXPOSED else (fate,)
            conditions.append(tables.is_buffer(first.place, first.offset, fates))
        for extents, is_guess in ((answer.plan.written, False), (answer.reached, True)):
            for buffer, start, stop in extents:
                _, _, place, offset = firsts[buffer]
                conditions.append(tables.stays_inside(place, start - offset, stop - offset, even_if_imported=is_guess))
        return conditions
