"""Pulls producers into the groups that read their results across threads, by computing those again in each cell."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kfuse.fusion import cost, legality
from kfuse.fusion.accesses import BufferAccess
from kfuse.fusion.cell_space import CellSpace
from kfuse.fusion.group import Group
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.budgets import OverBudgetError, bounded, budget
from kfuse.fusion.launch import Buffer, Launch
from kfuse.fusion.liveness import Liveness
from kfuse.fusion.members import Member, members_of
from kfuse.fusion.placement import Placement, Turn
from kfuse.fusion.refusal import Objection, Reason, Refusal
from kfuse.fusion.schedule.growth import EMPTY, Rejection, first_legal, why_unplaceable
from kfuse.fusion.schedule.kernel_graph import KernelGraph
from kfuse.fusion.schedule.partition import Node
from kfuse.fusion.search.following import follow, recompute
from kfuse.fusion.search.tiles import propose_tiling
from kfuse.fusion.target import Target
from kfuse.memos import memoized

_MOST_PRODUCERS = 4
_PLACEMENT_BUDGET = 4  # a recomputed member has many turns


def pull_producers(
    graph: KernelGraph[Node], launches: Sequence[Launch], liveness: Liveness, target: Target
) -> list[Refusal]:
    """Merge each group, the last first, with as many levels of producers as pays. Return where it does not pay."""
    puller, refusals = _Puller(graph, launches, liveness, target), []
    for consumer in reversed(graph.in_order()):
        nodes = puller.with_producers(consumer) if consumer in graph.edges else []
        while len(nodes) > 1:
            merged = puller.merge(nodes)
            if isinstance(merged, Node):
                graph.contract(nodes, merged)
                break
            if merged.reason in (Reason.SLOWER, Reason.TOO_LARGE, Reason.BUDGET):
                producer = launches[nodes[-1].positions[-1]].kernel.name
                detail = f"with {producer} computed again in each thread, {merged.detail}"
                refusals.append(Refusal(nodes[-1].positions[-1], nodes[-2].positions[-1], merged.reason, detail))
            nodes.pop()
    return refusals


class _Puller:
    def __init__(
        self, graph: KernelGraph[Node], launches: Sequence[Launch], liveness: Liveness, target: Target
    ) -> None:
        self._graph, self._launches, self._liveness, self._target = graph, launches, liveness, target

    def with_producers(self, consumer: Node) -> list[Node]:
        """Return the consumer, then producers that write nothing but temporaries of the nodes before them."""
        nodes = [consumer] if self._is_maps(consumer) else []
        while 0 < len(nodes) <= _MOST_PRODUCERS:
            above = {each for node in nodes for each in self._graph.edges.predecessors(node)} - set(nodes)
            latest_first = sorted(above, key=lambda node: -node.positions[-1])
            if (producer := next((each for each in latest_first if self._only_feeds(each, nodes)), None)) is None:
                break
            nodes.append(producer)
        return nodes

    def merge(self, nodes: list[Node]) -> Node | Objection:
        """Return the nodes as one, with their temporaries recomputed, if that is legal and faster."""
        positions = _positions(nodes)
        members = tuple(map(self._member, positions))
        group = arrange(members, self._private(positions), self._target)
        if isinstance(group, Objection):
            return group
        apart = sum(map(self._seconds, nodes))
        return cost.slower(cost.seconds(group, self._target, group.private), apart) or Node(positions, group)

    @bounded(otherwise=False)
    def _is_maps(self, node: Node) -> bool:
        launches = (self._launches[position] for position in node.positions)
        return not any(why_unplaceable(each, self._target) or members_of(each)[0].is_block for each in launches)

    def _member(self, position: int) -> Member:
        return _sound_member(self._launches[position])

    @bounded(otherwise=False)
    def _only_feeds(self, producer: Node, nodes: list[Node]) -> bool:
        if not self._is_maps(producer):
            return False
        private = self._private(_positions([producer, *nodes]))
        is_recomputable = all(legality.is_recomputable(self._member(each), private) for each in producer.positions)
        return is_recomputable and self._graph.node_between([producer, *nodes]) is None

    def _private(self, positions: tuple[int, ...]) -> frozenset[Buffer]:
        """Return the buffers that only these launches need, and in which each read has one write to take from."""
        uses: dict[Buffer | None, list[tuple[Member, BufferAccess]]] = {}
        needed_outside = set()
        for position in positions:
            member = self._member(position)
            for access in member.accesses:
                uses.setdefault(access.buffer, []).append((member, access))
                if (
                    access.writes
                    and access.buffer not in needed_outside
                    and not self._liveness.is_dead(position, access, positions)
                ):
                    needed_outside.add(access.buffer)
        candidates = (each for each in uses.keys() - needed_outside if each and not (each.exposed and None in uses))
        return frozenset(buffer for buffer in candidates if _can_forward(tuple(uses[buffer])))

    def _seconds(self, node: Node) -> float:
        if node.group is None:
            return cost.seconds_as_written(self._member(node.positions[0]), self._target)
        return cost.seconds(node.group, self._target, self._private(node.positions))


def _positions(nodes: Sequence[Node]) -> tuple[int, ...]:
    return tuple(sorted(position for node in nodes for position in node.positions))


def _sound_member(launch: Launch) -> Member:
    """Return the best view of a launch whose split loops are independent. The one that splits none always is."""
    return next(member for member in members_of(launch) if legality.check_split(member) is None)


@memoized(1024)
@bounded(otherwise=False)
def _can_forward(uses: tuple[tuple[Member, BufferAccess], ...]) -> bool:
    """Whether all writes are certain and of one size, and every read lies within what earlier members wrote."""
    sites = [access.pattern.site for member, access in uses if access.pattern and member.offset(access) is not None]
    sizes = {site.size for site in sites if site.writes}
    if len(sites) < len(uses) or len(sizes) != 1:
        return False
    if any(site.is_atomic or site.size > max(sizes) or (site.instruction.align or 1) < site.size for site in sites):
        return False
    written = sets.empty(1)
    for index, (member, access) in enumerate(uses):
        own = [other for each, other in uses[: index + 1] if each is member and other.writes]
        if access.reads and (own or not access.possible_bytes.is_subset(written)):
            return False
        later = [other for each, other in uses[index:] if each is member]
        if access.writes and not any(
            access.relation.is_subset(other.certain_relation) for other in later if other.writes
        ):
            return False
        written = written.union(access.overwritten).coalesce()
    return True


@memoized(64)
def arrange(members: tuple[Member, ...], private: frozenset[Buffer], target: Target) -> Group | Objection:
    """Place members, the last first: on a tile, beside what is placed, or wherever their results are read."""
    group = EMPTY
    in_memory = [access for member in members for access in member.accesses if access.buffer not in private]
    try:
        for member in reversed(members):
            with budget(_PLACEMENT_BUDGET):
                if group is EMPTY:
                    group = Group(CellSpace(member.rank), (), private)
                    proposals = iter([propose_tiling(member, in_memory, target.vector_bytes)])
                else:
                    proposals = _proposals(member, group)
                grown = first_legal(group, proposals, 0)
            if not isinstance(grown, Group):
                missing = Objection(Reason.NO_PLACEMENT, f"no tile suits {member.name}")
                return grown.objection if isinstance(grown, Rejection) else missing
            if objection := cost.check_size(group := grown, target):
                return objection
    except OverBudgetError:
        return Objection(Reason.BUDGET, "the proof took too many steps")
    return group


def _proposals(member: Member, group: Group) -> Iterator[Placement]:
    cells = sets.box(group.bounds)
    if legality.is_recomputable(member, group.private):
        reads = [each for placement in group.placements for each in placement.accesses if each.access.reads]
        writes = [access for access in member.accesses if access.writes]
        readers = [
            (write, each)
            for write in writes
            for read in reads
            if write.may_overlap(read.access)
            for each in read.in_turns
        ]
        yield recompute(member, readers, [(low + high) // 2 for low, high in group.bounds], cells)
        return
    anchor = group.placements[-1]
    if member.rank == anchor.member.rank:
        yield Placement(member, tuple(Turn.on(member, turn.point, group.space.cells) for turn in anchor.turns))
    yield from follow(member, group.placements, cells)
