"""Finds the threads that can share straight code."""

import math
from collections.abc import Iterator, Sequence

import islpy as isl

from kfuse.fusion.emission.instances import Use
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.coalescing import coalesce

_SAMPLES = 24
_PRIMES = (5, 2, 3, 7, 11, 13, 17, 19, 23)  # multiples of their roots spread evenly, and line up with no pattern


def find_interior(uses: Sequence[Use], threads: isl.Set, busy: Sequence[tuple[int, int]]) -> isl.Set:
    """Return a large set of threads that all make the same accesses, at offsets that are linear if they mostly are.

    An access that most of the `busy` box skips, such as a boundary's, stays behind its guard instead of shrinking the
    set. Any answer is correct, so sampling is good enough.
    """
    samples = [
        sets.single(
            low + int((high - low + 1) * (k * math.sqrt(prime) % 1))
            for (low, high), prime in zip(busy, _PRIMES, strict=False)
        )
        for k in range(1, _SAMPLES + 1)
    ]
    interior, is_narrowed = threads, False
    for condition in _conditions(uses, sets.centre(busy)):
        if not interior.is_subset(condition):
            kept = [each for each in samples if each.is_subset(condition)]
            if 2 * len(kept) >= _SAMPLES:
                interior, samples, is_narrowed = coalesce(interior.intersect(condition)), kept, True
    return sets.tidy(interior) if is_narrowed else sets.empty(len(busy))


def _conditions(uses: Sequence[Use], centre: list[int]) -> Iterator[isl.Set]:
    yield from {id(use.must): use.must for use in uses}.values()
    bent = {sets.text(use.offset): use.offset for use in uses if use.offset is not None and not use.form}
    for offset in bent.values():
        if (tangent := _tangent(offset, centre)) is not None:
            yield sets.tidy(offset.eq_set(tangent))


def _tangent(function: isl.PwAff, centre: list[int]) -> isl.PwAff | None:
    """Return the linear function that agrees at `centre` and one step along each axis."""
    steps = ([value + (axis == k) for k, value in enumerate(centre)] for axis in range(len(centre)))
    if (here := sets.value_at(function, centre)) is None:
        return None
    slopes = [0 if (value := sets.value_at(function, step)) is None else value - here for step in steps]
    return sets.linear(slopes, here - sum(slope * value for slope, value in zip(slopes, centre, strict=True)))
