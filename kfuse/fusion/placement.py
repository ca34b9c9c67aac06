"""Where a member's points run in the fused kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import islpy as isl

from kfuse.fusion.accesses import BufferAccess
from kfuse.fusion.analysis.summary import Site
from kfuse.fusion.cell_space import AFTER_LOOP, BEFORE_LOOP
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.coalescing import coalesce
from kfuse.fusion.isl.runs import united
from kfuse.fusion.members import Member


@dataclass(frozen=True, eq=False)
class Turn:
    """One copy of a member's body: each of `cells` runs the one point that `graph` relates it to."""

    member: Member
    graph: isl.Map
    cells: isl.Set

    @classmethod
    def of(cls, member: Member, graph: isl.Map) -> Turn:
        """Return the turn that runs, in each cell, the first of the points that a relation gives it."""
        return cls(member, *_first_points(graph))

    @classmethod
    def on(cls, member: Member, point: isl.PwMultiAff, cells: isl.Set) -> Turn:
        """Return the turn on those of `cells` for which a function gives one of the member's points."""
        cells = sets.tidy(member.points.preimage_pw_multi_aff(point).intersect(cells))
        return cls(member, point.as_map().intersect_domain(cells), cells)

    @functools.cached_property
    def point(self) -> isl.PwMultiAff:
        """`graph` as a function, which goes on beyond `cells` where it can."""
        return _as_function(self.graph, self.cells)

    @functools.cached_property
    def accesses(self) -> dict[BufferAccess, TurnAccess]:
        every = (TurnAccess(self, access) for access in self.member.accesses)
        return {each.access: each for each in every if not each.may.is_empty()}

    def cells_of(self, points: isl.Set) -> isl.Set:
        """Return the cells that run these points; `cells` itself where that is all."""
        if points is self.member.points:
            return self.cells
        cells = self.graph.intersect_range(points).domain()
        return self.cells if self.cells.is_subset(cells) else sets.tidy(cells)

    def function(self, of_points: isl.PwAff, cells: isl.Set) -> isl.PwAff:
        """Return a function of the point as one of the cell, which holds on `cells`."""
        form = _linear_form(self.graph, of_points, cells)
        return form.function if form else sets.simplify(of_points.pullback_pw_multi_aff(self.point), cells)


@dataclass(frozen=True, eq=False)
class TurnAccess:
    """An access of one turn, in terms of cells."""

    turn: Turn
    access: BufferAccess

    @property
    def site(self) -> Site:
        return self.access.site

    @functools.cached_property
    def may(self) -> isl.Set:
        return self.turn.cells_of(self.turn.member.reach[self.access].may)

    @functools.cached_property
    def must(self) -> isl.Set:
        return self.turn.cells_of(self.turn.member.reach[self.access].must)

    @functools.cached_property
    def offset(self) -> isl.PwAff | None:
        offset = self.turn.member.offset(self.access)
        return None if offset is None else self.turn.function(offset, self.may)

    @functools.cached_property
    def form(self) -> sets.Form | None:
        """The offset, if it is linear."""
        return None if self.offset is None else sets.as_linear(self.offset)

    @functools.cached_property
    def bytes(self) -> isl.Map:
        """From cells to the bytes that they may touch."""
        if self.offset is not None:
            return sets.bytes_at(self.offset, self.site.size).intersect_domain(self.may)
        return self.turn.graph.apply_range(self.turn.member.relation(self.access))


@dataclass(frozen=True, eq=False)
class Placement:
    """Where all of a member's points run. A point that is in several turns or cells is recomputed."""

    member: Member
    turns: tuple[Turn, ...]
    inside: Placement | None = None
    """The later member at the top of whose loop this one runs."""

    @classmethod
    def of(cls, member: Member, graphs: Iterable[isl.Map], inside: Placement | None = None) -> Placement:
        return cls(member, tuple(Turn.of(member, graph) for graph in graphs if not graph.is_empty()), inside)

    @functools.cached_property
    def accesses(self) -> tuple[PlacedAccess, ...]:
        return tuple(PlacedAccess(self, access) for access in self.member.accesses)

    @functools.cached_property
    def graph(self) -> isl.Map:
        """From cells to the points that they run. There must be a turn."""
        return coalesce(functools.reduce(isl.Map.union, (turn.graph for turn in self.turns)))

    def runs(self, wanted: isl.Map) -> bool:
        """Whether each cell runs the points that a relation gives it. Mostly one turn does, which is quick to show."""
        example = isl.Map.from_basic_map(wanted.sample())  # which rules out most turns cheaply
        if any(not example.is_disjoint(turn.graph) and sets.is_subset(wanted, turn.graph) for turn in self.turns):
            return True
        return len(self.turns) > 1 and wanted.is_subset(self.graph)

    @functools.cached_property
    def bounds(self) -> list[list[tuple[int, int]]]:
        """The bounding box of each turn's cells."""
        return [sets.bounds(turn.cells) for turn in self.turns]

    @functools.cached_property
    def iteration(self) -> Turn | None:
        """For a block kernel, the first loop that others can be placed in, as a turn whose cells have steps."""
        member, evaluation = self.member, self.member.footprint.evaluation
        reads = (each for each in member.footprint.accesses if each.site.reads and each.offset is not None)
        loop = next((each.loops[0] for each in reads if len(each.loops) == 1), None)
        if not member.is_block or loop not in evaluation.countable or not self.turns:
            return None
        assert loop is not None
        (turn,), view = self.turns, Member(member.launch, member.footprint, (loop,))
        *thread, step = sets.identity(sets.rank_of(turn.cells))
        without_step = sets.stack([*thread, sets.constant(len(thread) + 1, 0)])
        point = turn.point.pullback_pw_multi_aff(without_step).flat_range_product(sets.stack([step]))
        return Turn.on(view, point, turn.cells.preimage_pw_multi_aff(without_step))


@dataclass(frozen=True, eq=False)
class PlacedAccess:
    """An access of all turns together."""

    placement: Placement
    access: BufferAccess

    @functools.cached_property
    def in_turns(self) -> list[TurnAccess]:
        return [turn.accesses[self.access] for turn in self.placement.turns if self.access in turn.accesses]

    @functools.cached_property
    def in_iteration(self) -> TurnAccess | None:
        """The access as `Placement.iteration` makes it, if it lies in that loop."""
        iteration, access = self.placement.iteration, self.access.pattern
        if iteration is None or access is None or access.loops[:1] != iteration.member.split:
            return None
        return next((each for each in iteration.accesses.values() if each.access.pattern is access), None)

    @functools.cached_property
    def cells(self) -> str | None:
        """From bytes to the cells that may touch them, if any do; as text, so that equal ones are proved once."""
        relations = [each.bytes for each in ([self.in_iteration] if self.in_iteration else self.in_turns)]
        if self.placement.iteration is not None and self.in_iteration is None:
            step = self._step_outside_loop(self.placement.iteration)
            relations = [_at_step(relation, step) for relation in relations]
        return sets.text(united(relations).reverse()) if relations else None

    def _step_outside_loop(self, iteration: Turn) -> int:
        """Return a step that orders an access outside the kernel's loop before or after all its iterations."""
        flow, (loop,) = iteration.member.footprint.code.flow, iteration.member.split
        label = flow.home[self.access.site.instruction]
        return AFTER_LOOP if flow.order.index(label) > flow.order.index(loop.header) else BEFORE_LOOP


@sets.remembered
def _first_points(graph: isl.Map) -> tuple[isl.Map, isl.Set]:
    """Return the relation of each cell to the first of its points, and the cells that have any."""
    return graph if graph.is_single_valued() else graph.lexmin(), sets.tidy(graph.domain())


@sets.remembered
def _as_function(graph: isl.Map, cells: isl.Set) -> isl.PwMultiAff:
    return sets.simplify_tuple(sets.lexmin(graph), cells)


@sets.remembered
def _linear_form(graph: isl.Map, of_points: isl.PwAff, cells: isl.Set) -> sets.Form | None:
    """A linear result is found from the relation, which spares inverting an intricate one."""
    return sets.linear_hull(graph.intersect_domain(cells).apply_range(of_points.as_map()))


def _at_step(relation: isl.Map, step: int) -> isl.Map:
    axis = relation.dim(sets.IN) - 1
    return relation.eliminate(sets.IN, axis, 1).fix_val(sets.IN, axis, sets.val(step))
