"""Control flow: block order, dominators and loops."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import networkx as nx

from kfuse.ir.model import Block, Function, Instruction


@dataclass(eq=False)
class Loop:
    """A natural loop. `latches` branch back to the header, and `blocks` includes those of inner loops."""

    header: str
    latches: list[str]
    blocks: set[str]
    parent: Loop | None

    @property
    def depth(self) -> int:
        return 1 if self.parent is None else self.parent.depth + 1


class ControlFlow:
    """The reachable blocks of a function, which must not change while this is in use."""

    def __init__(self, function: Function) -> None:
        self.entry = function.blocks[0].label
        self.graph: nx.DiGraph[str] = nx.DiGraph()
        self.graph.add_node(self.entry)
        self.graph.add_edges_from((block.label, to) for block in function.blocks for to in block.terminator.labels)
        self.order = list(nx.dfs_postorder_nodes(self.graph, self.entry))[::-1]
        """Reverse postorder: a block comes after all that lead to it, back edges aside."""
        self.graph.remove_nodes_from(set(self.graph) - set(self.order))
        self.blocks: dict[str, Block] = {block.label: block for block in function.blocks if block.label in self.graph}
        self.home: dict[Instruction, str] = {
            instruction: label for label in self.order for instruction in self.blocks[label].instructions
        }
        """The block of each instruction."""
        self.dominator: dict[str, str] = dict(nx.immediate_dominators(self.graph, self.entry))
        """The immediate dominator of each block but the entry."""
        self.dominator.pop(self.entry, None)
        self._rank = {label: rank for rank, label in enumerate(self.order)}
        self._innermost: dict[str, Loop] = {}
        self.loops = self._find_loops()

    def dominators(self, label: str) -> list[str]:
        """Return the blocks that strictly dominate `label`, nearest first."""
        chain = []
        while label in self.dominator:
            label = self.dominator[label]
            chain.append(label)
        return chain

    def is_back_edge(self, source: str, target: str) -> bool:
        return self._rank[target] <= self._rank[source]

    @functools.cached_property
    def is_reducible(self) -> bool:
        """Whether each loop is entered only through its header. If not, `loops` means nothing."""
        return all(
            loop.header in (latch, *self.dominators(latch)) for loop in self.loops.values() for latch in loop.latches
        )

    def loop_of(self, label: str) -> Loop | None:
        """Return the innermost loop around a block."""
        return self._innermost.get(label)

    def nest(self, label: str) -> list[Loop]:
        """Return the loops around a block, outermost first."""
        loops, loop = [], self.loop_of(label)
        while loop is not None:
            loops.append(loop)
            loop = loop.parent
        return loops[::-1]

    def always_reaches(self, start: str, targets: Collection[str], fatal: Collection[str]) -> bool:
        """Whether every run from `start` meets a target before the iteration of its loop, or the function, ends.

        Inner loops are taken to end, and runs that reach a `fatal` block do not count.
        """
        return self._always_reaches(start, targets, fatal, {})

    def always_reaching(self, starts: Iterable[str], targets: Collection[str], fatal: Collection[str]) -> list[str]:
        """Return those of `starts` for which `always_reaches` holds.

        A walk stops at an earlier start, so a chain of dominators, nearest first, costs about as much as one walk.
        """
        answers: dict[str, bool] = {}
        for start in starts:
            answers[start] = self._always_reaches(start, targets, fatal, answers)
        return [start for start, does in answers.items() if does]

    def _always_reaches(
        self, start: str, targets: Collection[str], fatal: Collection[str], known: dict[str, bool]
    ) -> bool:
        loop, seen, pending = self.loop_of(start), {start}, [start]
        while pending:
            label = pending.pop()
            if label in targets or label in fatal:
                continue
            if label in known and self.loop_of(label) is loop:  # in another loop, it answered another question
                if known[label]:
                    continue
                return False
            successors = list(self.graph.successors(label))
            if not successors:
                return False
            for following in successors:
                if loop and (following == loop.header or following not in loop.blocks):
                    return False
                if following not in seen:
                    seen.add(following)
                    pending.append(following)
        return True

    def _find_loops(self) -> dict[str, Loop]:
        loops = {}
        for header in self.order:  # outer loops come first, so inner ones overwrite `_innermost`
            if latches := [label for label in self.graph.predecessors(header) if self.is_back_edge(label, header)]:
                blocks, pending = {header}, list(latches)
                while pending:
                    if (label := pending.pop()) not in blocks:
                        blocks.add(label)
                        pending += self.graph.predecessors(label)
                loops[header] = Loop(header, latches, blocks, self._innermost.get(header))
                self._innermost |= dict.fromkeys(blocks, loops[header])
        return loops
