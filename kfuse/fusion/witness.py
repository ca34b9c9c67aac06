"""Puts a conflict that would lose its order into words."""

import itertools

import islpy as isl

from kfuse.fusion.accesses import BufferAccess
from kfuse.fusion.isl import sets
from kfuse.fusion.members import Member
from kfuse.fusion.placement import PlacedAccess
from kfuse.fusion.refusal import Objection, Reason


def explain(first: PlacedAccess, second: PlacedAccess, in_order: isl.Map) -> Objection:
    """Name a pair of threads whose conflict falls outside the pairs of cells `in_order`."""
    earlier, later = first.placement, second.placement
    for access, member in ((second.access, later.member), (first.access, earlier.member)):
        if access.buffer is None:
            return Objection(
                Reason.UNKNOWN_POINTER, f"{member.name} {_verb(access)} through a pointer of unknown origin"
            )
    for (access, member), (other, rival) in itertools.permutations(
        [(second.access, later.member), (first.access, earlier.member)]
    ):
        if access.offset is None:
            action = f"{member.name} {_verb(access)} {member.unknown_place(access)}"
            return Objection(Reason.UNKNOWN_INDEX, f"{action}, and {rival.name} {_verb(other)} that array")

    writers, readers = earlier.member.relation(first.access), later.member.relation(second.access)
    conflicts = writers.apply_range(readers.reverse())
    lost = conflicts
    if earlier.turns and later.turns:
        lost = conflicts.subtract(earlier.graph.reverse().apply_range(in_order).apply_range(later.graph))
    one, other_one, remark = _choose_points(conflicts if lost.is_empty() else lost, earlier.member, later.member)
    (byte,) = sets.least(_bytes_of(one, writers).intersect(_bytes_of(other_one, readers)))
    index = (byte - second.access.base) // second.access.site.size
    element = f"{later.member.array_of(second.access)}[{index}]"
    return Objection(
        Reason.CROSS_THREAD_WRITE if second.access.writes else Reason.CROSS_THREAD_READ,
        f"{_thread(other_one, later.member)} {_verb(second.access)} {element}, "
        f"which {_thread(one, earlier.member)} {_verb(first.access)}{remark}",
    )


def _choose_points(pairs: isl.Map, earlier: Member, later: Member) -> tuple[list[int], list[int], str]:
    """Return the first pair of points whose threads have different ids, or else the first of all with a remark."""
    one, other = (each.footprint.evaluation.grid.positions(each.rank) for each in (earlier, later))
    namesakes = one.apply_range(other.reverse())
    pair, remark = sets.least(pairs.wrap()), ""
    if sets.single(pair).is_subset(namesakes.wrap().flatten()):
        if (strangers := pairs.subtract(namesakes)).is_empty():
            remark = ", and other accesses keep these two threads apart"
        else:
            pair = sets.least(strangers.wrap())
    return pair[: earlier.rank], pair[earlier.rank :], remark


def _bytes_of(point: list[int], relation: isl.Map) -> isl.Set:
    return sets.single(point).apply(relation)


def _thread(point: list[int], member: Member) -> str:
    return f"thread {member.footprint.evaluation.grid.name_thread(point)} of {member.name}"


def _verb(access: BufferAccess) -> str:
    return "updates" if access.reads and access.writes else "writes" if access.writes else "reads"
