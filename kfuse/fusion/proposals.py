"""Guesses at good placements of a map on a row of cells. Nothing here needs to be right: legality has the last word."""

import collections
import math
from collections.abc import Iterator, Sequence

import islpy as isl

from kfuse.fusion import sets
from kfuse.fusion.members import Member
from kfuse.fusion.placement import PlacedTouch, Placement, independent_cells
from kfuse.fusion.touches import Touch

_MOST_PROPOSALS = 6
_MOST_TURNS = 16


def propose(member: Member, placed: Sequence[Placement]) -> Iterator[Placement]:
    """Yield placements beside those of `placed`, the most promising first."""
    seen: list[isl.Map] = []
    for relation in _relations(member, placed):
        relation = relation.intersect_domain(member.points)
        if any(relation.is_equal(other) for other in seen):
            continue
        seen.append(relation)
        placement = Placement(member, relation, independent_cells(1))
        if _is_usable(placement):
            yield placement
        if len(seen) == _MOST_PROPOSALS:
            break
    yield Placement(member, _in_thread_order(member), independent_cells(1))


def _is_usable(placement: Placement) -> bool:
    relation = placement.relation
    is_complete = placement.member.points.is_subset(relation.domain())
    return is_complete and relation.is_bijective() and len(placement.turns) <= _MOST_TURNS


def _relations(member: Member, placed: Sequence[Placement]) -> Iterator[isl.Map]:
    shared = [
        (touch, offset, other)
        for touch in member.touches
        if (offset := member.offset(touch)) is not None
        for placement in reversed(placed)
        for other in placement.touches
        if touch.may_overlap(other.touch) and other.offset is not None
    ]
    shared.sort(key=lambda each: (not each[0].may_conflict(each[2].touch), abs(each[0].span[0] - each[2].touch.span[0])))
    for touch, offset, other in shared:
        yield _beside(member, touch, offset, other)
    yield from _in_memory_order(member)


def _beside(member: Member, touch: Touch, offset: isl.PwAff, other: PlacedTouch) -> isl.Map:
    """Put each point in the cell whose access `other` has its bytes, or would have if it went on that far."""
    assert other.offset is not None and touch.access is not None
    form = sets.as_linear(other.offset)
    if form is None or not (stride := form[0][0]):
        cells = member.relation(touch).apply_range(other.bytes.reverse()).project_out(sets.OUT, 1, 1)
        return cells.flat_range_product(sets.constant(member.rank, 0).as_map())
    distance = sets.plus(offset, -form[1])
    cell = sets.floor_divide(distance, abs(stride))
    turn = sets.floor_divide(distance.mod_val(sets.val(abs(stride))), touch.access.site.size)
    return _slots(cell if stride > 0 else cell.neg(), turn)


def _in_memory_order(member: Member) -> Iterator[isl.Map]:
    """Put neighbouring addresses in neighbouring cells, for the order that most of the traffic agrees on."""
    votes: collections.Counter[str] = collections.Counter()
    orders = {}
    for touch in member.touches:
        if (offset := member.offset(touch)) is None or touch.access is None:
            continue
        starts = member.points.apply(offset.as_map())
        if (extent := sets.extent(starts)) is None or extent[0] == extent[1]:
            continue
        form = sets.as_linear(offset)
        stride = math.gcd(*form[0]) if form else sets.number(starts.detect_equalities().get_stride(0))
        cell = sets.floor_divide(sets.plus(offset, -extent[0]), stride)
        if (extent[1] - extent[0]) // stride < 2 * sets.box_volume(member.points):  # or most cells would be idle
            orders[str(cell)] = cell
            votes[str(cell)] += touch.access.site.size * (1 + touch.writes)
    for key, _ in votes.most_common():
        yield _slots(orders[key], sets.constant(member.rank, 0))


def _in_thread_order(member: Member) -> isl.Map:
    """Number the points as the author's grid does, one iteration of its loops after another."""
    coefficients, first, stride = [0] * member.rank, 0, 1
    for axis in (*reversed(range(member.thread_rank)), *reversed(range(member.thread_rank, member.rank))):
        low, high = sets.extent(member.points, axis) or (0, 0)
        coefficients[axis], first, stride = stride, first + low * stride, stride * (high - low + 1)
    return _slots(sets.linear(coefficients, -first), sets.constant(member.rank, 0)).intersect_domain(member.points)


def _slots(cell: isl.PwAff, turn: isl.PwAff) -> isl.Map:
    return sets.stack([cell, turn]).as_map()
