"""Joins relations that differ by equal steps, as those of an unrolled loop do. isl would not find the pattern."""

import functools
from collections.abc import Iterator, Sequence

import islpy as isl

from kfuse.fusion.isl import sets
from kfuse.fusion.isl.coalescing import coalesce

_FEW_PIECES = 8


def in_runs(relations: Sequence[isl.Map]) -> Iterator[isl.Map]:
    """Yield one relation for each run of them, with the number of each in `relations` as a further argument."""
    axis, first = relations[0].dim(sets.IN) if relations else 0, 0
    number = sets.coordinate(axis + 1, axis)
    while first < len(relations):
        step, last = _step_between(relations[first : first + 2]), first
        while step and last + 1 < len(relations) and _moved(relations[last], step).is_equal(relations[last + 1]):
            last += 1
        run = relations[first].add_dims(sets.IN, 1).intersect_domain(sets.between(number, first, last))
        if step and last > first:
            run = run.sum(sets.stack([sets.plus(number, -first).scale_val(sets.val(each)) for each in step]).as_map())
        yield run
        first = last + 1


def united(relations: Sequence[isl.Map]) -> isl.Map:
    """Return the union of some relations, in few pieces."""
    if len(relations) > _FEW_PIECES:
        relations = [sets.keep_inputs(each, relations[0].dim(sets.IN)) for each in in_runs(relations)]
    return coalesce(functools.reduce(isl.Map.union, relations))


def _step_between(pair: Sequence[isl.Map]) -> list[int] | None:
    """Guess the step from the first values of one argument. With divisions, trying would take longer than it saves."""
    if len(pair) < 2 or any(each.wrap().involves_locals() for each in pair):
        return None
    if (common := pair[0].domain().intersect(pair[1].domain())).is_empty():
        return None
    one, other = (sets.least(sets.single(sets.sample(common)).apply(each)) for each in pair)
    return list(map(int.__sub__, other, one))


def _moved(relation: isl.Map, step: Sequence[int]) -> isl.Map:
    return relation.apply_range(sets.translation(step))
