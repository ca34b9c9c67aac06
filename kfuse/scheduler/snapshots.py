"""The key of the plan cache: all that a plan may rely on, and nothing else.

Allocations are numbered in order of appearance, and offsets count from the 16-byte line of an allocation's first use.
So the key holds which arrays overlap and how they are aligned, but not which arrays they are, nor any float.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kfuse import garbage
from kfuse.fusion.emission.writer import BUFFER_ALIGNMENT
from kfuse.fusion.launch import Address, Batch, Buffer, Discard, Launch
from kfuse.scheduler import stretches
from kfuse.scheduler.commands import Facts, Pending, allocations_of
from kfuse.scheduler.launcher import Shape
from kfuse.scheduler.memory import ABANDONED, EXPOSED, KEPT, MERGED, Allocation, Pointer, View
from kfuse.scheduler.stretches import Stretch

Fate = Callable[[Allocation], int]


class Snapshot(NamedTuple):
    length: int
    """How many of the launches are to be planned. The others follow them."""
    shapes: tuple[Shape, ...]
    facts: tuple[Facts, ...]
    buffers: tuple[int, ...]
    offsets: tuple[int, ...]
    """With `buffers`, one for each `ADDRESS` in `facts`."""
    fates: tuple[int, ...]
    discards: tuple[tuple[int, int, int, tuple[int, ...], tuple[int, ...], int], ...]
    orderings: tuple[tuple[int, int], ...]
    fuses: bool
    repeats: bool

    @property
    def has_dropped_kernels(self) -> bool:
        return any(shape.launcher.is_dropped for shape in self.shapes)

    def to_batch(self) -> Batch:
        buffers = [Buffer(number, fate == EXPOSED) for number, fate in enumerate(self.fates)]
        addresses = map(Address, map(buffers.__getitem__, self.buffers), self.offsets)

        def value(fact: bytes | bool | None) -> Address | int | None:
            if isinstance(fact, bytes):
                return int.from_bytes(fact, "little", signed=True)
            return next(addresses) if fact else None

        launches = tuple(
            Launch(shape.launcher.kernel, shape.grid, shape.block, shape.shared_bytes, tuple(map(value, facts)))
            for shape, facts in zip(self.shapes, self.facts, strict=True)
        )
        return Batch(
            launches[: self.length],
            tuple(
                Discard(position, Address(buffers[number], offset), shape, strides, itemsize)
                for position, number, offset, shape, strides, itemsize in self.discards
            ),
            frozenset(buffer for buffer, fate in zip(buffers, self.fates, strict=True) if fate == ABANDONED),
            self.orderings,
            launches[self.length :],
            self.repeats,
        )


class Part(NamedTuple):
    """A stretch of a batch: its key, and what the key leaves out."""

    snapshot: Snapshot
    start: int
    allocations: list[Allocation]
    bases: Sequence[int]
    """For each buffer, the place in its allocation that the key's offsets count from."""

    @property
    def stop(self) -> int:
        return self.start + self.snapshot.length


def take_snapshots(pending: Pending, fate: Fate, *, repeats: bool = False) -> list[Part]:
    """Return the stretches of a batch that is not empty. What is a temporary is judged now."""
    if garbage.is_left_behind() and _may_have_dropped_arrays(pending):
        garbage.collect()
    shapes, facts, pointers, _ = zip(*pending.commands, strict=True)
    if len(shapes) <= stretches.SHORT and not pending.switches:
        parts = [
            _part(0, len(shapes), shapes, facts, pointers, fate, pending.discards, pending.orderings, True, repeats)
        ]
    else:
        parts = list(_cut(pending, shapes, list(facts), pointers, fate, repeats))
    if any(MERGED in part.snapshot.fates for part in parts):
        return take_snapshots(pending.located(), fate, repeats=repeats)
    return parts


def _may_have_dropped_arrays(pending: Pending) -> bool:
    """Whether a batch names an array that has no memory yet, and that only its dropping would make a temporary."""
    discarded = {view.start.allocation for _, view in pending.discards}
    return any(not each.is_resident and each not in discarded for each in allocations_of(pending.commands))


def _part(
    start: int,
    length: int,
    shapes: tuple[Shape, ...],
    facts: tuple[Facts, ...],
    pointers: Sequence[tuple[Pointer, ...]],
    fate: Fate,
    discards: Sequence[tuple[int, View]],
    orderings: Sequence[tuple[int, int]],
    fuses: bool,
    repeats: bool,
) -> Part:
    numbers: dict[Allocation, int] = {}
    bases: list[int] = []
    buffers, offsets, fates, discarded = [], [], [], []
    for own in pointers:
        for pointer in own:
            allocation = pointer.allocation
            if allocation in numbers:
                number = numbers[allocation]
            else:
                number = numbers[allocation] = len(bases)
                bases.append(pointer.offset & -BUFFER_ALIGNMENT)
                fates.append(fate(allocation))
            buffers.append(number)
            offsets.append(pointer.offset - bases[number])
    for position, view in discards:
        if (known := numbers.get(view.start.allocation)) is not None:
            offset = view.start.offset - bases[known]
            discarded.append((position - start, known, offset, view.shape, view.strides, view.dtype.itemsize))
    key = tuple(buffers), tuple(offsets), tuple(fates), tuple(discarded), tuple(orderings)
    return Part(Snapshot(length, shapes, facts, *key, fuses, repeats), start, list(numbers), bases)


def _cut(
    pending: Pending,
    shapes: tuple[Shape, ...],
    facts: list[Facts],
    pointers: Sequence[tuple[Pointer, ...]],
    fate: Fate,
    repeats: bool,
) -> Iterator[Part]:
    uses = _Uses(pointers)
    discards = sorted(((uses.after_last(position, view), view) for position, view in pending.discards), key=_position)
    orderings = sorted(pending.orderings)

    def part(stretch: Stretch, fuses: bool) -> Part:
        start, stop, horizon = stretch

        def fate_here(allocation: Allocation) -> int:
            if (known := fate(allocation)) != ABANDONED:
                return known
            used = uses[allocation]  # the next replay would come back to an earlier stretch
            return KEPT if used[-1] >= horizon or (repeats and used[0] < start) else ABANDONED

        low, high = (bisect.bisect(discards, end, key=_position) for end in (start, horizon))
        later = orderings[bisect.bisect(orderings, (start,)) : bisect.bisect(orderings, (stop,))]
        within = [(before - start, after - start) for before, after in later if after < stop]
        columns = shapes[start:horizon], tuple(facts[start:horizon]), pointers[start:horizon]
        return _part(start, stop - start, *columns, fate_here, discards[low:high], within, fuses, repeats)

    for count, (start, stop) in enumerate(itertools.pairwise([0, *pending.switches, len(shapes)])):
        for stretch in stretches.cut(shapes, facts, pointers, start, stop):
            yield part(stretch, fuses=count % 2 == 0)


def _position(discard: tuple[int, View]) -> int:
    return discard[0]


class _Uses:
    """The positions at which each allocation is named. They are found only if somebody asks."""

    def __init__(self, pointers: Sequence[tuple[Pointer, ...]]) -> None:
        self._pointers = pointers
        self._positions: dict[Allocation, list[int]] = {}

    def __getitem__(self, allocation: Allocation) -> list[int]:
        if not self._positions:
            for position, own in enumerate(self._pointers):
                for each in own:
                    self._positions.setdefault(each.allocation, []).append(position)
        return self._positions.get(allocation, [])

    def after_last(self, position: int, view: View) -> int:
        """Return how early a discard could have come. An exposed array may be used without being named."""
        allocation = view.start.allocation
        if allocation.exposed:
            return position
        earlier = bisect.bisect_left(self[allocation], position)
        return self[allocation][earlier - 1] + 1 if earlier else 0
