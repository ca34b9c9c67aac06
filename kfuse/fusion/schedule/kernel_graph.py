"""The graph of kernels: the command graph with each group contracted to one node."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from typing import Generic, Protocol, TypeVar

import networkx as nx


class Commands(Hashable, Protocol):
    @property
    def positions(self) -> tuple[int, ...]: ...


N = TypeVar("N", bound=Commands)


class KernelGraph(Generic[N]):
    def __init__(self) -> None:
        self.edges: nx.DiGraph[N] = nx.DiGraph()
        self.node_of: dict[int, N] = {}

    def add(self, node: N, predecessors: Iterable[int] = ()) -> None:
        self.edges.add_node(node)
        self.node_of |= dict.fromkeys(node.positions, node)
        self.edges.add_edges_from((self.node_of[each], node) for each in predecessors)

    def in_order(self) -> list[N]:
        """Return the nodes in an order that keeps every edge, and otherwise the program's."""
        return list(nx.lexicographical_topological_sort(self.edges, key=lambda node: node.positions))

    def node_between(self, nodes: Collection[N]) -> N | None:
        """Return a node on a path that leaves these and comes back. Without one they are convex, and can be merged."""
        seen, pending = set(nodes), list(nodes)
        while pending:
            node = pending.pop()
            if node not in nodes and any(self.edges.has_edge(node, each) for each in nodes):
                return node
            following = [each for each in self.edges.successors(node) if each not in seen]
            seen.update(following)
            pending += following
        return None

    def contract(self, nodes: Collection[N], merged: N) -> None:
        """Replace convex nodes by one, which takes over every edge that leads in or out."""
        self.add(merged)
        for node in nodes:
            self.edges.add_edges_from([(before, merged) for before in self.edges.predecessors(node)])
            self.edges.add_edges_from([(merged, after) for after in self.edges.successors(node)])
        self.edges.remove_nodes_from(nodes)
        self.edges.remove_edges_from([(merged, merged)])
