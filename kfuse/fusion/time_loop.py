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
"""The most that one pass runs."""
Box = tuple[tuple[int, int], ...]
Shift = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Field:
    """One value for each site of a box, in a buffer that the loop writes. The last axis is the fastest."""

    buffer: Buffer
    base: int
    strides: tuple[int, ...]
    first: tuple[int, ...]
    extents: tuple[int, ...]
    type: Type

    @functools.cached_property
    def offset(self) -> isl.PwAff:
        return sets.linear(self.strides, self.base)

    @functools.cached_property
    def layout(self) -> isl.Map:
        """From sites to their offsets."""
        box = ((low, low + extent - 1) for low, extent in zip(self.first, self.extents, strict=True))
        return self.offset.as_map().intersect_domain(sets.box(box))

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

    @functools.cached_property
    def masked(self) -> dict[Field, isl.Set]:
        """The sites at which it depends on data, or on an unknown integer, whether a field is written at all."""
        member, found = self.turn.member, {}
        for field in self.written:
            stores = [member.reach[access] for access, each in self.writes.items() if each is field]
            must = sets.union((each.must for each in stores), member.rank)
            if not all(each.may.is_subset(must) for each in stores):
                may = sets.union((each.may for each in stores), member.rank)
                found[field] = sets.tidy(self.turn.cells_of(may.subtract(must)))
        return found


@dataclass(frozen=True, eq=False)
class Stage:
    """One launch of the period. A thread that writes several sites runs in a sweep for each."""

    member: Member
    sweeps: tuple[Sweep, ...]


Phase = tuple[Sweep, ...]
"""Sweeps of one stage or of several, which can run site by site: none reads a neighbour that the phase has written."""


@dataclass(frozen=True, eq=False)
class TimeLoop:
    box: Box
    fields: tuple[Field, ...]
    stages: tuple[Stage, ...]
    temporaries: frozenset[Field]
    """The fields that each period has anew."""
    moving: frozenset[tuple[int, int]]
    """The stages and inputs whose address differs from period to period."""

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
    def members(self) -> list[Member]:
        return [stage.member for stage in self.stages]

    @property
    def sweeps(self) -> Iterator[Sweep]:
        return (sweep for stage in self.stages for sweep in stage.sweeps)

    @property
    def writes(self) -> Iterator[tuple[int, BufferAccess, Field]]:
        """Each store to a field, with the number of its stage."""
        sweeps = ((number, sweep) for number, stage in enumerate(self.stages) for sweep in stage.sweeps)
        return ((number, access, field) for number, sweep in sweeps for access, field in sweep.writes.items())

    @property
    def uses(self) -> Iterator[tuple[Sweep, BufferAccess, Field | None]]:
        """Each access that a sweep makes, with its field if it has one."""
        for sweep in self.sweeps:
            yield from ((sweep, access, field) for access, field in sweep.writes.items())
            yield from ((sweep, access, read.field) for access, read in sweep.reads.items())
            yield from ((sweep, access, None) for access in sweep.in_memory)

    @functools.cached_property
    def phases(self) -> tuple[Phase, ...]:
        """A stage that makes temporaries shares a phase with the next, if that can run right after it at each site."""
        phases: list[Phase] = []
        for stage in self.stages:
            if phases and self._can_follow(phases[-1], stage.sweeps):
                phases[-1] += stage.sweeps
            else:
                phases.append(stage.sweeps)
        return tuple(phases)

    def _can_follow(self, phase: Phase, sweeps: Phase) -> bool:
        both = phase + sweeps
        shifted = {field for sweep in both for field, shift in sweep.neighbours if any(shift)}
        is_apart = any(self.is_rare(sweep) or shifted.intersection(sweep.written) for sweep in both)
        return self.temporaries.issuperset(phase[-1].written) and bool(phase[-1].written) and not is_apart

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
    def _traffic(self) -> tuple[dict[Field, isl.Set], dict[Field, isl.Set], tuple[Field, ...]]:
        written = dict.fromkeys(self.fields, sets.empty(self.rank))
        live, masked = dict(written), set[Field]()
        for stage in self.stages:
            for read in (read for sweep in stage.sweeps for read in sweep.reads.values()):
                for shift, sites in read.shifts.items():
                    unwritten = sites.apply(self.shifted(shift)).subtract(written[read.field])
                    live[read.field] = sets.tidy(live[read.field].union(unwritten))
            for sweep in stage.sweeps:
                masked |= {field for field, sites in sweep.masked.items() if not sites.is_subset(written[field])}
                for access, field in sweep.writes.items():
                    written[field] = sets.tidy(written[field].union(sweep.sites_of(access)))
        live |= {field: sets.tidy(live[field].union(written[field])) for field in masked}
        return written, live, tuple(filter(masked.__contains__, self.fields))

    @property
    def written(self) -> Mapping[Field, isl.Set]:
        """The sites that a period may write."""
        return self._traffic[0]

    @property
    def live_in(self) -> Mapping[Field, isl.Set]:
        """The sites that a period may read before it has written them, and all that it may write of a masked field."""
        return self._traffic[1]

    @property
    def masked(self) -> tuple[Field, ...]:
        """The fields with a site whose first store in a period is masked, so that it may keep its value."""
        return self._traffic[2]

    @functools.cached_property
    def renamed(self) -> tuple[Field, ...]:
        """The fields that one period hands to the next. A pass writes them to another copy than the one it reads."""
        return tuple(each for each in self.fields if not self.live_in[each].is_disjoint(self.written[each]))
