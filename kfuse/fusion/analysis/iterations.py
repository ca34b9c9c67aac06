"""Numbers the runs of a region's copies in the order in which a thread makes them: the rolled loop's iterations.

A point is the thread, the counters of the loops around the region, and last either the counter of a copy's own loop
or the number of the iteration.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence

import islpy as isl

from kfuse.fusion.analysis.copies import Copy, Region
from kfuse.fusion.analysis.evaluation import Evaluation
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.coalescing import coalesce
from kfuse.fusion.isl.sets import Form
from kfuse.ir.cfg import ControlFlow
from kfuse.ir.values import Value


class UnprovedError(Exception):
    """The region is not shown to be one loop."""


def require(condition: object) -> None:
    if not condition:
        raise UnprovedError


class Iterations:
    def __init__(self, region: Region, flow: ControlFlow, evaluation: Evaluation) -> None:
        self._region, self._flow, self._evaluation = region, flow, evaluation
        self.rank = evaluation.grid.rank + region.main.depth
        require(all(evaluation.most_trips(flow.loops[label]) for label in region.blocks if label in flow.loops))
        self._runs: dict[Copy, isl.Map] = {}
        """From each iteration that a copy performs to the point at which it does."""
        self._all = sets.empty(self.rank)
        for _, copies in itertools.groupby(region.copies, key=self._stage):
            self._number(list(copies))
        require(not self._all.is_empty())

    def _stage(self, copy: Copy) -> object:
        loop = self._flow.loop_of(copy.label)
        return copy if loop is self._region.main.parent else loop

    def _number(self, copies: list[Copy]) -> None:
        """Give numbers, above all those so far, to the copies of one loop or to one copy outside loops."""
        last = self.rank - 1
        *outer, counter = (sets.coordinate(self.rank, axis) for axis in range(self.rank))
        numbers = isl.Map.from_domain(self._all).move_dims(sets.OUT, 0, sets.IN, last, 1)
        latest = sets.lexmin(numbers.neg()).get_at(0).neg().add_dims(sets.IN, 1)
        first = coalesce(sets.plus(latest, 1).union_max(sets.constant(self.rank, 0)))
        for position, copy in enumerate(copies):
            may, must = (sets.keep_dims(side, self.rank) for side in self._evaluation.reach[copy.label])
            require(may.is_subset(must))
            points = may.intersect(counter.zero_set()) if self._stage(copy) is copy else may
            number = sets.plus(first.add(counter.scale_val(sets.val(len(copies)))), position)
            self._runs[copy] = sets.stack([*outer, number]).as_map().intersect_domain(points).reverse()
            self._all = self._all.union(self._runs[copy].domain())
        self._all = sets.tidy(self._all)

    def form(self, values: Sequence[Value]) -> Form | None:
        """Return the linear function of the iteration that each copy's value equals, if there is one."""
        graphs = []
        for (copy, runs), value in zip(self._runs.items(), values, strict=True):
            if not runs.is_empty():
                function = sets.keep_arguments(self._evaluation.value(value, copy.label), self.rank)
                if not runs.range().is_subset(function.domain()):
                    return None
                graphs.append(runs.apply_range(function.as_map()))
        graph = functools.reduce(isl.Map.union, graphs)
        form = sets.linear_hull(graph)
        return form if form and graph.is_subset(form.function.as_map()) else None

    def guards(self, hints: Iterable[Form]) -> list[Form]:
        """Return forms that are all at least zero at exactly the iterations that exist. None rises with the number.

        A loop's bound is nearly always on one of its indices, so the forms of those are the `hints`.
        """
        entered = sets.keep_dims(self._evaluation.reach[self._region.start].may, self.rank)
        context = entered.lower_bound_val(sets.SET, self.rank - 1, sets.val(0))

        def allowed(guards: Iterable[Form]) -> isl.Set:
            return functools.reduce(isl.Set.intersect, (guard.function.nonneg_set() for guard in guards), context)

        guards = [self._tightest(direction) for direction in self._directions(hints)]
        require(allowed(guards).is_subset(self._all))
        for guard in reversed(guards.copy()):
            if allowed(each for each in guards if each != guard).is_subset(guard.function.nonneg_set()):
                guards.remove(guard)
        # They are computed in 64 bits, one iteration beyond the last.
        tested = context.upper_bound_val(sets.SET, self.rank - 1, self._all.dim_max_val(self.rank - 1).add(sets.val(1)))
        require(all(tested.is_subset(sets.between(guard.function, -(2**63), 2**63 - 1)) for guard in guards))
        return guards

    def _directions(self, hints: Iterable[Form]) -> list[tuple[int, ...]]:
        """Return the coefficients that a guard may have, the likeliest first."""
        whole, grid = [hint.coefficients for hint in hints], self._evaluation.grid
        # The bound of a block-stride loop leaves out the part of an index that finds the block's row.
        lanes = [sets.as_linear(grid.register("tid", axis, self.rank)) for axis in range(3)]
        kept = {self.rank - 1, *(lane.coefficients.index(1) for lane in lanes if lane and any(lane.coefficients))}
        partial = [tuple(factor * (axis in kept) for axis, factor in enumerate(each)) for each in whole]
        faces = [
            tuple(sets.number(constraint.get_coefficient_val(sets.SET, axis)) for axis in range(self.rank))
            for piece in self._all.remove_divs().get_basic_sets()
            for constraint in piece.get_constraints()
        ]
        counter = (0,) * (self.rank - 1) + (1,)
        every = (tuple(sign * x for x in each) for each in [*whole, *partial, counter, *faces] for sign in (1, -1))
        return [direction for direction in dict.fromkeys(every) if any(direction) and direction[-1] <= 0]

    def _tightest(self, direction: tuple[int, ...]) -> Form:
        extent = sets.extent(self._all.apply(sets.linear(direction).as_map()))
        if extent is None:
            raise UnprovedError
        return Form(direction, -extent[0])
