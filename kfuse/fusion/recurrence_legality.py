"""Whether a run of launches, such as one for each row of a recurrence, can become a loop in each of their threads.

Their counters are unknown, but have limits. If for any values within those only threads of the same number conflict,
then the loop keeps the order of every conflict.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import islpy as isl

from kfuse.fusion.accesses import BufferAccess, bind_accesses
from kfuse.fusion.analysis.footprint import analyze
from kfuse.fusion.analysis.grid import Grid
from kfuse.fusion.analysis.launches import known_inputs
from kfuse.fusion.analysis.summary import Freedom, summary_of
from kfuse.fusion.isl import sets
from kfuse.fusion.launch import Launch
from kfuse.fusion.refusal import Objection, Reason


def check_recurrence(period: Sequence[Launch], limits: Sequence[Mapping[int, int]]) -> Objection | None:
    """Refuse unless only threads of the same number conflict.

    `limits` has, for each launch, the inputs that are natural numbers below some limit.
    """
    uses: list[tuple[Launch, BufferAccess, isl.Map]] = []
    for launch, own in zip(period, limits, strict=True):
        summary, name = summary_of(launch.kernel), launch.kernel.name
        if summary.freedom is not Freedom.MAP or summary.outputs:
            return Objection(Reason.NO_PLACEMENT, f"{name} has {summary.constraint or 'output'}")
        if (launch.grid, launch.block) != (period[0].grid, period[0].block):
            return Objection(Reason.NO_PLACEMENT, f"{name} has other threads than {period[0].kernel.name}")
        if (found := _threads_of_bytes(launch, own)) is None:
            return Objection(Reason.BUDGET, f"the indices of {name} are too intricate to analyse")
        uses += ((launch, *each) for each in found)
    for (_, first, earlier), (launch, second, later) in itertools.combinations_with_replacement(uses, 2):
        if first.may_conflict(second):
            pairs = earlier.reverse().apply_range(later)
            if None in (first.buffer, second.buffer) or not pairs.is_subset(isl.Map.identity(pairs.get_space())):
                array = launch.kernel.input_name(second.site.origin)
                return Objection(
                    Reason.CROSS_THREAD_READ, f"in {launch.kernel.name}, other threads may use {array} too"
                )
    return None


def _threads_of_bytes(launch: Launch, limits: Mapping[int, int]) -> Iterator[tuple[BufferAccess, isl.Map]] | None:
    grid = Grid(launch.grid, launch.block, counters=tuple(limits.items()))
    if (footprint := analyze(summary_of(launch.kernel), grid, known_inputs(launch))) is None:
        return None
    positions, accesses = footprint.evaluation.grid.positions, bind_accesses(footprint, launch)
    return ((each, each.relation.reverse().apply_range(positions(each.relation.dim(sets.IN)))) for each in accesses)
