"""The stage that writes a kernel for each group, and has them all assembled in parallel."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from kfuse.fusion.emission.writer import FusedKernel
from kfuse.fusion.isl.budgets import OverBudgetError
from kfuse.fusion.refusal import Objection, Reason, Refusal
from kfuse.fusion.schedule.candidates import (
    Candidate,
    candidates_for_group,
    candidates_for_launch,
    fit,
    gains_alone,
    likely_kernels,
)
from kfuse.fusion.schedule.kernel_graph import KernelGraph
from kfuse.fusion.schedule.partition import partition
from kfuse.fusion.schedule.stencils import pull_producers
from kfuse.fusion.schedule.unit import Node, Unit
from kfuse.fusion.schedule.work import OutOfWorkError


class _Options(NamedTuple):
    """A node's candidates, the most ambitious first, and the kernels that are worth assembling ahead."""

    likely: list[FusedKernel]
    candidates: Iterator[Candidate]


def write_kernels(unit: Unit) -> None:
    """Give every group a kernel. One that spills, or is over budget, is cut in two, and each half is planned anew."""
    nodes, unit.graph = list(_written_nodes(unit)), KernelGraph()
    for node in nodes:
        unit.graph.add(node, unit.predecessors_of(node))


def _written_nodes(unit: Unit) -> Iterator[Node]:
    nodes = unit.graph.in_order()
    groups_first = sorted(nodes, key=lambda node: node.group is None)  # they gain more from the budget
    options = {node: _options(unit, node) for node in groups_first}
    if unit.target.is_gpu:
        unit.assemble_ahead(each for own in options.values() if isinstance(own, _Options) for each in own.likely)
    for node in nodes:
        fitted = _fit(unit, node, own) if isinstance(own := options[node], _Options) else own
        if isinstance(fitted, Candidate):
            yield Node(node.positions, candidate=fitted, kernel=fitted.emit())
        elif node.group is None:
            yield node
        else:
            yield from _cut_in_two(unit, node.positions, fitted)


def _cut_in_two(unit: Unit, positions: tuple[int, ...], why: Objection) -> Iterator[Node]:
    half = len(positions) // 2
    unit.refusals.insert(0, Refusal(positions[half - 1], positions[half], *why))
    for part in map(unit.part, (positions[:half], positions[half:])):
        partition(part)
        pull_producers(part)
        yield from _written_nodes(part)
        unit.refusals[1:1] = part.refusals


def _options(unit: Unit, node: Node) -> _Options | Objection:
    """Write a node's most ambitious kernel, which is nearly always the one."""
    if node.passes:
        return _Options([], iter(()))
    try:
        if node.group is not None:
            candidates = candidates_for_group(
                node.positions, node.group, node.numbering, unit.liveness, unit.target, unit.work
            )
        else:
            (position,) = node.positions
            alone = candidates_for_launch(position, unit.launches[position], unit.target, unit.work)
            candidates = (each for each in alone if gains_alone(each.group))
        if (first := next(candidates, None)) is None:
            return _Options([], candidates)
        return _Options(likely_kernels(first), itertools.chain([first], candidates))
    except (OverBudgetError, OutOfWorkError) as error:
        return _given_up(unit, node, error)


def _fit(unit: Unit, node: Node, options: _Options) -> Candidate | Objection:
    try:
        fitted = fit(options.candidates, unit.assemble, lambda: _own_spills(unit, node))
    except (OverBudgetError, OutOfWorkError) as error:
        return _given_up(unit, node, error)
    if isinstance(fitted, Candidate):
        return fitted
    return Objection(Reason.SPILLS, f"as one kernel, {len(node.positions)} launches would spill {fitted} bytes")


def _given_up(unit: Unit, node: Node, error: Exception) -> Objection:
    if isinstance(error, OutOfWorkError):
        return unit.work.objection(f"compiling {len(node.positions)} launches as one kernel")
    return Objection(Reason.BUDGET, "writing the fused kernel took too many steps")


def _own_spills(unit: Unit, node: Node) -> int:
    kernels = {unit.launches[position].kernel for position in node.positions}
    return max(each.spilled_bytes if (each := unit.assemble(kernel.body.module)) else 0 for kernel in kernels)
