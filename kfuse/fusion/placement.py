"""Where and when a member's points run in the fused kernel.

A placement has two steps. Each point goes to a *slot*, `[*cell, turn]`: a cell is a run of work that one thread does
in one go, member after member, and `turn` numbers one member's points within it. The host's *schedule* then gives each
slot its *moment*, `[*block, thread, phase, step]`, where `phase` counts the barriers passed.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import islpy as isl

from kfuse.fusion import sets
from kfuse.fusion.members import Member
from kfuse.fusion.touches import Touch


@functools.cache
def independent_cells(rank: int) -> isl.Map:
    """Return the schedule of a host without barriers. Each cell counts as a block, so any layout of cells is legal."""
    cell = ", ".join(f"c{axis}" for axis in range(rank))
    return isl.Map(f"{{ [{cell}, turn] -> [{cell}, 0, 0, 0] }}")


@dataclass(frozen=True, eq=False)
class Placement:
    member: Member
    relation: isl.Map
    """From points to slots. A point with several slots is recomputed in each."""
    schedule: isl.Map

    @functools.cached_property
    def slots(self) -> isl.Set:
        return sets.tidy(self.relation.range())

    @functools.cached_property
    def turns(self) -> range:
        first, last = sets.extent(self.slots, sets.rank_of(self.slots) - 1) or (0, -1)
        return range(first, last + 1)

    @functools.cached_property
    def moments(self) -> isl.Map:
        """From points to moments."""
        return self.relation.apply_range(self.schedule)

    @functools.cached_property
    def touches(self) -> tuple[PlacedTouch, ...]:
        return tuple(PlacedTouch(self, touch) for touch in self.member.touches)

    @functools.cached_property
    def _point_in_slot(self) -> isl.PwMultiAff:
        return self.relation.reverse().lexmin_pw_multi_aff()

    def place_set(self, where: isl.Set) -> isl.Set:
        """Return the slots of a set of the member's threads and iterations."""
        points = self.member.restrict(where)
        return self.slots if self.member.points.is_subset(points) else sets.tidy(points.apply(self.relation))

    def place_function(self, function: isl.PwAff, slots: isl.Set) -> isl.PwAff:
        """Return a function of points as a function of these slots."""
        return sets.simplify(function.pullback_pw_multi_aff(self._point_in_slot), slots)


@dataclass(frozen=True, eq=False)
class PlacedTouch:
    """An access, in terms of slots."""

    placement: Placement
    touch: Touch

    @functools.cached_property
    def may(self) -> isl.Set:
        assert self.touch.access is not None
        return self.placement.place_set(self.touch.access.may)

    @functools.cached_property
    def must(self) -> isl.Set:
        assert self.touch.access is not None
        return self.placement.place_set(self.touch.access.must)

    @functools.cached_property
    def offset(self) -> isl.PwAff | None:
        offset = self.placement.member.offset(self.touch)
        return None if offset is None or self.may.is_empty() else self.placement.place_function(offset, self.may)

    @functools.cached_property
    def bytes(self) -> isl.Map:
        """From slots to the bytes that they may touch."""
        if self.offset is not None and self.touch.access is not None:
            return sets.bytes_at(self.offset, self.touch.access.site.size).intersect_domain(self.may)
        return self.placement.member.relation(self.touch).apply_domain(self.placement.relation)

    @functools.cached_property
    def moments(self) -> str:
        """From bytes to the moments at which they may be touched; as text, so that equal ones are proved once."""
        return str(self.bytes.reverse().apply_range(self.placement.schedule))
