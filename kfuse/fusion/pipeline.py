"""The fusion pass as a whole: a batch in, kernels in order out.

1. `partition` groups launches whose points can each run once.
2. `pull_producers` merges stencils with what they read.
3. Each group is emitted, and all are assembled in parallel. One that spills is cut in two, and each half planned anew.
4. `merge_independent` runs kernels that do not depend on each other side by side.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx

from kfuse import workers
from kfuse.frontends.listing import Listing
from kfuse.fusion.bounds import written_extents
from kfuse.fusion.emission.writer import FusedKernel
from kfuse.fusion.isl.budgets import OverBudgetError, budget
from kfuse.fusion.launch import Batch
from kfuse.fusion.liveness import Liveness
from kfuse.fusion.plan import FusedCall, Geometry, Plan, Step, plan_text
from kfuse.fusion.refusal import Objection, Reason, Refusal
from kfuse.fusion.schedule import horizontal
from kfuse.fusion.schedule.candidates import (
    Assemble,
    Candidate,
    candidates_for_group,
    candidates_for_launch,
    fit,
    gains_alone,
    likely_kernels,
)
from kfuse.fusion.schedule.dependencies import build_command_graph, without_shortcuts
from kfuse.fusion.schedule.kernel_graph import KernelGraph
from kfuse.fusion.schedule.partition import Node, partition
from kfuse.fusion.schedule.stencils import pull_producers
from kfuse.fusion.target import Target
from kfuse.ir.dumps import dump

_OVERALL_BUDGET = 20
"""For the few questions that have no safe answer of their own. It must outlast a run of the assembler."""
_TOO_HARD_TO_WRITE = Objection(Reason.BUDGET, "writing the fused kernel took too many steps")


@dataclass(frozen=True, eq=False)
class _Step:
    """One kernel to run."""

    positions: tuple[int, ...]
    fused: FusedKernel | None = None
    """None for a launch that runs as written."""


def plan_fusion(batch: Batch, target: Target, assemble: Assemble) -> Plan:
    """Return kernels that leave in memory what the batch's launches would, one after another.

    The caller must hold `sets.LOCK`. Every group in the plan has passed `legality`. Whatever cannot be proved runs as
    written.
    """
    commands = build_command_graph(batch)
    try:
        with budget(_OVERALL_BUDGET):
            plan = _plan(batch, commands, target, assemble)
    except OverBudgetError:
        plan = _as_written(commands, Refusal(0, len(commands) - 1, Reason.BUDGET, "planning took too many steps"))
    return _finish(plan, batch, commands)


def plan_as_written(batch: Batch) -> Plan:
    """Return the plan that fuses nothing, but knows which launches depend on each other."""
    commands = build_command_graph(batch)
    return _finish(_as_written(commands), batch, commands)


def _as_written(commands: nx.DiGraph[int], *refusals: Refusal) -> Plan:
    return Plan(tuple(Step((position,)) for position in commands), (), tuple(commands.edges), refusals)


def _finish(plan: Plan, batch: Batch, commands: nx.DiGraph[int]) -> Plan:
    dependencies = tuple(sorted(without_shortcuts(commands.edges)))
    plan = plan._replace(dependencies=dependencies, written=written_extents(batch.launches + batch.following))
    dump(batch.launches[0].kernel.name, "plan", plan_text(plan, batch))
    return plan


def _plan(batch: Batch, commands: nx.DiGraph[int], target: Target, assemble: Assemble) -> Plan:
    planner = _Planner(batch, commands, target, assemble)
    graph: KernelGraph[_Step] = KernelGraph()
    for step in planner.steps(tuple(commands)):
        predecessors = {each for position in step.positions for each in commands.predecessors(position)}
        graph.add(step, predecessors.difference(step.positions))
    if target.is_gpu:
        planner.merge_horizontally(graph)

    steps = graph.in_order()
    number = {step: index for index, step in enumerate(steps)}
    edges = sorted((number[before], number[after]) for before, after in graph.edges.edges)
    standing: dict[frozenset[_Step], Refusal] = {}  # one for each pair of kernels that stayed apart
    for refusal in planner.refusals:
        standing.setdefault(frozenset((graph.node_of[refusal.first], graph.node_of[refusal.second])), refusal)
    listings: dict[Listing, int] = {}
    plain = tuple(Step(step.positions, _call_of(step.fused, listings) if step.fused else None) for step in steps)
    return Plan(plain, tuple(listings), tuple(edges), tuple(each for pair, each in standing.items() if len(pair) == 2))


def _call_of(kernel: FusedKernel, listings: dict[Listing, int]) -> FusedCall:
    listing = listings.setdefault(Listing.of(kernel.module), len(listings))
    rivals = filter(None, map(kernel.resized, kernel.rival_block_threads))
    geometries = tuple(Geometry(each.blocks, each.block_threads) for each in (kernel, *rivals))
    return FusedCall(listing, geometries, kernel.shared_bytes, kernel.arguments, kernel.eliminated)


class _Options(NamedTuple):
    """A node's candidates, the most ambitious first, and the kernels that are worth assembling ahead."""

    likely: list[FusedKernel]
    candidates: Iterator[Candidate]


class _Planner:
    def __init__(self, batch: Batch, commands: nx.DiGraph[int], target: Target, assemble: Assemble) -> None:
        self._launches, self._commands, self._target, self._assemble = batch.launches, commands, target, assemble
        self._liveness = Liveness(batch)
        self._candidates: dict[_Step, Candidate] = {}
        self.refusals: list[Refusal] = []
        """Those of later stages come first, since the first that names a pair of kernels is the one reported."""

    def steps(self, positions: tuple[int, ...]) -> Iterator[_Step]:
        """Yield the steps for a convex set of launches, in order."""
        graph, refusals = partition(self._launches, self._commands.subgraph(positions), self._target)
        if self._target.is_gpu:
            refusals[:0] = pull_producers(graph, self._launches, self._liveness, self._target)
        self.refusals += refusals
        options = {node: self._options(node) for node in graph.in_order()}
        if self._target.is_gpu:
            self._assemble_ahead(kernel for each in options.values() if each for kernel in each.likely)
        for node, candidates in options.items():
            fitted = self._fit(node, candidates)
            if isinstance(fitted, Candidate):
                self._candidates[step := _Step(node.positions, fitted.emit())] = fitted
                yield step
            elif node.group is None:
                yield _Step(node.positions)
            else:
                half = len(node.positions) // 2
                self.refusals.insert(0, Refusal(node.positions[half - 1], node.positions[half], *fitted))
                yield from self.steps(node.positions[:half])
                yield from self.steps(node.positions[half:])

    def merge_horizontally(self, graph: KernelGraph[_Step]) -> None:
        """No path joins two steps of one generation, and merging within generations makes no cycle."""
        for generation in list(nx.topological_generations(graph.edges)):
            steps = sorted(generation, key=lambda step: step.positions) if len(generation) > 1 else []
            candidates = {
                candidate: step
                for step in steps
                if (candidate := self._candidates.get(step) or self._small_candidate(step))
            }
            for chosen, kernel in horizontal.merge_independent(list(candidates), self._assemble, self._target):
                positions = tuple(sorted(position for candidate in chosen for position in candidate.positions))
                graph.contract({candidates[candidate] for candidate in chosen}, _Step(positions, kernel))

    def _options(self, node: Node) -> _Options | None:
        """Write a node's most ambitious kernel, which is nearly always the one. Return None if isl gives up."""
        try:
            if node.group is not None:
                candidates = candidates_for_group(node.positions, node.group, self._liveness, self._target)
            else:
                candidates = (each for each in self._alone(node.positions[0]) if gains_alone(each.group))
            if (first := next(candidates, None)) is None:
                return _Options([], candidates)
            return _Options(likely_kernels(first), itertools.chain([first], candidates))
        except OverBudgetError:
            return None

    def _assemble_ahead(self, kernels: Iterable[FusedKernel]) -> None:
        """The device remembers its answers, so it can find them all at once. A failure comes again when it is asked."""
        distinct = {Listing.of(kernel.module): kernel.module for kernel in kernels}
        if len(distinct) > 1:
            workers.run_each(self._assemble, list(distinct.values()))

    def _fit(self, node: Node, options: _Options | None) -> Candidate | Objection:
        if options is None:
            return _TOO_HARD_TO_WRITE
        try:
            fitted = fit(options.candidates, self._assemble, lambda: self._own_spills(node.positions))
        except OverBudgetError:
            return _TOO_HARD_TO_WRITE
        if isinstance(fitted, Candidate):
            return fitted
        return Objection(Reason.SPILLS, f"as one kernel, {len(node.positions)} launches would spill {fitted} bytes")

    def _alone(self, position: int) -> list[Candidate]:
        return candidates_for_launch(position, self._launches[position], self._target)

    def _small_candidate(self, step: _Step) -> Candidate | None:
        candidate = next(iter(self._alone(step.positions[0])), None)
        try:
            return candidate if candidate and horizontal.is_small(candidate) and candidate.emit() else None
        except OverBudgetError:
            return None

    def _own_spills(self, positions: tuple[int, ...]) -> int:
        kernels = {self._launches[position].kernel for position in positions}
        return max(each.spilled_bytes if (each := self._assemble(kernel.body.module)) else 0 for kernel in kernels)
