"""The command graph: launches are nodes, and footprints and events give the edges."""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import networkx as nx

from kfuse.fusion.accesses import accesses_of
from kfuse.fusion.analysis.summary import summary_of
from kfuse.fusion.launch import Batch, Buffer


class _Entry(NamedTuple):
    position: int
    first: int
    last: int


class _Frontier:
    """The accesses to one buffer that a later one may need an edge from."""

    def __init__(self) -> None:
        self.reads: list[_Entry] = []
        self.writes: list[_Entry] = []

    def add(self, entry: _Entry, writes: bool) -> list[int]:
        """Return the launches that this access must follow."""
        rivals = self.writes + self.reads if writes else self.writes
        earlier = [each.position for each in rivals if each.first <= entry.last and entry.first <= each.last]
        if writes:  # whatever conflicts with an access inside this span conflicts with this one, which follows it
            for entries in (self.reads, self.writes):
                entries[:] = [each for each in entries if each.first < entry.first or each.last > entry.last]
        (self.writes if writes else self.reads).append(entry)
        return earlier


def build_command_graph(batch: Batch) -> "nx.DiGraph[int]":
    """Return a graph with a path between every two launches that may conflict, from the earlier to the later."""
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(range(len(batch.launches)))
    graph.add_edges_from(batch.orderings)
    buffers = {access.buffer for launch in batch.launches for access in accesses_of(launch)}
    anywhere = [buffer for buffer in buffers if buffer is None or buffer.exposed]
    frontiers: dict[Buffer | None, _Frontier] = collections.defaultdict(_Frontier)
    for position, launch in enumerate(batch.launches):
        for access in accesses_of(launch):
            for buffer in anywhere if access.buffer is None else [access.buffer]:
                earlier = frontiers[buffer].add(_Entry(position, *access.span), access.writes)
                graph.add_edges_from((each, position) for each in earlier if each != position)
    nx.add_path(graph, [position for position, launch in enumerate(batch.launches) if summary_of(launch.kernel).prints])
    return graph


def without_shortcuts(edges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Yield the edges that no longer path implies. Each must lead from a lower number to a higher one."""
    ancestors: dict[int, int] = collections.defaultdict(int)  # as bits: networkx's sets take seconds for long chains
    for before, after in sorted(edges, key=lambda edge: (edge[1], -edge[0])):
        if not ancestors[after] >> before & 1:
            ancestors[after] |= ancestors[before] | 1 << before
            yield before, after
