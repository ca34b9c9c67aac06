"""The copies of members' bodies that one thread runs, in order."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import islpy as isl

from kfuse.fusion import sets
from kfuse.fusion.analysis.summary import Site
from kfuse.fusion.placement import PlacedTouch, Placement


@dataclass(frozen=True, eq=False)
class Instance:
    """One slot of one member, for each thread of a region. Its sets and functions are over those threads."""

    index: int
    """The member's place in its group."""
    placement: Placement
    slot: isl.PwMultiAff
    region: isl.Set

    def threads(self, slots: isl.Set) -> isl.Set:
        return slots.preimage_pw_multi_aff(self.slot).intersect(self.region).coalesce()

    def function(self, of_slots: isl.PwAff) -> isl.PwAff:
        return of_slots.pullback_pw_multi_aff(self.slot)

    @functools.cached_property
    def active(self) -> isl.Set:
        return self.threads(self.placement.slots)

    @functools.cached_property
    def uses(self) -> tuple[Use, ...]:
        uses = (Use(self, placed) for placed in self.placement.touches)
        return tuple(use for use in uses if not use.may.is_empty())


@dataclass(frozen=True, eq=False)
class Use:
    """One access of an instance."""

    instance: Instance
    placed: PlacedTouch

    @property
    def site(self) -> Site:
        assert self.placed.touch.access is not None
        return self.placed.touch.access.site

    @functools.cached_property
    def may(self) -> isl.Set:
        return self._threads(self.placed.may)

    @functools.cached_property
    def must(self) -> isl.Set:
        return self._threads(self.placed.must)

    @functools.cached_property
    def offset(self) -> isl.PwAff | None:
        offset = self.placed.offset
        return None if offset is None else sets.simplify(self.instance.function(offset), self.may)

    @functools.cached_property
    def bytes(self) -> isl.Map:
        return self.placed.bytes.preimage_domain_pw_multi_aff(self.instance.slot).intersect_domain(self.may)

    def _threads(self, slots: isl.Set) -> isl.Set:
        return self.instance.active if slots is self.instance.placement.slots else self.instance.threads(slots)


def instantiate(
    placements: Sequence[Placement], cells: Sequence[Sequence[isl.PwAff]], region: isl.Set
) -> list[Instance]:
    """Return the instances of threads that each run `cells`, member by member, leaving out those that never run."""
    rank = sets.rank_of(region)
    instances = (
        Instance(index, placement, sets.stack([*cell, sets.constant(rank, turn)]), region)
        for index, placement in enumerate(placements)
        for cell in cells
        for turn in placement.turns
    )
    return [instance for instance in instances if not instance.active.is_empty()]
