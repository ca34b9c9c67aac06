"""Cuts a command graph into groups.

Each launch, in program order, tries to merge with the groups that it depends on, then with those that read what it
reads. A merge must leave the graph without cycles, and the merged node takes over every edge of both.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import networkx as nx

from kfuse.fusion.group import EMPTY, Group, Rejection, extend, why_unplaceable
from kfuse.fusion.launch import Buffer, Launch
from kfuse.fusion.refusal import Objection, Reason, Refusal
from kfuse.fusion.target import Target
from kfuse.fusion.touches import touches_of

_MOST_NEIGHBOURS = 16
_MOST_REPLACED = 16  # placing a larger group anew, for each launch that fails to join it, would be quadratic


@dataclass(frozen=True, eq=False)
class Node:
    positions: tuple[int, ...]
    group: Group | None = None
    """None for a launch by itself."""


def partition(
    launches: Sequence[Launch], commands: nx.DiGraph[int], target: Target
) -> tuple[nx.DiGraph[Node], list[Refusal]]:
    """Return the graph of kernels for a graph of launch positions, and why neighbours in it stayed apart."""
    partitioner = _Partitioner(launches, target)
    for position in range(len(launches)):
        partitioner.add(position, sorted(commands.predecessors(position)))
    return partitioner.graph, partitioner.standing_refusals()


class _Partitioner:
    def __init__(self, launches: Sequence[Launch], target: Target) -> None:
        self._launches, self._target = launches, target
        self.graph: nx.DiGraph[Node] = nx.DiGraph()
        self._node_of: dict[int, Node] = {}
        self._last_reader: dict[Buffer, int] = {}
        self._refusals: list[Refusal] = []

    def add(self, position: int, predecessors: list[int]) -> None:
        self._node_of[position] = node = Node((position,))
        self.graph.add_node(node)
        self.graph.add_edges_from((self._node_of[each], node) for each in predecessors)

        inputs = [touch.buffer for touch in touches_of(self._launches[position]) if touch.reads and touch.buffer]
        siblings = sorted({self._last_reader[buffer] for buffer in inputs if buffer in self._last_reader})
        self._last_reader |= dict.fromkeys(inputs, position)
        if position and not touches_of(self._launches[position]):  # it does nothing, so any group can take it
            siblings.append(position - 1)

        refused: set[Node] = set()
        for neighbour in [*siblings, *predecessors][: -_MOST_NEIGHBOURS - 1 : -1]:
            other, node = self._node_of[neighbour], self._node_of[position]
            if other is not node and other not in refused and (refusal := self._merge(other, node, neighbour)):
                self._refusals.append(refusal)
                refused.add(other)

    def standing_refusals(self) -> list[Refusal]:
        """Return one refusal for each pair of kernels."""
        by_pair: dict[frozenset[Node], Refusal] = {}
        for refusal in self._refusals:
            by_pair.setdefault(frozenset((self._node_of[refusal.first], self._node_of[refusal.second])), refusal)
        return [refusal for pair, refusal in by_pair.items() if len(pair) == 2]

    def _merge(self, old: Node, new: Node, neighbour: int) -> Refusal | None:
        pair = neighbour, new.positions[-1]
        for position in pair:
            if objection := why_unplaceable(self._launches[position]):
                return Refusal(*pair, *objection)
        if between := self._node_between(old, new) or self._node_between(new, old):
            blocker = between.positions[0]
            detail = f"launch {blocker} ({self._launches[blocker].kernel.name}) must run between them"
            return Refusal(*pair, Reason.CYCLE, detail)

        host, guest = (old, new) if len(old.positions) >= len(new.positions) else (new, old)
        merged = self._absorb(host, guest, pair)
        if isinstance(merged, Refusal) and len(host.positions) <= _MOST_REPLACED:
            other_way = self._absorb(guest, host, pair)  # the guest's cells may suit both
            merged = other_way if isinstance(other_way, Node) else merged
        if isinstance(merged, Refusal):
            return merged
        self._contract(old, new, merged)
        return None

    def _node_between(self, source: Node, sink: Node) -> Node | None:
        """Return a node on a path from `source` to `sink`."""
        seen = {source, sink}
        pending = [source]
        while pending:
            node = pending.pop()
            if node is not source and self.graph.has_edge(node, sink):
                return node
            following = [each for each in self.graph.successors(node) if each not in seen]
            seen.update(following)
            pending += following
        return None

    def _absorb(self, host: Node, guest: Node, pair: tuple[int, int]) -> Node | Refusal:
        """Place the guest's launches one by one on the host's cells."""
        group, positions = (host.group, list(host.positions)) if host.group else (EMPTY, [])
        waiting = [*([] if host.group else host.positions), *guest.positions]
        while waiting:
            position = next((each for each in waiting if self._shares_bytes(each, group)), waiting[0])
            index = bisect.bisect(positions, position)
            grown = extend(group, self._launches[position], index, self._target)
            if isinstance(grown, Rejection):
                return _refusal(grown.objection, pair if grown.rival is None else (positions[grown.rival], position))
            group = grown
            positions.insert(index, position)
            waiting.remove(position)
        return Node(tuple(positions), group)

    def _shares_bytes(self, position: int, group: Group) -> bool:
        placed = (touch for placement in reversed(group.placements) for touch in placement.member.touches)
        return any(touch.may_overlap(other) for other in placed for touch in touches_of(self._launches[position]))

    def _contract(self, old: Node, new: Node, merged: Node) -> None:
        self.graph.add_node(merged)
        for node in (old, new):
            self.graph.add_edges_from([(before, merged) for before in self.graph.predecessors(node)])
            self.graph.add_edges_from([(merged, after) for after in self.graph.successors(node)])
        self.graph.remove_nodes_from((old, new))
        self.graph.remove_edges_from([(merged, merged)])
        self._node_of |= dict.fromkeys(merged.positions, merged)


def _refusal(objection: Objection, pair: tuple[int, int]) -> Refusal:
    return Refusal(min(pair), max(pair), *objection)
