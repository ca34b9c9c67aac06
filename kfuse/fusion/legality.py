"""The one check that decides whether placements are safe. It knows nothing of how they were found.

Two accesses conflict if they may touch the same byte and one writes. Launches order every conflict between two
members, so the fused kernel must too: on one thread in the original order, or in one block with a barrier between.
"""

import functools
import itertools
from collections.abc import Collection

import islpy as isl

from kfuse.fusion import sets
from kfuse.fusion.launch import Buffer
from kfuse.fusion.members import Member
from kfuse.fusion.placement import PlacedTouch, Placement
from kfuse.fusion.refusal import Objection, Reason
from kfuse.fusion.touches import Touch
from kfuse.fusion.witness import explain
from kfuse.ir.types import Int

_COMMUTING_ATOMICS = frozenset({"add", "sub", "and", "or", "xor", "min", "max", "umin", "umax"})


def check_member(placement: Placement, private: Collection[Buffer] = ()) -> Objection | None:
    """Refuse unless one member keeps its own meaning. Each thread has a copy of its own of the `private` buffers."""
    member, relation = placement.member, placement.relation
    lasts = bool(member.footprint.summary.outputs) or any(
        touch.writes and (touch.reads or touch.buffer not in private) for touch in member.touches
    )
    if not relation.is_injective() or (lasts and not _runs_once(placement)):
        return Objection(Reason.NO_PLACEMENT, f"the threads of {member.name} would not run exactly once each")
    return _check_split_threads(member)


def check_pair(earlier: Placement, later: Placement, private: Collection[Buffer] = ()) -> Objection | None:
    """Refuse unless every conflict between two members keeps its order."""
    if earlier.member.footprint.summary.prints and later.member.footprint.summary.prints:
        return Objection(Reason.OUTPUT_ORDER, f"{earlier.member.name} and {later.member.name} both print")
    for first, second in itertools.product(earlier.touches, later.touches):
        if not first.touch.may_conflict(second.touch):
            continue
        is_private = first.touch.buffer in private
        if is_private and first.touch.writes and second.touch.reads:
            is_safe = _finds_its_copy(first, second)
        else:
            is_safe = _keeps_order(first.moments, second.moments, is_private)
        if not is_safe:
            return explain(first, second, _in_order(earlier.moments.dim(sets.OUT)))
    return None


def _runs_once(placement: Placement) -> bool:
    return placement.relation.is_single_valued() and placement.member.points.is_equal(placement.relation.domain())


@functools.cache
def _in_order(rank: int, within_thread: bool = False) -> isl.Map:
    """Return the pairs of moments at which an earlier member certainly runs before a later one.

    With `within_thread`, return instead the pairs on one thread at which it does not.
    """
    block = "".join(f"b{axis}, " for axis in range(rank - 3))
    before = "p < q or (t = u and p = q and s <= r)"
    condition = f"t = u and not ({before})" if within_thread else before
    return isl.Map(f"{{ [{block}t, p, s] -> [{block}u, q, r] : {condition} }}")


@functools.lru_cache(maxsize=16384)
def _keeps_order(first: str, second: str, is_private: bool) -> bool:
    conflicts = isl.Map(first).reverse().apply_range(isl.Map(second))
    if is_private:
        return conflicts.is_disjoint(_in_order(conflicts.dim(sets.IN), within_thread=True))
    return conflicts.is_subset(_in_order(conflicts.dim(sets.IN)))


def _finds_its_copy(write: PlacedTouch, read: PlacedTouch) -> bool:
    """Whether each point that writes what a thread reads has run on that thread by then."""
    needed = write.placement.member.relation(write.touch).apply_range(isl.Map(read.moments))
    rank = needed.dim(sets.OUT)
    on_thread = _in_order(rank).equate(sets.IN, rank - 3, sets.OUT, rank - 3)
    return needed.is_subset(write.placement.moments.apply_range(on_thread))


@functools.lru_cache(maxsize=4096)
def _check_split_threads(member: Member) -> Objection | None:
    """Refuse if iterations of one thread conflict, since as points they may run in any order."""
    if not member.split:
        return None
    apart = isl.Map.lex_lt(member.points.get_space())
    for axis in range(member.thread_rank):
        apart = apart.equate(sets.IN, axis, sets.OUT, axis)
    for first, second in itertools.product(member.touches, repeat=2):
        if first.may_conflict(second) and not _commute(first, second):
            conflicts = member.relation(first).apply_range(member.relation(second).reverse())
            if not conflicts.is_disjoint(apart):
                return Objection(Reason.NO_PLACEMENT, f"the iterations of a loop in {member.name} depend on each other")
    return None


def _commute(first: Touch, second: Touch) -> bool:
    """Whether these are one integer atomic whose order cannot show. A map never uses what one returns in a loop."""
    assert first.access is not None
    atomic = first.access.site.instruction
    return first is second and atomic.predicate in _COMMUTING_ATOMICS and isinstance(atomic.type, Int)
