"""The copies of members' bodies that one thread runs, in order."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import islpy as isl

from kfuse.fusion.accesses import BufferAccess
from kfuse.fusion.analysis.summary import Site
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.budgets import one_question
from kfuse.fusion.isl.coalescing import coalesce
from kfuse.fusion.placement import Placement, Turn, TurnAccess

MemberAccess = tuple[int, BufferAccess]
"""An access of the member that has this place in its group."""


@dataclass(frozen=True, eq=False)
class Instance:
    """One turn in one cell, for each thread of a region. Its sets and functions are over those threads."""

    index: int
    """The member's place in its group."""
    turn: Turn
    cell: isl.PwMultiAff
    region: isl.Set

    @functools.cached_property
    def cell_forms(self) -> tuple[sets.Form, ...] | None:
        """The cell's coordinates, if all are linear."""
        forms = [sets.as_linear(self.cell.get_at(axis)) for axis in range(self.cell.dim(sets.OUT))]
        return tuple(filter(None, forms)) if all(forms) else None

    def threads(self, cells: isl.Set) -> isl.Set:
        """Return the threads of the region that run these cells."""
        return self.active if cells is self.turn.cells else self._threads(cells)

    def runs_any(self, points: isl.Set) -> bool:
        """Whether some thread runs one of these points. To say which threads do can cost isl minutes."""
        return not self._points.is_disjoint(points)

    @functools.cached_property
    def _points(self) -> isl.Set:
        return self.active.apply(self.cell.as_map()).apply(self.turn.graph)

    def function(self, of_cells: isl.PwAff, threads: isl.Set) -> isl.PwAff:
        """Return a function of the cell as one of the thread, which holds on `threads`."""
        return sets.simplify(of_cells.pullback_pw_multi_aff(self.cell), threads)

    @functools.cached_property
    def active(self) -> isl.Set:
        """The threads that run this copy."""
        return self._threads(self.turn.cells)

    @functools.cached_property
    def uses(self) -> tuple[Use, ...]:
        uses = (Use(self, source) for source in self.turn.accesses.values())
        return tuple(use for use in uses if not use.may.is_empty())

    def _threads(self, cells: isl.Set) -> isl.Set:
        threads = cells.preimage_pw_multi_aff(self.cell)
        with one_question() if threads.involves_locals() or self.region.involves_locals() else nullcontext():
            return self.region if self.region.is_subset(threads) else coalesce(threads.intersect(self.region))


@dataclass(frozen=True, eq=False)
class Use:
    """One access of an instance."""

    instance: Instance
    source: TurnAccess

    @property
    def access(self) -> BufferAccess:
        return self.source.access

    @property
    def site(self) -> Site:
        return self.source.site

    @property
    def key(self) -> MemberAccess:
        return self.instance.index, self.access

    @functools.cached_property
    def may(self) -> isl.Set:
        return self.instance.threads(self.source.may)

    @functools.cached_property
    def must(self) -> isl.Set:
        return self.instance.threads(self.source.must)

    @functools.cached_property
    def offset(self) -> isl.PwAff | None:
        if self._composed is not None:
            return self._composed.function
        return None if self.source.offset is None else self.instance.function(self.source.offset, self.may)

    @functools.cached_property
    def form(self) -> sets.Form | None:
        """The offset, if it is linear."""
        return self._composed or (None if self.offset is None else sets.as_linear(self.offset))

    @functools.cached_property
    def _composed(self) -> sets.Form | None:
        form, cell = self.source.form, self.instance.cell_forms
        return sets.compose(form, cell) if form and cell else None

    @functools.cached_property
    def bytes(self) -> isl.Map:
        return self.source.bytes.preimage_domain_pw_multi_aff(self.instance.cell).intersect_domain(self.may)


def instantiate(
    placements: Iterable[tuple[int, Placement]], cells: Sequence[Sequence[isl.PwAff]], region: isl.Set
) -> list[Instance]:
    """Return the instances of threads that each run `cells`, member by member, leaving out those that never run."""
    functions = [sets.stack(cell) for cell in cells]
    instances = (
        Instance(index, turn, cell, region)
        for index, placement in placements
        for cell in functions
        for turn in placement.turns
    )
    return [instance for instance in instances if not instance.active.is_empty()]


def uses_of(instances: Iterable[Instance]) -> list[Use]:
    return [use for instance in instances for use in instance.uses]
