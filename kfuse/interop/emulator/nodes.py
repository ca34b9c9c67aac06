"""Graphs of work, which streams capture and the program edits."""

import graphlib
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from kfuse.interop.emulator.abi import Failure, Resource, Status
from kfuse.interop.emulator.engine import Engine, Step

Work: TypeAlias = "Step | Graph"


class Allocation:
    """The work of a node that allocates or frees. Its memory is there from the capture on, for good."""

    def run(self, engine: Engine) -> None:
        pass


class Node(Resource):
    """A CUgraphNode. An empty one has no work."""

    if_unknown = Status.CUDA_ERROR_INVALID_VALUE

    def __init__(self, graph: "Graph", work: "Work | None", dependencies: Iterable["Node"] = ()) -> None:
        super().__init__(graph)
        self.graph, self.dependencies = graph, list(dependencies)
        self.is_enabled = True
        self.take(work)
        graph.nodes.append(self)
        self.at_release.callback(graph.nodes.remove, self)

    def take(self, work: "Work | None") -> None:
        """A child graph is copied, since the program may change or destroy its own."""
        self.clear()
        self.work: Work | None = work.clone(self) if isinstance(work, Graph) else work


class Graph(Resource):
    """A CUgraph. It is work itself, and so can be a node of another."""

    if_unknown = Status.CUDA_ERROR_INVALID_VALUE

    def __init__(self, *owners: Resource) -> None:
        super().__init__(*owners)
        self.nodes: list[Node] = []
        self.copy_of: dict[Node, Node] = {}
        """In a clone, by the original's nodes."""

    @property
    def edges(self) -> list[tuple[Node, Node]]:
        return [(before, node) for node in self.nodes for before in node.dependencies]

    @property
    def has_memory(self) -> bool:
        return any(isinstance(node.work, Allocation) for node in self.nodes)

    def clone(self, *owners: Resource) -> "Graph":
        clone = Graph(*owners)
        clone.copy_of = {node: Node(clone, node.work) for node in self.nodes}
        for before, after in self.edges:
            clone.copy_of[after].dependencies.append(clone.copy_of[before])
        return clone

    def in_order(self) -> list[Node]:
        try:
            return list(graphlib.TopologicalSorter({node: node.dependencies for node in self.nodes}).static_order())
        except graphlib.CycleError:
            raise Failure from None


def steps_of(work: Work) -> Iterator[Step]:
    if not isinstance(work, Graph):
        yield work
        return
    for node in work.in_order():
        if node.work and node.is_enabled:
            yield from steps_of(node.work)
