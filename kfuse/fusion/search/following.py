"""Puts a member's points in the cells that touch the same bytes."""

import functools
from collections.abc import Iterator, Sequence

import islpy as isl

from kfuse.fusion.accesses import BufferAccess
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.coalescing import coalesce
from kfuse.fusion.isl.runs import in_runs
from kfuse.fusion.members import Member
from kfuse.fusion.placement import PlacedAccess, Placement, Turn, TurnAccess
from kfuse.fusion.search.regularity import is_regular, is_tangled

_MOST_TURNS = 64
_FEW_RUNS = 8
_FEW = 8  # a member is small beside one with this many times its points


def neighbours(member: Member, placed: Sequence[Placement]) -> list[tuple[BufferAccess, PlacedAccess]]:
    """Return the pairs of accesses that may overlap: conflicts first, then those that lie closest."""
    pairs = [
        (access, other)
        for access in member.accesses
        if member.offset(access) is not None and is_regular(access)
        for placement in reversed(placed)
        for other in placement.accesses
        if access.may_overlap(other.access) and is_regular(other.access)
    ]
    return sorted(pairs, key=lambda pair: (not pair[0].may_conflict(pair[1].access), _distance(*pair)))


def _distance(access: BufferAccess, other: PlacedAccess) -> int:
    """Return how far apart the accesses of two threads with the same ids are, or failing that their spans."""
    one, two = (None if each.offset is None else sets.as_linear(each.offset) for each in (access, other.access))
    return abs(one.constant - two.constant) if one and two else abs(access.span[0] - other.access.span[0])


def points_behind(member: Member, access: BufferAccess, source: TurnAccess) -> Iterator[isl.Map]:
    """Yield relations from cells to the points whose `access` has their bytes, one for each part of a wider access."""
    if source.offset is not None:
        owners = member.relation(access).reverse()
        for distance in range(0, source.site.size, access.site.size):
            yield sets.plus(source.offset, distance).as_map().intersect_domain(source.may).apply_range(owners)


def follow(member: Member, placed: Sequence[Placement], cells: isl.Set) -> Iterator[Placement]:
    """Yield placements, within `cells`, that run each point once, beside the accesses of one placed member."""
    tried = set()
    for access, other in neighbours(member, placed):
        if not member.relation(access).is_injective():
            continue
        leader = other.placement
        kin = [each for each in leader.accesses if access.may_overlap(each.access)]
        for followed in ([other], kin):
            if (key := (access, *followed)) in tried:
                continue
            tried.add(key)
            sources = [source for each in followed for source in each.in_turns]
            yield from _once_each(member, access, sources, cells if leader.inside is None else None, leader.inside)
            if looping := [each.in_iteration for each in followed if each.in_iteration]:
                yield from _once_each(member, access, looping, None, leader)


def _once_each(
    member: Member, access: BufferAccess, sources: list[TurnAccess], cells: isl.Set | None, inside: Placement | None
) -> Iterator[Placement]:
    graphs, missing = _share_out(member, access, sources)
    if not 0 < len(graphs) <= _MOST_TURNS:
        return
    exact = Placement.of(member, graphs, inside)
    if missing.is_empty():
        yield exact
    elif cells is not None:
        yield Placement(member, tuple(Turn.on(member, turn.point, cells) for turn in exact.turns))


def _share_out(member: Member, access: BufferAccess, sources: list[TurnAccess]) -> tuple[Sequence[isl.Map], isl.Set]:
    """Return turns that give each point to the first source with its bytes, and the points that none has."""
    claims = (graph for source in sources for graph in points_behind(member, access, source))
    return _grant_in_order(member.points, *claims)


@sets.remembered
def _grant_in_order(missing: isl.Set, *claims: isl.Map) -> tuple[Sequence[isl.Map], isl.Set]:
    graphs = [graph for each in claims if not (graph := each.intersect_range(missing)).is_empty()]
    runs = list(in_runs(graphs))
    are_few = 0 < len(runs) <= min(_FEW_RUNS, len(graphs) // 2)
    if are_few and (together := functools.reduce(isl.Map.union, runs)).is_injective():  # so no two want one point
        return graphs, sets.tidy(missing.subtract(together.range()))
    graphs = []
    for graph in claims:
        graph = graph.intersect_range(missing)
        if not graph.is_empty() and not is_tangled(graph.range()):
            graphs.append(graph if graph.is_injective() else graph.reverse().lexmin().reverse())
            missing = sets.tidy(missing.subtract(graph.range()))
    return graphs, missing


def follow_in_part(member: Member, placed: Sequence[Placement], home: isl.PwAff) -> Iterator[Placement]:
    """Yield a placement in which the few points that meet small members go to them, and the others stay at `home`.

    One thread of a boundary kernel often tends two opposite edges, which no order of memory puts in one cell.
    """
    if any(_FEW * each.member.size > member.size for each in placed):
        return
    for access, _ in neighbours(member, placed)[:1]:
        if member.relation(access).is_injective():
            kin = (each for placement in placed for each in placement.accesses if access.may_overlap(each.access))
            graphs, missing = _share_out(member, access, [source for each in kin for source in each.in_turns])
            if len(graphs) < _MOST_TURNS:
                yield Placement.of(member, [home.as_map().intersect_domain(missing).reverse(), *graphs])


def in_turns(member: Member, cell: Sequence[isl.PwAff], turn: isl.PwAff) -> Placement | None:
    """Return the placement that gives each point this cell and turn, unless it needs too many turns."""
    first, last = sets.extent(member.points.apply(turn.as_map())) or (0, -1)
    if last - first >= _MOST_TURNS:
        return None
    cells = sets.stack(cell).as_map().intersect_domain(member.points)
    graphs = (cells.intersect_domain(sets.between(turn, k, k)).reverse() for k in range(first, last + 1))
    return Placement.of(member, graphs)


def recompute(
    member: Member, readers: Sequence[tuple[BufferAccess, TurnAccess]], centre: list[int], cells: isl.Set
) -> Placement:
    """Return the placement that runs, in each cell, every point whose write one of `readers` reads there.

    Reads that want the same point in the `centre` cell share a turn. What the edges still lack gets turns of its own.
    """
    turns: dict[object, Turn] = {}
    lacking = []
    for access, reader in readers:
        for graph in points_behind(member, access, reader):
            here = sets.single(centre).apply(graph)
            key = None if here.is_empty() else tuple(sets.sample(here))
            if key is not None and key not in turns:
                turns[key] = _widened(Turn.of(member, graph), cells)
            if key is None or not sets.is_subset(graph, turns[key].graph):
                lacking.append(graph)
    for graph in lacking:
        for turn in turns.values():
            graph = graph.subtract(turn.graph)
        if not graph.is_empty():
            turns[len(turns)] = Turn.of(member, coalesce(graph))
    return Placement(member, tuple(turns.values()))


def _widened(turn: Turn, cells: isl.Set) -> Turn:
    """A copy that nobody reads is harmless, and a plain guard is cheaper than an exact one."""
    is_linear = all(sets.as_linear(turn.point.get_at(axis)) for axis in range(turn.member.rank))
    return Turn.on(turn.member, turn.point, cells) if is_linear else turn
