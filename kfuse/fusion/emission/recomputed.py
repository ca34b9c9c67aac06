"""Promotion of recomputed temporaries: each place written has a register of its own, and each read takes the right one.

Legality has shown that every point that writes what a cell reads runs in that cell. At a clamped edge it depends on
the cell which turn that is, and the read then chooses among several registers.
"""

import collections
from collections.abc import Iterator, Reversible, Sequence
from typing import NamedTuple

import islpy as isl

from kfuse.fusion import legality
from kfuse.fusion.emission.instances import Instance, Use
from kfuse.fusion.emission.windows import Window
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.coalescing import coalesce
from kfuse.fusion.launch import Buffer


class Source(NamedTuple):
    """A place in a register that holds what some threads read."""

    threads: isl.Set
    window: Window
    position: int


class _Copy(NamedTuple):
    """A register, and the writes of one instance that fill it."""

    member: int
    window: Window
    writes: list[Use]


def plan_copies(uses: Sequence[Use]) -> tuple[list[Window], dict[Use, list[Source]]]:
    """Return the registers for all accesses to private buffers, and the reads that must choose among several."""
    copies: dict[Buffer, dict[tuple[Instance, int], _Copy]] = collections.defaultdict(dict)
    choices = {}
    for use in uses:
        buffer = use.access.buffer
        assert use.offset is not None and buffer is not None
        if use.site.writes:
            numbers = legality.copies_of(use.instance.turn.member, buffer)
            assert numbers is not None
            key = use.instance, numbers[use.access]
            copy = copies[buffer].setdefault(key, _Copy(use.instance.index, Window(buffer, use.offset, {}), []))
            copy.writes.append(use)
            copy.window.positions[use] = 0
        elif len(sources := _sources(use, copies[buffer].values())) == 1:
            sources[0].window.positions[use] = sources[0].position
        else:
            choices[use] = sources
    return [copy.window for of_buffer in copies.values() for copy in of_buffer.values()], choices


def _sources(read: Use, copies: Reversible[_Copy]) -> list[Source]:
    """Return where a read's value is. Later members come first, and of those the copy with the read's own offset."""
    reader, form = read.instance.index, read.form
    earlier = [each for each in reversed(copies) if each.member < reader]
    alike = next((each for each in earlier if each.window.form == form), None) if form else None
    if alike and alike.member == earlier[0].member and read.may.is_subset(alike.writes[0].must):
        return [Source(read.may, alike.window, 0)]  # as for most reads in the interior
    earlier.sort(key=lambda each: (-each.member, not form or each.window.form != form))
    sources, missing = [], read.may
    for source in (source for copy in earlier for source in _matches(read, copy)):
        if not missing.is_disjoint(source.threads):
            sources.append(source)
            if (missing := coalesce(missing.subtract(source.threads))).is_empty():
                return sources
    raise AssertionError("legality let through a read of a copy that its cell does not compute")


def _matches(read: Use, copy: _Copy) -> Iterator[Source]:
    """Yield, for each part of a copy that is as wide as the read, the threads in which it holds what they read."""
    assert read.offset is not None
    alignment = 1 << (read.site.size - 1).bit_length()  # `stencils` admits no read with less
    for position in range(0, copy.writes[0].site.size, alignment):
        same = (
            read.offset.eq_set(sets.plus(write.offset, position)).intersect(write.must)
            for write in copy.writes
            if write.offset is not None
        )
        yield Source(sets.union(same, sets.rank_of(read.may)), copy.window, position)
