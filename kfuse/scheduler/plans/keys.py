"""The key of a plan: all that it may rely on, and nothing else.

Allocations are numbered in order of appearance, and offsets count from the 16-byte line of an allocation's first use.
So the key holds which arrays overlap and how they are aligned, but not which arrays they are, nor any float.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kfuse.backends.device import Device
from kfuse.executor.library import ABANDONED, EXPOSED, KEPT, AllocationState
from kfuse.fusion.emission.writer import BUFFER_ALIGNMENT
from kfuse.fusion.launch import Address, Batch, Buffer, Discard, Launch
from kfuse.planner.client import Request
from kfuse.planner.jobs import Job, with_kernels
from kfuse.scheduler.launch.commands import LaunchConfig
from kfuse.scheduler.plans import stretches
from kfuse.scheduler.plans.stretches import Stretch
from kfuse.scheduler.plans.trace import Discarded, Facts, Trace

Fate = Callable[[AllocationState], int]


class PlanKey(NamedTuple):
    length: int
    """How many of the launches are to be planned. The others follow them."""
    configs: tuple[LaunchConfig, ...]
    facts: tuple[Facts, ...]
    buffers: tuple[int, ...]
    offsets: tuple[int, ...]
    """With `buffers`, one for each address of each launch."""
    fates: tuple[int, ...]
    discards: tuple[tuple[int, int, int, tuple[tuple[int, ...], tuple[int, ...], int]], ...]
    """As in `Discarded`, with a buffer for the allocation."""
    orderings: tuple[tuple[int, int], ...]
    fuses: bool
    repeats: bool
    only_loops: bool = False

    @property
    def has_dropped_kernels(self) -> bool:
        return any(config.launcher.is_dropped for config in self.configs)

    def guessed_buffers(self) -> frozenset[int]:
        are_guessed = (k in each.signature.guessed for each in self.configs for k in each.signature.addresses)
        return frozenset(itertools.compress(self.buffers, are_guessed))

    def to_batch(self) -> Batch:
        guessed = self.guessed_buffers()
        buffers = [Buffer(number, fate == EXPOSED, number in guessed) for number, fate in enumerate(self.fates)]
        addresses = map(Address, map(buffers.__getitem__, self.buffers), self.offsets)

        def launch(config: LaunchConfig, facts: Facts) -> Launch:
            signature = config.signature
            known: dict[int, Address | int] = dict.fromkeys(signature.nulls, 0)
            known |= {k: next(addresses) for k in signature.addresses}
            pairs = zip(signature.indices, facts, strict=True)
            known |= {k: int.from_bytes(fact, "little", signed=True) for k, fact in pairs if isinstance(fact, bytes)}
            inputs = tuple(map(known.get, range(len(signature.fields))))
            return Launch(config.launcher.kernel, config.grid, config.block, config.shared_bytes, inputs)

        launches = tuple(map(launch, self.configs, self.facts))
        limits = (
            (position, index, fact)
            for position, (config, facts) in enumerate(zip(self.configs, self.facts, strict=True))
            for index, fact in zip(config.signature.indices, facts, strict=True)
            if isinstance(fact, int)
        )
        return Batch(
            launches[: self.length],
            tuple(Discard(at, Address(buffers[k], offset), *layout) for at, k, offset, layout in self.discards),
            frozenset(buffer for buffer, fate in zip(buffers, self.fates, strict=True) if fate == ABANDONED),
            self.orderings,
            launches[self.length :],
            self.repeats,
            self.only_loops,
            tuple(limits),
        )

    def to_request(self, device: Device) -> Request:
        launchers = dict.fromkeys(config.launcher for config in self.configs)
        batch = with_kernels(self.to_batch(), {launcher.kernel: k for k, launcher in enumerate(launchers)})
        images = tuple(launcher.image for launcher in launchers)
        job = Job(images, batch, self.fuses, device.target, device.architecture)
        return Request(job, device, [config.launcher.still_to_compile() for config in self.configs])


class Part(NamedTuple):
    """A stretch of a trace: its key, and what the key leaves out."""

    key: PlanKey
    stretch: Stretch
    allocations: list[AllocationState]
    bases: Sequence[int]
    """For each buffer, the place in its allocation that the key's offsets count from."""


def parts_of(
    trace: Trace, fate: Fate = AllocationState.fate, *, stop: int | None = None, repeats: bool = False
) -> list[Part]:
    """Return the stretches of a trace, up to `stop`. What is a temporary is judged now."""
    facts, ends = list(trace.facts), [0, *trace.switches, len(trace) if stop is None else stop]
    cuts = [
        (stretch, count % 2 == 0)
        for count, (first, last) in enumerate(itertools.pairwise(ends))
        for stretch in stretches.cut(trace, facts, first, last)
    ]
    keys = _KeyBuilder(trace, facts, fate, repeats, [stretch.stop for stretch, _ in cuts])
    return [keys.part(stretch, fuses) for stretch, fuses in cuts]


def part_at(trace: Trace, stretch: Stretch) -> Part:
    """Return one stretch, which a known plan says where to cut."""
    return _KeyBuilder(trace, trace.facts, AllocationState.fate, False, []).part(stretch, fuses=True)


class _KeyBuilder:
    def __init__(self, trace: Trace, facts: list[Facts], fate: Fate, repeats: bool, stops: list[int]) -> None:
        self._trace, self._facts, self._fate, self._repeats = trace, facts, fate, repeats
        self._uses: dict[AllocationState, list[int]] = {}
        self._orderings = sorted(trace.orderings)
        self._discards = sorted(self._hoisted(stops), key=_position) if len(stops) > 1 else trace.discards

    def part(self, stretch: Stretch, fuses: bool) -> Part:
        start, stop, horizon, _ = stretch
        numbers: dict[AllocationState, int] = {}
        bases: list[int] = []
        buffers, offsets, discards = [], [], []
        for allocation, offset in itertools.chain.from_iterable(self._trace.pointers[start:horizon]):
            if allocation.is_merged:
                allocation, offset = allocation.locate(offset)
            if (number := numbers.setdefault(allocation, len(bases))) == len(bases):
                bases.append(offset & -BUFFER_ALIGNMENT)
            buffers.append(number)
            offsets.append(offset - bases[number])
        last = max(stop, horizon - 1)  # a discard behind the horizon has not come yet when a stretch goes out
        low, high = (bisect.bisect(self._discards, end, key=_position) for end in (start, last))
        for position, allocation, offset, layout in self._discards[low:high]:
            allocation, offset = allocation.locate(offset)
            if (known := numbers.get(allocation)) is not None:
                discards.append((position - start, known, offset - bases[known], layout))
        later = self._orderings[bisect.bisect(self._orderings, (start,)) : bisect.bisect(self._orderings, (stop,))]
        key = PlanKey(
            stop - start,
            tuple(self._trace.configs[start:horizon]),
            tuple(self._facts[start:horizon]),
            tuple(buffers),
            tuple(offsets),
            tuple([self._fate_after(allocation, start, stop) for allocation in numbers]),
            tuple(discards),
            tuple([(before - start, after - start) for before, after in later if after < stop]),
            fuses,
            self._repeats,
        )
        return Part(key, stretch, list(numbers), bases)

    def _fate_after(self, allocation: AllocationState, start: int, stop: int) -> int:
        if (fate := self._fate(allocation)) != ABANDONED or (start, stop) == (0, len(self._trace)):
            return fate
        used = self._uses_of(allocation)  # the next replay would come back to an earlier stretch
        return KEPT if used[-1] >= stop or (self._repeats and used[0] < start) else ABANDONED

    def _hoisted(self, stops: list[int]) -> Iterator[Discarded]:
        """Move each discard up to the end of the stretch that last uses it. An exposed array may be used unnamed."""
        for discard in self._trace.discards:
            used = [] if discard.allocation.is_exposed else self._uses_of(discard.allocation)
            if (earlier := bisect.bisect_left(used, discard.position)) and used[earlier - 1] < stops[-1]:
                stop = stops[bisect.bisect(stops, used[earlier - 1])]
                discard = discard._replace(position=min(discard.position, stop))
            yield discard

    def _uses_of(self, allocation: AllocationState) -> list[int]:
        if not self._uses:
            for position, own in enumerate(self._trace.pointers):
                for each, _ in own:
                    self._uses.setdefault(each, []).append(position)
        return self._uses.get(allocation, [])


def _position(discard: Discarded) -> int:
    return discard.position
