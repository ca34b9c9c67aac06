"""Promotion of recomputed temporaries: each place written has a register of its own, and each read takes the right one.

Legality has shown that every point that writes what a cell reads runs in that cell. At a clamped edge it depends on
the cell which turn that is, and the read then chooses among several registers.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import islpy as isl

from kfuse.fusion import legality, sets
from kfuse.fusion.emission.instances import Instance, Use
from kfuse.fusion.emission.windows import Window
from kfuse.fusion.launch import Buffer


class Source(NamedTuple):
    threads: isl.Set
    window: Window
    position: int


def plan_copies(uses: Sequence[Use]) -> tuple[list[Window], dict[Use, list[Source]]]:
    """Return the registers for all accesses to private buffers, and the reads that must choose among several."""
    written: dict[Buffer | None, list[Window]] = collections.defaultdict(list)
    registers: dict[tuple[Instance, Buffer, int], Window] = {}
    choices = {}
    for use in uses:
        windows = written[use.touch.buffer]
        assert use.offset is not None and use.touch.buffer is not None
        if use.site.writes:
            copies = legality.copies_of(use.instance.turn.member, use.touch.buffer)
            assert copies is not None
            if (key := (use.instance, use.touch.buffer, copies[use.touch])) not in registers:
                registers[key] = Window(use.touch.buffer, use.offset, {})
                windows.append(registers[key])
            registers[key].positions[use] = 0
        elif len(sources := _sources(use, windows)) == 1:
            sources[0].window.positions[use] = sources[0].position
        else:
            choices[use] = sources
    return [window for windows in written.values() for window in windows], choices


def _writes(window: Window) -> list[Use]:
    return [use for use in window.positions if use.site.writes]


def _sources(read: Use, windows: list[Window]) -> list[Source]:
    """Return where a read's value is, taking the latest earlier member's first."""
    assert read.offset is not None
    form = sets.as_linear(read.offset)
    earlier = [each for each in reversed(windows) if _writes(each)[0].instance.index < read.instance.index]
    earlier.sort(key=lambda each: (-_writes(each)[0].instance.index, each.form is None or each.form != form))
    sources, missing = [], read.may
    for source in (source for window in earlier for source in _matches(read, window)):
        if not missing.is_disjoint(source.threads):
            sources.append(source)
            if (missing := missing.subtract(source.threads).coalesce()).is_empty():
                return sources
    raise AssertionError("legality let through a read of a copy that its cell does not compute")


def _matches(read: Use, window: Window) -> Iterator[Source]:
    assert read.offset is not None
    writes = _writes(window)
    for position in range(0, writes[0].site.size, read.site.size):
        same = (
            read.offset.eq_set(sets.plus(write.offset, position)).intersect(write.must)
            for write in writes
            if write.offset is not None
        )
        yield Source(sets.union(same, sets.rank_of(read.may)), window, position)
