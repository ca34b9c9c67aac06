"""Writes a list of instances one after another, with the loads and stores of their windows around them."""

import collections
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from kfuse.fusion.emission.bodies import Body
from kfuse.fusion.emission.indexing import Indexer
from kfuse.fusion.emission.instances import Instance, MemberAccess, Use, uses_of
from kfuse.fusion.emission.recomputed import Source, plan_copies
from kfuse.fusion.emission.shared_memory import Tile
from kfuse.fusion.emission.transfers import Registers
from kfuse.fusion.emission.windows import plan_windows
from kfuse.fusion.emission.writer import KernelWriter
from kfuse.fusion.launch import Buffer
from kfuse.ir.values import Value

_MOST_BYTES_IN_FLIGHT = 192  # loading more at the start would cost more in registers than it hides in latency


class Region:
    """Instances that the same threads run, and which of their accesses stay in registers."""

    def __init__(
        self,
        instances: Sequence[Instance],
        dead: Collection[MemberAccess],
        is_promotable: Callable[[Buffer | None], bool],
        private: Collection[Buffer] = (),
        later_reads: Sequence[Use] = (),
    ) -> None:
        """`later_reads` come from code that is written elsewhere, and that runs right after the region."""
        self.instances = instances
        self.uses = [*uses_of(instances), *later_reads]
        copies, self.choices = plan_copies([use for use in self.uses if use.access.buffer in private])
        ordinary = (use for use in self.uses if use.access.buffer not in private and is_promotable(use.access.buffer))
        self.windows = copies + plan_windows(ordinary, dead)

    @functools.cached_property
    def traffic(self) -> list[Use]:
        """The accesses that reach memory."""
        kept = {use for window in self.windows for use in window.positions if window.is_private(use)}
        return [use for use in self.uses if use not in kept and use not in self.choices]


class RegionWriter:
    """Owns a region's registers. They exist before any of its code does."""

    def __init__(self, region: Region, writer: KernelWriter, tiles: Mapping[Buffer, Tile] | None = None) -> None:
        self._region, self._builder, self._tiles = region, writer.builder, tiles or {}
        self._registers = {window: Registers(window, writer) for window in region.windows}
        self._window_of = {use: window for window in region.windows for use in window.positions}

    def write(self, indexer: Indexer) -> None:
        for instances in self.runs(indexer):
            with self._builder.when(indexer.holds(instances[0].active), "active"):
                for instance in instances:
                    self.body(instance, indexer).emit()

    def runs(self, indexer: Indexer) -> Iterator[list[Instance]]:
        """Yield the runs of instances that have one guard, and write the windows' loads and stores between them."""
        instances = self._region.instances
        is_early = sum(len(window.loaded) for window in self._registers) <= _MOST_BYTES_IN_FLIGHT
        rank = {instance: k for k, instance in enumerate(instances)}
        guard_ends = [k for k, pair in enumerate(itertools.pairwise(instances)) if not _have_one_guard(*pair)]
        guard_ends.append(len(instances) - 1)
        loads, stores = collections.defaultdict(list), collections.defaultdict(list)
        for window, registers in self._registers.items():
            users = [rank.get(use.instance, len(instances) - 1) for use in window.positions]
            if window.loaded:
                loads[0 if is_early else min(users)].append(registers)
            if window.stored and is_early:  # before the next guard, or LLVM would sink their loads and sums past it
                last_write = max(user for user, use in zip(users, window.positions, strict=True) if use.site.writes)
                stores[next(end for end in guard_ends if end >= last_write)].append(registers)
            elif window.stored:
                stores[max(users)].append(registers)
        run: list[Instance] = []
        for k, instance in enumerate(instances):
            for registers in loads[k]:
                registers.load(indexer)
            run.append(instance)
            if k in guard_ends or stores[k] or loads[k + 1]:
                yield run
                run = []
            for registers in stores[k]:
                registers.store(indexer)

    def body(self, instance: Instance, indexer: Indexer, shared: Mapping[str, int] | None = None) -> Body:
        """Return an instance's body, with each access sent to where its bytes live."""
        body = Body(instance, indexer.within(instance.active), shared or {})
        for use in instance.uses:
            if use.access.buffer is not None and use.access.buffer in self._tiles:
                body.use_tile(use, self._tiles[use.access.buffer])
            elif use in self._region.choices:
                body.use_registers(use, functools.partial(self._choose, use, indexer.within(use.may)))
            elif not self.serve(use, body):
                body.use_memory(use)
        return body

    def serve(self, use: Use, body: Body) -> bool:
        """Send an access to its window, if it has one."""
        if (window := self._window_of.get(use)) is not None:
            address = functools.partial(self._registers[window].at, window.positions[use])
            body.use_registers(use, address, write_through=use in window.written_through)
        return window is not None

    def _choose(self, read: Use, indexer: Indexer) -> Value:
        """Return the address of a register that holds the first source that this thread has."""
        builder, of = self._builder, read.site.instruction.accessed_type

        def load(source: Source) -> Value:
            return builder.load(of, self._registers[source.window].at(source.position), 1)

        *others, last = self._region.choices[read]
        value = load(last)
        for source in reversed(others):
            value = builder.select(indexer.holds(source.threads), load(source), value)
        builder.store(value, chosen := builder.alloca(of, hint="chosen"))
        return chosen


def _have_one_guard(first: Instance, second: Instance) -> bool:
    return first.active.is_equal(second.active)
