"""Placements of a map on a row of independent cells."""

import collections
import math
from collections.abc import Iterator, Sequence

import islpy as isl

from kfuse.fusion.cell_space import ROW
from kfuse.fusion.isl import sets
from kfuse.fusion.members import Member
from kfuse.fusion.placement import Placement
from kfuse.fusion.search.following import follow, follow_in_part, in_turns, neighbours
from kfuse.fusion.search.regularity import is_regular

_MOST_NEIGHBOURS = 4


def propose_on_row(member: Member, placed: Sequence[Placement]) -> Iterator[Placement | None]:
    """Yield placements beside those of `placed`, the most promising first."""
    for access, other in neighbours(member, placed)[:_MOST_NEIGHBOURS]:
        source = next(iter(other.in_turns), None)
        form = source and source.form
        if form and (stride := form.coefficients[0]) and access.pattern is not None:
            offset = member.offset(access)
            assert offset is not None
            yield _on_stream(member, sets.plus(offset, -form.constant), stride, access.pattern.site.size)
    yield from follow(member, placed, ROW.cells)
    orders = [*memory_orders(member), thread_order(member)]
    for cell in orders:
        yield in_turns(member, [cell], sets.constant(member.rank, 0))
    yield from follow_in_part(member, placed, orders[0])


def _on_stream(member: Member, distance: isl.PwAff, stride: int, size: int) -> Placement | None:
    """Put each point in the cell whose stretch of a stream has its bytes, or would have if it went on that far."""
    cell = sets.floor_divide(distance, abs(stride))
    turn = sets.floor_divide(distance.mod_val(sets.val(abs(stride))), size)
    return in_turns(member, [cell if stride > 0 else cell.neg()], turn)


def memory_orders(member: Member) -> list[isl.PwAff]:
    """Return numberings of the points by address, first the one that most of the traffic agrees on."""
    votes: collections.Counter[str] = collections.Counter()
    orders = {}
    for access in member.accesses:
        if (offset := member.offset(access)) is None or access.pattern is None or not is_regular(access):
            continue
        starts = member.points.apply(offset.as_map())
        if (extent := sets.extent(starts)) is None or extent[0] == extent[1]:
            continue
        form = sets.as_linear(offset)
        stride = math.gcd(*form.coefficients) if form else sets.number(starts.detect_equalities().get_stride(0))
        cell = sets.floor_divide(sets.plus(offset, -extent[0]), stride)
        if (extent[1] - extent[0]) // stride < 2 * member.size:  # or most cells would be idle
            orders[key := sets.text(cell)] = cell
            votes[key] += access.pattern.site.size * (1 + access.writes)
    ranked = (orders[key] for key, _ in votes.most_common())
    return [cell for cell in ranked if cell.as_map().intersect_domain(member.points).is_injective()]


def thread_order(member: Member) -> isl.PwAff:
    """Number the points as the author's grid does, one iteration of its loops after another."""
    axes = [*range(member.thread_rank, member.rank), *range(member.thread_rank)]
    box = sets.bounds(member.points)
    coordinates = [sets.plus(sets.coordinate(member.rank, axis), -box[axis][0]) for axis in axes]
    return sets.flatten(coordinates, [box[axis][1] - box[axis][0] + 1 for axis in axes])
