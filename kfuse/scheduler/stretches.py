"""Cuts a long batch into stretches that repeat, so that a loop of any length is planned once.

A *run* is one sequence of kernels, the *step*, many times over. Any cut is correct, since stretches are submitted in
order and each is planned with only what is known of it. So everything here is a cheap guess, made without footprints.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kfuse.fusion.cost import MOST_MEMBERS
from kfuse.memos import memoized
from kfuse.scheduler.commands import ADDRESS, Facts
from kfuse.scheduler.launcher import Launcher, Shape
from kfuse.scheduler.memory import Pointer

SHORT = 48
"""No more launches than these are always planned together. It is also the length of a stretch of dependent steps."""
_SIDE_BY_SIDE = 512  # the length of a stretch of independent steps, which can all share a kernel
_MOST_VARIANTS = 128  # independent steps of different sizes, each of which needs a proof
_LEAST_STEPS = 8
_LONGEST_STEP = 256
_MOST_GUESSES = 64


class Stretch(NamedTuple):
    start: int
    stop: int
    horizon: int
    """The launches up to here are looked at, to see what they overwrite."""


class _Run(NamedTuple):
    start: int
    stop: int
    period: int


def cut(
    shapes: Sequence[Shape], facts: list[Facts], pointers: Sequence[tuple[Pointer, ...]], start: int, stop: int
) -> Iterator[Stretch]:
    """Yield the stretches between two positions. Integers that count steps are struck from `facts`."""
    done = start
    for relative in _runs(tuple([shape.launcher for shape in shapes[start:stop]])):
        run = _Run(start + relative.start, start + relative.stop, relative.period)
        if (steps := _steps_at_a_time(run, shapes, facts, pointers)) is None:
            continue
        if done < run.start:
            yield Stretch(done, run.start, run.start)
        for first in range(run.start, run.stop, steps * run.period):
            done = min(first + steps * run.period, run.stop)
            yield Stretch(first, done, min(done + run.period, stop))
    if done < stop:
        yield Stretch(done, stop, stop)


def _steps_at_a_time(
    run: _Run, shapes: Sequence[Shape], facts: list[Facts], pointers: Sequence[tuple[Pointer, ...]]
) -> int | None:
    """Return how many steps of a run to plan together, or None if it needs no cutting."""
    places = [slice(first, run.stop, run.period) for first in range(run.start, run.start + run.period)]
    length = run.stop - run.start
    if not _depends_on_the_last(run, shapes, pointers):
        if any(len(set(zip(shapes[place], facts[place], strict=True))) > _MOST_VARIANTS for place in places):
            return _steps_of_one_size(run, shapes)
        return max(_SIDE_BY_SIDE // run.period, 1) if length > _SIDE_BY_SIDE else None
    if any(len(set(shapes[place])) > 1 for place in places):
        return _steps_of_one_size(run, shapes)
    struck = [_strike_counters(facts, place) for place in places]
    return max(SHORT // run.period, 1) if any(struck) or length > MOST_MEMBERS else None


def _steps_of_one_size(run: _Run, shapes: Sequence[Shape]) -> int:
    """Return how many steps the first sizes last for. The user's own step is probably that long."""
    later = range(run.start + run.period, min(run.start + SHORT, run.stop))
    return next(((k - run.start) // run.period for k in later if shapes[k] is not shapes[k - run.period]), 1)


def _depends_on_the_last(run: _Run, shapes: Sequence[Shape], pointers: Sequence[tuple[Pointer, ...]]) -> bool:
    """Whether the second step names an array that the first, or it, writes."""
    steps = [range(run.start + k * run.period, run.start + (k + 1) * run.period) for k in range(2)]
    first, second = ({pointer for k in step for pointer in pointers[k]} for step in steps)
    written = {pointer for k in itertools.chain(*steps) for pointer in shapes[k].launcher.written(pointers[k])}
    return not written.isdisjoint(first & second)


def _strike_counters(facts: list[Facts], place: slice) -> bool:
    """If one launch of a step has many different integers, make those unknown in all steps."""
    distinct = set(facts[place])
    if len(distinct) < _LEAST_STEPS:
        return False
    columns = [set(column) for column in zip(*distinct, strict=True)]
    if any(ADDRESS in column and len(column) > 1 for column in columns):
        return False
    facts[place] = [tuple(column.pop() if len(column) == 1 else None for column in columns)] * len(facts[place])
    return True


@memoized(16)
def _runs(kernels: tuple[Launcher, ...]) -> list[_Run]:
    runs, start = [], 0
    while start < len(kernels) - SHORT:
        if run := next(_runs_from(kernels, start), None):
            runs.append(run)
        start = run.stop if run else start + 1
    return runs


def _runs_from(kernels: tuple[Launcher, ...], start: int) -> Iterator[_Run]:
    longest = min(_LONGEST_STEP, (len(kernels) - start) // _LEAST_STEPS)
    periods = (period for period in range(1, longest + 1) if kernels[start + period] is kernels[start])
    for period in itertools.islice(periods, _MOST_GUESSES):
        step, stop = kernels[start : start + period], start + period
        while kernels[stop : stop + period] == step:
            stop += period
        if stop - start >= max(_LEAST_STEPS * period, SHORT + 1):
            yield _Run(start, stop, period)
