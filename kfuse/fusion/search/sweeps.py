"""Places the launches of a time loop on the sites that they write."""

from collections.abc import Iterator, Sequence

import islpy as isl

from kfuse.fusion.accesses import BufferAccess
from kfuse.fusion.group import enclose
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.coalescing import coalesce
from kfuse.fusion.members import Member
from kfuse.fusion.placement import Turn
from kfuse.fusion.refusal import Objection, Reason
from kfuse.fusion.search.fields import Fields
from kfuse.fusion.search.periods import Repeat
from kfuse.fusion.time_loop import MOST_RADIUS, Box, Read, Shift, Stage, Sweep, TimeLoop

_MOST_SHIFTS = 32
_FURTHEST = 2 * MOST_RADIUS  # a periodic ghost layer is copied across both sets of layers


class _Unplaceable(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        self.objection = Objection(reason, detail)


def propose_loop(members: Sequence[Member], fields: Fields, repeat: Repeat) -> TimeLoop | Objection:
    """Return a period's members as sweeps over some fields, or what keeps one from being that."""
    sites = {
        access: sites_of(member, access, fields) for member in members for access in member.accesses if access in fields
    }
    box = tuple(enclose(sets.bounds(each.range()) for each in sites.values()))
    if not box:
        return Objection(Reason.NO_PLACEMENT, "its accesses fit no grid")
    try:
        stages = tuple(Stage(member, tuple(_sweeps(member, fields, sites, box))) for member in members)
    except _Unplaceable as failure:
        return failure.objection
    every = tuple(dict.fromkeys(fields.values()))
    return TimeLoop(
        box, every, stages, frozenset(each for each in every if each.buffer in repeat.temporaries), repeat.moving
    )


def sites_of(member: Member, access: BufferAccess, fields: Fields) -> isl.Map:
    """Return the relation from a member's points to the sites that an access touches."""
    offset = member.offset(access)
    assert offset is not None
    offsets = offset.as_map().intersect_domain(member.reach[access].may)
    return _solved(offsets, fields[access].layout)


@sets.remembered
def _solved(offsets: isl.Map, layout: isl.Map) -> isl.Map:
    return coalesce(offsets.apply_range(layout.reverse()).detect_equalities())


def _sweeps(member: Member, fields: Fields, sites: dict[BufferAccess, isl.Map], box: Box) -> Iterator[Sweep]:
    on_sites = [access for access in member.accesses if access in fields]
    if not on_sites:
        raise _Unplaceable(Reason.NO_PLACEMENT, f"{member.name} touches none of the grid's arrays")
    turns: list[tuple[isl.Map, list[BufferAccess]]] = []
    for write in (access for access in on_sites if access.writes):
        for index, (known, writes) in enumerate(turns):
            if (both := coalesce(known.union(sites[write]))).is_bijective():
                turns[index] = both, [*writes, write]
                break
        else:
            turns.append((sites[write], [write]))
    outputs = [access for access in member.accesses if access.writes and access not in fields]
    for index, (graph, writes) in enumerate(turns or [(sites[on_sites[0]], [])]):
        turn, kept = Turn.of(member, graph.reverse()), outputs * (index == 0)
        needed = member.reads_behind([*writes, *kept])
        reads = {each: Read(fields[each], _shifts(turn, each, sites[each], box)) for each in needed if each in fields}
        in_memory = (*(each for each in needed if each not in fields), *kept)
        yield Sweep(turn, {each: fields[each] for each in writes}, reads, in_memory)


def _shifts(turn: Turn, read: BufferAccess, sites: isl.Map, box: Box) -> dict[Shift, isl.Set]:
    """Sort a turn's sites by the neighbour that they read."""
    left, shifts = turn.graph.apply_range(sites), dict[Shift, isl.Set]()
    for _ in range(_MOST_SHIFTS):
        if left.is_empty():
            return shifts
        distance = sets.sample(left.deltas())
        shift = tuple(_shortest(step, high - low + 1) for step, (low, high) in zip(distance, box, strict=True))
        if max(map(abs, shift)) > _FURTHEST:
            break
        readers = left.intersect(sets.translation(distance)).domain()
        shifts[shift] = sets.tidy(readers.union(shifts.get(shift, sets.empty(len(box)))))
        left = left.subtract_domain(shifts[shift])
    name, array = turn.member.name, turn.member.array_of(read)
    raise _Unplaceable(Reason.CROSS_THREAD_READ, f"{name} reads {array} more than {_FURTHEST} sites from its own")


def _shortest(step: int, extent: int) -> int:
    return (step + extent // 2) % extent - extent // 2
