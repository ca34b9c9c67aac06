"""A time loop as sweeps over fields on a lattice, which is how a tile can run several of its steps.

The lattice is a torus: a neighbour beyond one edge is the site at the other. So periodic edges are plain shifts, and a
tile never holds a site that does not exist. A *period* is the launches after which the loop is back at the same arrays.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import islpy as isl

from kfuse.fusion.accesses import BufferAccess
from kfuse.fusion.isl import sets
from kfuse.fusion.launch import Buffer
from kfuse.fusion.members import Member
from kfuse.fusion.placement import Turn
from kfuse.ir.types import Type

MOST_RADIUS = 4
MOST_PERIODS = 24
"""Of one pass."""
Box = tuple[tuple[int, int], ...]
Shift = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Field:
    """One value for each site of a box, in a buffer that the loop writes. The last axis is the fastest."""

    buffer: Buffer
    base: int
    strides: tuple[int, ...]
    extents: tuple[int, ...]
    type: Type

    @functools.cached_property
    def offset(self) -> isl.PwAff:
        return sets.linear(self.strides, self.base)

    @functools.cached_property
    def layout(self) -> isl.Map:
        """From sites to their offsets."""
        return self.offset.as_map().intersect_domain(sets.box((0, extent - 1) for extent in self.extents))

    def span(self, sites: isl.Set) -> tuple[int, int]:
        """Return the offsets of the first and the last of some sites."""
        return sets.bounds(sites.apply(self.offset.as_map()))[0]


@dataclass(frozen=True, eq=False)
class Read:
    field: Field
    shifts: Mapping[Shift, isl.Set]
    """The sites that take the value from each neighbour. A clamped or mirrored edge gives more than one."""


@dataclass(frozen=True, eq=False)
class Sweep:
    """A turn whose cells are sites. It makes those of its member's stores that fall on its own site."""

    turn: Turn
    writes: Mapping[BufferAccess, Field]
    reads: Mapping[BufferAccess, Read]
    in_memory: tuple[BufferAccess, ...]
    """Reads of what the loop never writes, and stores that it never reads. Only a site's own tile makes the latter."""

    @functools.cached_property
    def written(self) -> tuple[Field, ...]:
        return tuple(dict.fromkeys(self.writes.values()))

    @functools.cached_property
    def neighbours(self) -> tuple[tuple[Field, Shift], ...]:
        return tuple(dict.fromkeys((read.field, shift) for read in self.reads.values() for shift in read.shifts))

    @functools.cached_property
    def box(self) -> Box:
        return tuple(sets.bounds(self.turn.cells))

    def sites_of(self, access: BufferAccess) -> isl.Set:
        """Return the sites that may make an access."""
        return self.turn.cells_of(self.turn.member.reach[access].may)


@dataclass(frozen=True, eq=False)
class Stage:
    """One launch of the period. A thread that writes several sites runs in a sweep for each."""

    member: Member
    sweeps: tuple[Sweep, ...]


@dataclass(frozen=True, eq=False)
class TimeLoop:
    box: Box
    fields: tuple[Field, ...]
    stages: tuple[Stage, ...]

    @property
    def rank(self) -> int:
        return len(self.box)

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(high - low + 1 for low, high in self.box)

    @functools.cached_property
    def sites(self) -> isl.Set:
        return sets.box(self.box)

    @property
    def sweeps(self) -> Iterator[Sweep]:
        return (sweep for stage in self.stages for sweep in stage.sweeps)

    @property
    def writes(self) -> Iterator[tuple[int, BufferAccess, Field]]:
        """Each with the number of its stage."""
        sweeps = ((number, sweep) for number, stage in enumerate(self.stages) for sweep in stage.sweeps)
        return ((number, access, field) for number, sweep in sweeps for access, field in sweep.writes.items())

    def is_rare(self, sweep: Sweep) -> bool:
        """Whether most tiles have nothing to do for it, as for a boundary kernel or a source."""
        return 4 * sets.volume(sweep.box) <= sets.volume(self.box)

    def shifted(self, shift: Shift) -> isl.Map:
        """Return the relation from each site to a neighbour."""
        axes = []
        for coordinate, step, extent, (_, high) in zip(
            sets.identity(self.rank), shift, self.extents, self.box, strict=True
        ):
            inside = sets.plus(coordinate, step % extent)
            beyond = sets.plus(inside, -high).pos_set()
            axes.append(inside.subtract_domain(beyond).union_add(sets.plus(inside, -extent).intersect_domain(beyond)))
        return sets.stack(axes).as_map().intersect_domain(self.sites)

    @functools.cached_property
    def _traffic(self) -> tuple[dict[Field, isl.Set], dict[Field, isl.Set]]:
        written = dict.fromkeys(self.fields, sets.empty(self.rank))
        live = dict(written)
        for stage in self.stages:
            for read in (read for sweep in stage.sweeps for read in sweep.reads.values()):
                for shift, sites in read.shifts.items():
                    unwritten = sites.apply(self.shifted(shift)).subtract(written[read.field])
                    live[read.field] = sets.tidy(live[read.field].union(unwritten))
            for sweep in stage.sweeps:
                for access, field in sweep.writes.items():
                    written[field] = sets.tidy(written[field].union(sweep.sites_of(access)))
        return written, live

    @property
    def written(self) -> Mapping[Field, isl.Set]:
        """The sites that every period writes."""
        return self._traffic[0]

    @property
    def live_in(self) -> Mapping[Field, isl.Set]:
        """The sites that a period may read before it has written them."""
        return self._traffic[1]

    @functools.cached_property
    def renamed(self) -> tuple[Field, ...]:
        """The fields that one period hands to the next. A pass writes them to another copy than the one it reads."""
        return tuple(each for each in self.fields if not self.live_in[each].is_disjoint(self.written[each]))
