"""Lays the temporaries of a time loop on its lattice. Legality checks every access against the guess.

An array expression's temporary is dense and has no ghost layers, so its own strides say nothing of where it lies.
Each of its elements goes to the site that is computed from it.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import islpy as isl

from kfuse.fusion.accesses import BufferAccess
from kfuse.fusion.isl import sets
from kfuse.fusion.launch import Buffer
from kfuse.fusion.members import Member
from kfuse.fusion.search.fields import Fields, element_type
from kfuse.fusion.search.sweeps import sites_of
from kfuse.fusion.time_loop import Field


class _Reading(NamedTuple):
    """A read of a temporary, by a member whose sites are known."""

    box: list[tuple[int, int]]
    offsets: isl.Map
    """From those sites."""

    def offset_at(self, site: Sequence[int]) -> int | None:
        found = sets.single(site).apply(self.offsets)
        return None if found.is_empty() else sets.sample(found)[0]


def with_temporaries(members: Sequence[Member], fields: Fields, temporaries: Collection[Buffer]) -> Fields:
    """Add a field for each temporary that can have one, the youngest first, since it places its operands."""
    fields, uses = dict(fields), dict[Buffer, list[tuple[Member, BufferAccess]]]()
    for member in members:
        for access in member.accesses:
            if access.buffer is not None and access.buffer in temporaries and member.offset(access) is not None:
                uses.setdefault(access.buffer, []).append((member, access))
    while uses:
        guesses = (_field_of(buffer, uses[buffer], fields) for buffer in reversed(uses))
        if (field := next(filter(None, guesses), None)) is None:
            break
        fields |= dict.fromkeys((access for _, access in uses.pop(field.buffer)), field)
    return fields


def _field_of(buffer: Buffer, uses: list[tuple[Member, BufferAccess]], fields: Fields) -> Field | None:
    """Guess a temporary's field. One that is read at several shifts lies in the midst of its readers."""
    readings = [each for member, access in uses if access.reads and (each := _reading(member, access, fields))]
    if not readings:
        return None
    largest = max(readings, key=lambda each: sets.volume(each.box))
    start, stop = min(access.span[0] for _, access in uses), max(access.span[1] for _, access in uses) + 1
    if (strides := _strides(largest, stop - start)) is None:
        return None
    extents = tuple(-(-outer // inner) for outer, inner in zip((stop - start, *strides), strides, strict=False))
    large = (each for each in readings if 4 * sets.volume(each.box) > sets.volume(largest.box))
    origins = [origin for each in large if (origin := _origin(each, start, strides))]
    first = tuple((min(axis) + max(axis)) // 2 for axis in zip(*origins, strict=True))
    base = start - sum(map(int.__mul__, first, strides))
    return Field(buffer, base, strides, first, extents, element_type(uses[0][1]))


def _reading(member: Member, read: BufferAccess, fields: Fields) -> _Reading | None:
    write = next((each for each in member.accesses if each.writes and each in fields), None)
    offset = member.offset(read)
    if write is None or offset is None or (sites := sites_of(member, write, fields)).is_empty():
        return None
    return _Reading(sets.bounds(sites.range()), sites.reverse().apply_range(offset.as_map()))


def _strides(reading: _Reading, nbytes: int) -> tuple[int, ...] | None:
    """Return the bytes between neighbours. Along an axis with one site, as an edge has, a step leaves the array."""
    corner, strides = [low for low, _ in reading.box], [nbytes]
    for axis, (low, high) in enumerate(reading.box):
        here, further = map(reading.offset_at, (corner, [*corner[:axis], min(low + 1, high), *corner[axis + 1 :]]))
        if here is None or further is None or (low < high and further <= here):
            return None
        strides.append(further - here or strides[-1])
    return tuple(strides[1:])


def _origin(reading: _Reading, start: int, strides: tuple[int, ...]) -> list[int] | None:
    """Return the site that would read the array's first element."""
    corner, origin = [low for low, _ in reading.box], []
    if (offset := reading.offset_at(corner)) is None:
        return None
    rest = offset - start
    for coordinate, stride in zip(corner, strides, strict=True):
        index, rest = divmod(rest, stride)
        origin.append(coordinate - index)
    return origin
