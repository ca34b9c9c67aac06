"""The one check that decides whether placements are safe. It knows nothing of how they were found.

Two accesses conflict if they may touch the same byte and one writes. Launches order every conflict between two
members, so the fused kernel must too: on one thread in the original order, or in one block with a barrier between.
"""

import functools
import itertools
import math
from collections.abc import Collection, Sequence

import islpy as isl
import networkx as nx

from kfuse.fusion.accesses import BufferAccess
from kfuse.fusion.analysis.divergence import exits_early
from kfuse.fusion.analysis.obstacles import uses_an_atomics_result
from kfuse.fusion.cell_space import CellSpace, Order
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.coalescing import coalesce
from kfuse.fusion.isl.runs import in_runs
from kfuse.fusion.launch import Buffer
from kfuse.fusion.members import Member
from kfuse.fusion.placement import PlacedAccess, Placement
from kfuse.fusion.refusal import Objection, Reason
from kfuse.fusion.witness import explain
from kfuse.ir.types import Int
from kfuse.memos import memoized

COMMUTING_ATOMICS = frozenset({"add", "sub", "and", "or", "xor", "min", "max", "umin", "umax"})


def check_member(placement: Placement, space: CellSpace, private: Collection[Buffer] = ()) -> Objection | None:
    """Refuse unless one member keeps its own meaning. Each cell has a copy of its own of the `private` buffers."""
    member = placement.member
    if not is_recomputable(member, private) and not _runs_once(placement):
        return Objection(Reason.NO_PLACEMENT, f"the threads of {member.name} would not run exactly once each")
    if not all(turn.cells.is_subset(_cells_for(placement, space)) for turn in placement.turns):
        return Objection(Reason.NO_PLACEMENT, f"{member.name} has work for threads that the fused kernel lacks")
    if member.is_block and not _keeps_its_blocks(placement, space):
        return Objection(
            Reason.BLOCK_KERNEL, f"{member.name} has {member.footprint.summary.constraint}, and needs its own blocks"
        )
    if any(copies_of(member, buffer) is None for buffer in private):
        return Objection(Reason.NO_PLACEMENT, f"{member.name} writes over different results in different threads")
    return check_split(member)


def check_pair(
    earlier: Placement, later: Placement, order: Order, private: Collection[Buffer] = ()
) -> Objection | None:
    """Refuse unless every conflict between two members falls on a pair of cells that is in `order`."""
    if earlier.member.footprint.summary.prints and later.member.footprint.summary.prints:
        return Objection(Reason.OUTPUT_ORDER, f"{earlier.member.name} and {later.member.name} both print")
    if exits_early(earlier.member.footprint):
        detail = f"some threads of {earlier.member.name} may leave before a barrier or a warp operation"
        return Objection(Reason.EARLY_EXIT, f"{detail}, so nothing can follow it")
    conflict = lost_conflict(earlier, later, order, private)
    return conflict and explain(*conflict, sets.parse_relation(order))


def lost_conflict(
    earlier: Placement, later: Placement, order: Order, private: Collection[Buffer] = ()
) -> tuple[PlacedAccess, PlacedAccess] | None:
    """Return the first pair of accesses that conflict on cells outside `order`."""
    for first, second in itertools.product(earlier.accesses, later.accesses):
        if not first.access.may_conflict(second.access):
            continue
        if first.access.buffer not in private:
            is_safe = is_ordered(first, second, order)
        else:  # within a cell the order is the program's, and other cells have other copies
            is_safe = not (first.access.writes and second.access.reads) or _finds_its_copy(first, second)
        if not is_safe:
            return first, second
    return None


def is_recomputable(member: Member, private: Collection[Buffer]) -> bool:
    """Whether a point may run several times, or never: all that it does is store to private buffers."""
    writes = (access for access in member.accesses if access.writes)
    is_quiet = not member.is_block and not member.footprint.summary.outputs
    return is_quiet and all(access.buffer in private and not access.reads for access in writes)


@memoized(4096)
def copies_of(member: Member, buffer: Buffer) -> dict[BufferAccess, int] | None:
    """Number the copies that a point keeps of a private buffer. Writes that may hit the same bytes share a copy, so
    that the last one counts. Return None if a point may then put two different places into one copy."""
    writes = [access for access in member.accesses if access.writes and access.buffer == buffer]
    overlaps: nx.Graph[BufferAccess] = nx.Graph()
    overlaps.add_nodes_from(writes)
    overlaps.add_edges_from(pair for pair in itertools.combinations(writes, 2) if _overlap_in_a_point(member, *pair))
    sharing = list(nx.connected_components(overlaps))
    for first, second in (pair for accesses in sharing for pair in itertools.combinations(accesses, 2)):
        both = member.reach[first].may.intersect(member.reach[second].may)
        if not member.relation(first).intersect_domain(both).is_subset(member.relation(second)):
            return None
    return {access: number for number, accesses in enumerate(sharing) for access in accesses}


def _overlap_in_a_point(member: Member, first: BufferAccess, second: BufferAccess) -> bool:
    return first.may_overlap(second) and not member.relation(first).is_disjoint(member.relation(second))


def is_ordered(first: PlacedAccess, second: PlacedAccess, order: Order) -> bool:
    """Whether every two cells in which these accesses share a byte are in `order`."""
    return first.cells is None or second.cells is None or _is_ordered(first.cells, second.cells, order)


@functools.lru_cache(maxsize=16384)
def _is_ordered(first: str, second: str, order: Order) -> bool:
    earlier, later, in_order = map(sets.parse_relation, (first, second, order))
    return earlier.reverse().apply_range(later).is_subset(in_order)


def _finds_its_copy(write: PlacedAccess, read: PlacedAccess) -> bool:
    """Whether each point that writes what a cell reads also runs in that cell."""
    writers = write.placement.member.relation(write.access)
    needed = read.placement.member.relation(read.access).apply_range(writers.reverse())
    wanted = (turn.graph.apply_range(needed) for turn in read.placement.turns)
    return all(each.is_empty() or write.placement.runs(each) for each in wanted)


def _runs_once(placement: Placement) -> bool:
    return _cover_once(placement.member.points, *(turn.graph for turn in placement.turns))


@sets.remembered
def _cover_once(points: isl.Set, *graphs: isl.Map) -> bool:
    """Whether the relations from cells to points give each of some points one cell, and give no other.

    Gaps between rows make that hard. But relations that fill them, and are the same elsewhere, can stand in.
    """
    if sets.rank_of(points) == 1 and points.involves_locals():
        solids = [coalesce(graph.remove_divs()) for graph in graphs]
        if all(solid.intersect_range(points).is_equal(graph) for solid, graph in zip(solids, graphs, strict=True)):
            left = _left_by(points.remove_divs(), solids)
            if left is not None and left.is_disjoint(points):
                return True
    left = _left_by(points, graphs)
    return left is not None and left.is_empty()


def _left_by(missing: isl.Set, graphs: Sequence[isl.Map]) -> isl.Set | None:
    """Return the points that get no cell, or None if one gets two, or is none of those `missing`."""
    for graph in in_runs(graphs):
        points = graph.range()
        if not (graph.is_injective() and points.is_subset(missing)):
            return None
        missing = sets.tidy(missing.subtract(points))
    return missing


def _cells_for(placement: Placement, space: CellSpace) -> isl.Set:
    """Return the cells that certainly run: all of the space, or the iterations of the loop that a member is in."""
    if placement.inside is None:
        return space.cells
    iteration = placement.inside.iteration
    assert iteration is not None
    certain = iteration.member.footprint.evaluation.reach[iteration.member.split[0].header].must
    return iteration.cells_of(iteration.member.restrict(certain))


def _keeps_its_blocks(placement: Placement, space: CellSpace) -> bool:
    """Whether each block stays whole and alone in a block of cells, with every thread in its own warp and lane."""
    member, grid = placement.member, placement.member.footprint.evaluation.grid
    if len(placement.turns) != 1 or not space.threads or math.prod(grid.block) != space.block_threads:
        return False
    (turn,), cell = placement.turns, sets.identity(space.rank)
    thread = grid.number("tid", member.rank).pullback_pw_multi_aff(turn.point)
    blocks = sets.keep_inputs(turn.graph.apply_range(grid.number("ctaid", member.rank).as_map()), space.block_rank)
    return turn.cells.is_subset(thread.eq_set(sets.flatten(cell[space.block_rank : -1], space.threads))) and (
        blocks.is_bijective()
    )


@memoized(4096)
def check_split(member: Member) -> Objection | None:
    """Refuse if iterations of one thread conflict, since as points they may run in any order."""
    is_flattened = bool(member.footprint.evaluation.grid.iterations)
    if not member.split and not is_flattened:
        return None
    apart = isl.Map.lex_lt(member.points.get_space())  # to later iterations of the same thread
    for axis in range(0 if is_flattened else member.thread_rank):  # if flattened, any two points may be one thread's
        apart = apart.equate(sets.IN, axis, sets.OUT, axis)
    for first, second in itertools.product(member.accesses, repeat=2):
        if first.may_conflict(second) and not _commute(member, first, second):
            conflicts = member.relation(first).apply_range(member.relation(second).reverse())
            if not conflicts.is_disjoint(apart):
                return Objection(Reason.NO_PLACEMENT, f"the iterations of a loop in {member.name} depend on each other")
    return None


def _commute(member: Member, first: BufferAccess, second: BufferAccess) -> bool:
    """Whether these are one integer atomic whose order cannot show."""
    atomic = first.site.instruction
    is_commutative = first is second and atomic.predicate in COMMUTING_ATOMICS and isinstance(atomic.type, Int)
    return is_commutative and not uses_an_atomics_result(member.footprint.code.flow, [atomic])
