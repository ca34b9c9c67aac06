"""Proves that each copy of an unrolled body takes up a running value where the copy before it left off."""

from collections.abc import Sequence

import islpy as isl

from kfuse.fusion.analysis.copies import Region
from kfuse.fusion.analysis.evaluation import Evaluation
from kfuse.fusion.analysis.iterations import require
from kfuse.fusion.isl import sets
from kfuse.ir.cfg import ControlFlow, Loop
from kfuse.ir.model import Instruction
from kfuse.ir.values import Value


class Accumulator:
    """Walks the region, and tracks at which points each value is the latest state of one accumulator.

    Each copy reads the state from its `inputs` entry, and defines the next in its own block as its `outputs` entry.
    """

    def __init__(
        self,
        region: Region,
        flow: ControlFlow,
        evaluation: Evaluation,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
    ) -> None:
        self._region, self._flow, self._evaluation = region, flow, evaluation
        self._steps = list(zip(region.copies, inputs, outputs, strict=True))
        self._counter = evaluation.grid.rank + region.main.depth - 1
        self.initial = self._before_region(inputs[0])
        self._latest = {self.initial: sets.universe(evaluation.rank)}
        for label in region.blocks:
            if label in flow.loops:
                self._enter(flow.loops[label])
            else:
                self._latest |= {phi.result: self._chosen(phi, label) for phi in flow.blocks[label].phis}
            self._run(label)

    def is_latest(self, value: Value, source: str, target: str) -> bool:
        """Whether a value is the state whenever an edge is taken."""
        return bool(self._evaluation.edge(source, target).may.is_subset(self._where(value)))

    def _where(self, value: Value) -> isl.Set:
        return self._latest.get(value, sets.empty(self._evaluation.rank))

    def _before_region(self, value: Value) -> Value:
        blocks = [self._flow.blocks[label] for label in self._region.blocks]
        phis: dict[Value, Instruction] = {phi.result: phi for block in blocks for phi in block.phis}
        while phi := phis.get(value):
            value = phi.operands[phi.labels.index(min(phi.labels, key=self._flow.order.index))]
        return value

    def _chosen(self, phi: Instruction, label: str) -> isl.Set:
        parts = []
        for value, source in zip(phi.operands, phi.labels, strict=True):
            taken = self._evaluation.edge(source, label).must.intersect(self._where(value))
            stays = self._flow.loop_of(source) is self._flow.loop_of(label)
            parts.append(taken if stays else taken.eliminate(sets.SET, self._counter, 1))
        return sets.union(parts, self._evaluation.rank)

    def _enter(self, loop: Loop) -> None:
        """Hand the state to the phis that get it both on entry and from the loop's last copy."""
        last = [output for copy, _, output in self._steps if copy.label in loop.blocks][-1:]
        holders = [
            phi.result
            for phi in self._flow.blocks[loop.header].phis
            if all(
                value in last if source in loop.blocks else self.is_latest(value, source, loop.header)
                for value, source in zip(phi.operands, phi.labels, strict=True)
            )
        ]
        iterations = self._evaluation.reach[loop.header].may
        self._supersede(iterations.eliminate(sets.SET, self._counter, 1))
        self._latest |= dict.fromkeys(holders, iterations)

    def _run(self, label: str) -> None:
        points = self._evaluation.reach[label].may
        for copy, given, output in self._steps:
            if copy.label == label:
                require(points.is_subset(self._where(given)))
                self._supersede(points)
                self._latest[output] = points

    def _supersede(self, points: isl.Set) -> None:
        self._latest = {value: where.subtract(points) for value, where in self._latest.items()}
