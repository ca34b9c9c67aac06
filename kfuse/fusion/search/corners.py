"""Gathers the few cells of a row that conflict with each other into one.

Two edge kernels meet in all four corners, which ties together points that each of them had in different cells.
"""

import itertools
from collections.abc import Sequence

import islpy as isl

from kfuse.fusion.cell_space import ROW
from kfuse.fusion.isl import sets
from kfuse.fusion.members import Member
from kfuse.fusion.placement import Placement
from kfuse.fusion.search.following import neighbours

_MOST_CELLS = 8
_SAMPLES = _MOST_CELLS // 2 + 1  # enough to exceed that, if each ties two cells


def ties_cells(member: Member, placed: Sequence[Placement], more_than: int = 0) -> bool:
    """Whether some of a map's points each conflict with several cells of a row, as a stencil's do.

    A point runs in one cell, so no placement is then legal unless those cells are gathered. Only a few points are
    tried, so False proves nothing.
    """
    conflicts = [
        (member.relation(access), sets.parse_relation(other.cells))
        for access, other in neighbours(member, placed)
        if access.may_conflict(other.access) and other.cells
    ]
    tied: set[int] = set()
    box = sets.bounds(member.points)
    for k in range(1, _SAMPLES + 1):
        point = sets.single(low + (high - low) * k // (_SAMPLES + 1) for low, high in box)
        met = (sets.ascending(point.apply(to_bytes).apply(to_cells)) for to_bytes, to_cells in conflicts)
        if len(cells := {cell for each in met for cell in itertools.islice(each, more_than + 2)}) > 1:
            tied |= cells
        if len(tied) > more_than:
            return True
    return False


def is_beyond_gathering(member: Member, placed: Sequence[Placement]) -> bool:
    """Whether `gather` would find too many cells, wherever the member is placed."""
    return ties_cells(member, placed, more_than=_MOST_CELLS)


def gather(placements: Sequence[Placement], new: Placement) -> list[Placement] | None:
    """Return all placements anew, unless `new`, which is among them, conflicts across too many cells."""
    cells: set[int] = set()
    most = min(_MOST_CELLS, new.member.size // 2)  # a kernel whose threads all conflict has no corners
    others = (access for placement in placements if placement is not new for access in placement.accesses)
    for one, other in itertools.product(new.accesses, others):
        if one.cells and other.cells and one.access.may_conflict(other.access):
            meeting = sets.parse_relation(one.cells).reverse().apply_range(sets.parse_relation(other.cells))
            apart = meeting.subtract(sets.parse_relation(ROW.same_cell))
            cells.update(itertools.islice(sets.ascending(apart.domain().union(apart.range())), most + 1))
            if len(cells) > most:
                return None
    return [_gathered(placement, sorted(cells)) for placement in placements] if cells else None


def _gathered(placement: Placement, cells: list[int]) -> Placement:
    home, *others = (sets.single([cell]) for cell in cells)
    stay = (turn.graph.subtract_domain(sets.union(others, 1)) for turn in placement.turns)
    moved = (isl.Map.from_domain_and_range(home, cell.apply(turn.graph)) for turn in placement.turns for cell in others)
    return Placement.of(placement.member, [*stay, *moved])
