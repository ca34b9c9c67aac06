"""Pulls producers into the groups that read their results across threads, by computing those again in each cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kfuse.fusion import cost, legality
from kfuse.fusion.accesses import BufferAccess, accesses_of
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.budgets import bounded
from kfuse.fusion.isl.coalescing import coalesce
from kfuse.fusion.launch import Buffer, Launch
from kfuse.fusion.members import Member, members_of
from kfuse.fusion.numbering import NO_BUFFERS, Numbering, renumbered
from kfuse.fusion.refusal import Objection, Reason, Refusal
from kfuse.fusion.schedule.growth import why_unplaceable
from kfuse.fusion.schedule.stencil_tiles import arrange
from kfuse.fusion.schedule.unit import Node, Unit
from kfuse.memos import memoized

_MOST_PRODUCERS = 4
_Suits = Callable[[Node, list[Node]], bool]
"""Whether a producer may join some nodes."""


def pull_producers(unit: Unit) -> None:
    """On a GPU, pull in producers that write nothing but temporaries, and then those that also have results."""
    if unit.target.is_gpu:
        puller = _Puller(unit)
        unit.refusals[:0] = _pull(unit, puller, puller.only_feeds)
        _pull(unit, puller, puller.hands_on)


def _pull(unit: Unit, puller: _Puller, suits: _Suits) -> list[Refusal]:
    """Merge each group, the last first, with as many levels of producers as pays."""
    graph, launches, refusals = unit.graph, unit.launches, []
    for consumer in reversed(graph.in_order()):
        nodes = puller.with_producers(consumer, suits) if consumer in graph.edges else []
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
    def __init__(self, unit: Unit) -> None:
        self._graph, self._launches, self._liveness = unit.graph, unit.launches, unit.liveness
        self._target, self._work, self._dying = unit.target, unit.work, unit.liveness.dying

    def with_producers(self, consumer: Node, suits: _Suits) -> list[Node]:
        """Return the consumer, then producers that suit the nodes before them."""
        nodes = [consumer] if self._is_maps(consumer) else []
        while 0 < len(nodes) <= _MOST_PRODUCERS:
            above = {each for node in nodes for each in self._graph.edges.predecessors(node)} - set(nodes)
            latest_first = sorted(above, key=lambda node: -node.positions[-1])
            if (producer := next((each for each in latest_first if suits(each, nodes)), None)) is None:
                break
            nodes.append(producer)
        return nodes

    def merge(self, nodes: list[Node]) -> Node | Objection:
        """Return the nodes as one, with their temporaries recomputed, if that is legal and faster."""
        positions = _positions(nodes)
        numbering = self._numbering(positions)
        members, private = self._members(positions, numbering), self._private(positions, numbering)
        group = arrange(members, private, self._target, self._work)
        if isinstance(group, Objection):
            return group
        apart = sum(map(self._seconds, nodes))
        return cost.slower(cost.seconds(group, self._target, group.private), apart) or Node(positions, group, numbering)

    @bounded(otherwise=False)
    def _is_maps(self, node: Node) -> bool:
        launches = (renumbered(self._launches[position]) for position in node.positions)
        return not node.passes and not any(
            why_unplaceable(each, self._target) or members_of(each)[0].is_block for each in launches
        )

    def _numbering(self, positions: tuple[int, ...]) -> Numbering:
        return NO_BUFFERS.including(self._launches[position] for position in positions)

    def _members(self, positions: tuple[int, ...], numbering: Numbering) -> tuple[Member, ...]:
        return tuple(_sound_member(numbering.renumber(self._launches[position])) for position in positions)

    @bounded(otherwise=False)
    def only_feeds(self, producer: Node, nodes: list[Node]) -> bool:
        if not self._is_maps(producer):
            return False
        positions = _positions([producer, *nodes])
        numbering = self._numbering(positions)
        private, members = self._private(positions, numbering), self._members(producer.positions, numbering)
        is_recomputable = all(legality.is_recomputable(member, private) for member in members)
        return is_recomputable and self._graph.node_between([producer, *nodes]) is None

    def hands_on(self, producer: Node, nodes: list[Node]) -> bool:
        """Whether the nodes read a temporary of the producer's, as when each has taken a part of one stencil."""
        read = {each.buffer for at in _positions(nodes) for each in accesses_of(self._launches[at]) if each.reads}
        written = {each.buffer for at in producer.positions for each in accesses_of(self._launches[at]) if each.writes}
        has_temporary = not self._dying.isdisjoint(read & written)
        return has_temporary and self._is_maps(producer) and self._graph.node_between([producer, *nodes]) is None

    def _private(self, positions: tuple[int, ...], numbering: Numbering) -> frozenset[Buffer]:
        """Return the buffers that only these launches need, and in which each read has one write to take from."""
        uses: dict[Buffer | None, list[tuple[Member, BufferAccess]]] = {}
        needed_outside = set()
        for position, member in zip(positions, self._members(positions, numbering), strict=True):
            for access in member.accesses:
                uses.setdefault(access.buffer, []).append((member, access))
                if (
                    access.writes
                    and access.buffer not in needed_outside
                    and not self._liveness.is_dead(position, numbering.access_in_batch(access), positions)
                ):
                    needed_outside.add(access.buffer)
        candidates = (each for each in uses.keys() - needed_outside if each and not (each.exposed and None in uses))
        return frozenset(buffer for buffer in candidates if _can_forward(tuple(uses[buffer])))

    def _seconds(self, node: Node) -> float:
        if node.group is None:
            return cost.seconds_as_written(_sound_member(renumbered(self._launches[node.positions[0]])), self._target)
        return cost.seconds(node.group, self._target, self._private(node.positions, node.numbering))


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
        written = coalesce(written.union(access.overwritten))
    return True
