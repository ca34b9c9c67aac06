"""Cuts a long trace into stretches that repeat, so that a loop is planned once, however long it or its step is.

A *run* is one sequence of kernels, the *step*, many times over. Any cut is correct, since stretches are submitted in
order and each is planned with only what is known of it. So everything here is a cheap guess, made without footprints.
"""

import functools
import itertools
import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from kfuse.fusion.cost import MOST_MEMBERS
from kfuse.scheduler.launch.commands import LaunchConfig
from kfuse.scheduler.plans.trace import Fact, Facts, Location, Trace, is_below

SHORT = 48
"""No more launches than these are always planned together. Most stretches of dependent steps are as long."""
_LONGEST_TILED = 240  # the deeper a pass of a time loop may be, the less it moves
_TILED_STEPS = (48, 24, 12, 6)  # after any of these, two or three buffers that rotate are back in their places
_RECURRENCE = 96  # the length of a stretch that becomes a loop in one kernel
_LARGEST_INDEX = 1 << 30
_SIDE_BY_SIDE = 512  # the length of a stretch of independent steps, which can all share a kernel
_MANY_THREADS = 1 << 22  # such a step gains nothing beside others
_MOST_VARIANTS = 128  # independent steps of different sizes, each of which needs a proof
_LEAST_STEPS, _LEAST_LONG_STEPS = 8, 4  # a burst of launches holds only a few long ones
_LONG_STEP = 2 * SHORT
_LONGEST_STEP = 256  # a longer one is cut by its content
_LONGEST_IRREGULAR = 512
_CONTEXT = 16  # the launches that decide on a cut by content, and that the stretch before it looks at

_SHORT_STEPS = [f"(.{{{period}}})\\{period}{{{SHORT // period},}}" for period in range(1, 7)]
_LONGER_STEPS = [
    f"(.{{7,{_LONGEST_STEP}}}?)\\7{{{_LEAST_STEPS - 1},}}",
    f"(.{{{_LONG_STEP},{_LONGEST_STEP}}}?)\\8{{{_LEAST_LONG_STEPS - 1},}}",
]
_RUN = re.compile("|".join([*_SHORT_STEPS, *_LONGER_STEPS]), re.DOTALL)
"""With a character for each kernel: some steps, which are more than `SHORT` launches."""


class Stretch(NamedTuple):
    start: int
    stop: int
    horizon: int
    """The launches up to here are looked at, to see what they overwrite."""
    is_irregular: bool = False
    """Whether it is part of a long sequence in which no step was found, and so may never come again."""


class _Run(NamedTuple):
    start: int
    stop: int
    period: int

    def steps(self, count: int) -> list[range]:
        """Return the positions of its first steps."""
        return [range(self.start + k * self.period, self.start + (k + 1) * self.period) for k in range(count)]

    def places(self) -> list[slice]:
        """Return the positions of each launch of the step."""
        return [slice(first, self.stop, self.period) for first in range(self.start, self.start + self.period)]


def cut(trace: Trace, facts: list[Facts], start: int, stop: int) -> Iterator[Stretch]:
    """Yield the stretches between two positions. Integers that count steps are struck from `facts`."""
    done, in_runs = start, 0
    for first, last, period in _runs(_spelled(trace.configs[start:stop])) if stop - start > SHORT else ():
        run = _Run(start + first, start + last, period)
        if (steps := _steps_at_a_time(run, trace, facts)) is None:
            in_runs += last - first
            continue
        yield from _between_runs(trace.configs, done, run.start, in_runs)
        for first in range(run.start, run.stop, steps * period):
            done, in_runs = min(first + steps * period, run.stop), 0
            yield Stretch(first, done, min(done + period, stop))
    yield from _between_runs(trace.configs, done, stop, in_runs)


def _spelled(configs: Sequence[LaunchConfig]) -> str:
    letters: dict[object, str] = {}
    return "".join([letters.setdefault(config.launcher, chr(len(letters))) for config in configs])


@functools.lru_cache(maxsize=16)
def _runs(kernels: str) -> list[_Run]:
    return [_Run(*found.span(), len(found[found.lastindex or 0])) for found in _RUN.finditer(kernels)]


def _between_runs(configs: Sequence[LaunchConfig], start: int, stop: int, in_runs: int) -> Iterator[Stretch]:
    """Yield one stretch, unless too many of its launches are in no run."""
    if stop - start - in_runs > _LONGEST_IRREGULAR:
        cuts = [start, *(start + each for each in _cuts_by_content(configs[start:stop])), stop]
        yield from (Stretch(first, last, min(last + _CONTEXT, stop), True) for first, last in itertools.pairwise(cuts))
    elif start < stop:
        yield Stretch(start, stop, stop)


def _cuts_by_content(configs: Sequence[LaunchConfig]) -> Iterator[int]:
    """Cut where a hash of the next kernels is the largest far and wide, as content-defined chunking does.

    That depends on nothing further away, so each repeat of a long step is cut at the same places.
    """
    numbers = [int(config.launcher.image.digest[:8], 16) for config in configs]
    hashes = [hash(tuple(numbers[k : k + _CONTEXT])) for k in range(len(numbers) - _CONTEXT)]
    last = 0
    for k in range(SHORT + 1, len(hashes) - SHORT):
        is_peak = max(hashes[k - SHORT : k]) < hashes[k] > max(hashes[k + 1 : k + 1 + SHORT])
        if is_peak or k - last == _LONGEST_STEP:
            yield (last := k)


def _steps_at_a_time(run: _Run, trace: Trace, facts: list[Facts]) -> int | None:
    """Return how many steps of a run to plan together, or None if it needs no cutting."""
    configs, length = trace.configs, run.stop - run.start
    if not _depends_on_the_last(run, trace):
        if any(len(set(zip(configs[each], facts[each], strict=True))) > _MOST_VARIANTS for each in run.places()):
            return _steps_of_one_size(run, configs)
        first_step = configs[run.start : run.start + run.period]
        if any(math.prod(each.grid + each.block) >= _MANY_THREADS for each in first_step):
            return max(SHORT // run.period, 1) if length > MOST_MEMBERS else None
        return _steps_side_by_side(run, trace) if length > _SIDE_BY_SIDE else None
    if any(len(set(configs[place])) > 1 for place in run.places()):
        return _steps_of_one_size(run, configs)
    if _may_be_a_recurrence(run, trace, facts):
        for place in run.places():
            _strike_counters(facts, place, _limits_of_counters(configs[place.start], facts[place]))
        return max(_RECURRENCE // run.period, dependent_steps(trace, run.start, run.period))
    struck = [_strike_counters(facts, place) for place in run.places()]
    return dependent_steps(trace, run.start, run.period) if any(struck) or length > MOST_MEMBERS else None


def dependent_steps(trace: Trace, start: int, period: int) -> int:
    """Return how many steps that depend on each other to plan together. The trace has two of them from `start` on."""
    is_loop = _may_be_tiled(_Run(start, start + 2 * period, period), trace)
    deep = (steps for steps in _TILED_STEPS if is_loop and steps * period <= _LONGEST_TILED)
    return next(deep, max(SHORT // period, 1))


def _may_be_tiled(run: _Run, trace: Trace) -> bool:
    """Whether a step has only maps, among them a stencil, and starts from what the step before it wrote."""
    first, second = run.steps(2)
    traits = [trace.configs[position].launcher.traits for position in second]
    read = {pointer for k, own in zip(second, traits, strict=True) for pointer in _arrays(trace, k, own.read)}
    reads_slices = len({allocation for allocation, _ in read}) < len(read)
    if not all(each.is_map for each in traits) or not (reads_slices or any(each.may_be_stencil for each in traits)):
        return False
    inputs, written = set[Location](), set[Location]()
    for position, own in zip(second, traits, strict=True):
        inputs |= _arrays(trace, position, own.read) - written
        written |= _written(trace, position)
    return any(inputs & _written(trace, position) for position in first)


def _steps_of_one_size(run: _Run, configs: Sequence[LaunchConfig]) -> int:
    """Return how many steps the first sizes last for. The user's own step is probably that long."""
    later = range(run.start + run.period, min(run.start + SHORT, run.stop))
    return next(((k - run.start) // run.period for k in later if configs[k] is not configs[k - run.period]), 1)


def _steps_side_by_side(run: _Run, trace: Trace) -> int:
    """If the steps come back to their first arrays, the user's own step ends there, and a stretch holds whole ones."""
    most, first = max(_SIDE_BY_SIDE // run.period, 1), trace.pointers[run.start : run.start + run.period]
    starts = range(run.start + run.period, min(run.start + _SIDE_BY_SIDE + 1, run.stop), run.period)
    again = next((k - run.start for k in starts if trace.pointers[k : k + run.period] == first), 0)
    return max(SHORT // again, 1) * again // run.period if again > run.period else most


def _depends_on_the_last(run: _Run, trace: Trace) -> bool:
    """Whether the second step names an array that the first, or it, writes."""
    steps = run.steps(2)
    first, second = ({pointer for k in step for pointer in trace.pointers[k]} for step in steps)
    return any(_written(trace, position) & first & second for position in itertools.chain(*steps))


def _written(trace: Trace, position: int) -> set[Location]:
    signature, launcher = trace.configs[position].signature, trace.configs[position].launcher
    return _arrays(trace, position, signature.addresses if signature.may_roam else launcher.traits.written)


def _arrays(trace: Trace, position: int, inputs: Collection[int]) -> set[Location]:
    pointers = zip(trace.configs[position].signature.addresses, trace.pointers[position], strict=True)
    return {pointer for index, pointer in pointers if index in inputs}


def _may_be_a_recurrence(run: _Run, trace: Trace, facts: list[Facts]) -> bool:
    """Whether each launch is a map on the same arrays, and a counter moves its stores."""
    for place in run.places():
        config, distinct = trace.configs[place.start], set(facts[place])
        traits, columns = config.launcher.traits, zip(*distinct, strict=True)
        counters = {k for k, column in zip(config.signature.indices, columns, strict=False) if len(set(column)) > 1}
        has_counter = len(distinct) >= _LEAST_STEPS and not counters.isdisjoint(traits.store_indices)
        if not (traits.is_map and has_counter and len(set(trace.pointers[place])) == 1):
            return False
    return True


def _limits_of_counters(config: LaunchConfig, facts: Sequence[Facts]) -> list[int]:
    """Return guesses, the tightest first: the integers that stay the same, since one may be the number of rows, and
    that up to which rows of an element for each thread do not overflow an index."""
    fixed = (column[0] for column in zip(*facts, strict=True) if len(set(column)) == 1)
    numbers = (int.from_bytes(each, "little") for each in fixed if isinstance(each, bytes))
    most = max(_LARGEST_INDEX // math.prod(config.grid + config.block), 2)
    return sorted({most, *(each for each in numbers if each < most)})


def _strike_counters(facts: list[Facts], place: slice, limits: Sequence[int] = ()) -> bool:
    """If one launch of a step has many different integers, make those unknown in all steps, but for a limit."""
    distinct = set(facts[place])
    if len(distinct) < _LEAST_STEPS:
        return False

    def struck(column: set[Fact]) -> Fact:
        holding = (limit for limit in limits if all(is_below(each, limit) for each in column))
        return column.pop() if len(column) == 1 else next(holding, None)

    facts[place] = [tuple(struck(set(column)) for column in zip(*distinct, strict=True))] * len(facts[place])
    return True
