"""Makes one kernel of a run of launches whose counters lead each thread along a column of its own."""

from collections.abc import Sequence
from dataclasses import replace

from kfuse.fusion import cost
from kfuse.fusion.analysis.launches import analyze_as_written
from kfuse.fusion.emission.recurrences import emit_recurrence
from kfuse.fusion.emission.scalars import TABLE, columns_of
from kfuse.fusion.emission.writer import Argument, Scalar
from kfuse.fusion.isl.budgets import budget
from kfuse.fusion.launch import Launch
from kfuse.fusion.members import Member
from kfuse.fusion.recurrence_legality import check_recurrence
from kfuse.fusion.refusal import Objection, Reason
from kfuse.fusion.schedule.passes import Pass
from kfuse.fusion.schedule.unit import Node, Unit
from kfuse.fusion.search.periods import Repeat

_PROOF_BUDGET = 4


def loop_in_threads(repeat: Repeat, unit: Unit) -> Node | Objection | None:
    """Return a repeat as one kernel, or why not. Return None unless each launch has a counter with a limit."""
    length, positions = len(repeat.period), tuple(repeat.positions)
    limits = [_limits(positions[stage::length], unit) for stage in range(length)]
    if not all(limits) or repeat.temporaries or repeat.moving or repeat.entering:
        return None
    with budget(_PROOF_BUDGET):
        if objection := check_recurrence(repeat.period, limits):
            return objection
    members = list(filter(None, map(_as_written, repeat.period)))
    if len(members) < length:
        return None
    columns = columns_of(members, ())
    if 8 * repeat.periods * (len(columns) + 1) > unit.target.parameter_bytes:
        return Objection(Reason.TOO_LARGE, f"its arguments would take more than {unit.target.parameter_bytes} bytes")
    kernel = emit_recurrence(members, repeat.periods)
    if objection := cost.check_grid(kernel.blocks, unit.target):
        return objection
    table = [Scalar(first + stage, index) for first in positions[::length] for stage, index in columns]
    arguments: list[Argument] = [value for each in kernel.arguments for value in (table if each is TABLE else [each])]
    return Node(positions, passes=((Pass(positions, replace(kernel, arguments=tuple(arguments))),),))


def _limits(positions: Sequence[int], unit: Unit) -> dict[int, int]:
    """Return the inputs that have a limit at all of some positions, each with the largest."""
    inputs = range(len(unit.launches[positions[0]].inputs))
    columns = {index: [unit.limits.get((position, index), 0) for position in positions] for index in inputs}
    return {index: max(column) for index, column in columns.items() if all(column)}


def _as_written(launch: Launch) -> Member | None:
    footprint = analyze_as_written(launch)
    return None if footprint is None else Member(launch, footprint, ())
