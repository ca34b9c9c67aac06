"""The fusion pass as a whole: a batch and its command graph in, kernels in order out."""

from __future__ import annotations

from dataclasses import dataclass

import networkx as nx

from kfuse.fusion import sets
from kfuse.fusion.emission.kernel import FusedKernel, emit_kernel
from kfuse.fusion.launch import Batch
from kfuse.fusion.liveness import Liveness
from kfuse.fusion.partition import Node, partition
from kfuse.fusion.refusal import Reason, Refusal
from kfuse.fusion.target import Target


@dataclass(frozen=True)
class Step:
    """One kernel to run."""

    positions: tuple[int, ...]
    fused: FusedKernel | None = None
    """None for a launch that runs as written."""


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    """In an order that keeps every edge."""
    edges: tuple[tuple[int, int], ...] = ()
    """The dependencies between steps."""
    refusals: tuple[Refusal, ...] = ()


def plan_fusion(batch: Batch, commands: nx.DiGraph[int], target: Target) -> Plan:
    graph, refusals = partition(batch.launches, commands, target)
    liveness = Liveness(batch)
    steps: list[Step] = []
    for node in nx.lexicographical_topological_sort(graph, key=lambda node: node.positions):
        try:
            with sets.budget():
                steps.append(_step(node, liveness, target))
        except sets.OverBudgetError:
            steps += [Step((position,)) for position in node.positions]
            detail = "writing the fused kernel took too many steps"
            refusals.append(Refusal(node.positions[0], node.positions[-1], Reason.BUDGET, detail))
    step_of = {position: index for index, step in enumerate(steps) for position in step.positions}
    edges = {(step_of[before], step_of[after]) for before, after in commands.edges}
    return Plan(tuple(steps), tuple(sorted(edge for edge in edges if edge[0] != edge[1])), tuple(refusals))


def _step(node: Node, liveness: Liveness, target: Target) -> Step:
    if node.group is None:
        return Step(node.positions)
    dead = frozenset(
        placed
        for position, placement in zip(node.positions, node.group.placements, strict=True)
        for placed in placement.touches
        if placed.touch.writes and liveness.is_dead(position, placed.touch, node.positions)
    )
    return Step(node.positions, emit_kernel(node.group, dead, target))
