"""Finds the time loops among a batch's launches."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from kfuse.fusion.accesses import accesses_of
from kfuse.fusion.launch import Address, Buffer, Launch

_LONGEST_PERIOD = 96
_LEAST_STEPS = 4
_MOST_COLOURS = 4


class Repeat(NamedTuple):
    """Launches that come again and again on the same arrays. An integer that differs among them is unknown."""

    start: int
    period: tuple[Launch, ...]
    periods: int
    temporaries: frozenset[Buffer]
    """The buffers that each period has anew, as array expressions do. `period` names those of the last."""
    moving: frozenset[tuple[int, int]]
    """The launches and inputs that point elsewhere in their buffer in each period, as into a series of values."""
    entering: frozenset[tuple[Buffer, Buffer]]
    """Where each period makes a new array for the next: the last, which `period` names for all, and the first."""

    @property
    def positions(self) -> range:
        return range(self.start, self.start + self.periods * len(self.period))

    @property
    def steps_in_a_period(self) -> int:
        """A step ends where its kernels come again, on whichever arrays."""
        kernels = [launch.kernel for launch in self.period]
        return len(kernels) // next(k for k in itertools.count(1) if kernels[k:] + kernels[:k] == kernels)


def find_repeats(launches: Sequence[Launch], dying: Collection[Buffer]) -> Iterator[Repeat]:
    """Yield the longest repeat, and then those before it and after it. Only a `dying` buffer gives way to another."""
    finder, parts = _Finder(launches, dying), [range(len(launches))]
    while parts:
        part = parts.pop()
        if runs := list(finder.runs_in(part)):
            _, length, periods = max(runs, key=lambda run: run[1] * run[2])
            equals = [run for run in runs if run[1:] == (length, periods)]
            repeat = _repeat(launches, *equals[len(equals) // 2])  # halving keeps many short ones from costing n²
            if repeat.steps_in_a_period * repeat.periods >= _LEAST_STEPS:
                yield repeat
            parts += range(part.start, repeat.start), range(repeat.positions.stop, part.stop)


def by_colours(repeat: Repeat, launches: Sequence[Launch]) -> Repeat | None:
    """Return the repeat with a few periods as one, if its integers take turns, as the colour of a sweep does."""
    integers = [[each for each in launches[k].inputs if isinstance(each, int)] for k in repeat.positions]
    length = len(repeat.period)
    counts = range(1, min(_MOST_COLOURS, repeat.periods // 2, _LONGEST_PERIOD // length) + 1)
    colours = next((n for n in counts if integers[n * length :] == integers[: -n * length]), 1)
    return _repeat(launches, repeat.start, colours * length, repeat.periods // colours) if colours > 1 else None


def _repeat(launches: Sequence[Launch], start: int, length: int, periods: int) -> Repeat:
    stages = [launches[start + stage : start + length * periods : length] for stage in range(length)]
    columns = [list(zip(*(launch.inputs for launch in own), strict=True)) for own in stages]
    addresses = {
        (stage, index): column
        for stage, own in enumerate(columns)
        for index, column in enumerate(own)
        if isinstance(column[-1], Address) and len(set(column)) > 1
    }
    lives = [[each.buffer for each in column] for column in addresses.values() if column[0].buffer != column[-1].buffer]
    successors = {each[-2]: each[-1] for each in lives}
    moving = frozenset(place for place, column in addresses.items() if column[0].buffer == column[-1].buffer)
    entering = frozenset((successors[each[-1]], each[0]) for each in lives if each[-1] in successors)
    temporaries = frozenset(each[-1] for each in lives).difference(successors, dict(entering))

    def in_common(column: Sequence[Address | int | None]) -> Address | int | None:
        if isinstance(last := column[-1], Address):
            return last._replace(buffer=successors.get(last.buffer, last.buffer))
        return last if len(set(column)) == 1 else None

    period = (
        own[-1]._replace(inputs=tuple(map(in_common, inputs))) for own, inputs in zip(stages, columns, strict=True)
    )
    return Repeat(start, tuple(period), periods, temporaries, moving, entering)


class _Finder:
    def __init__(self, launches: Sequence[Launch], dying: Collection[Buffer]) -> None:
        written = {access.buffer for launch in launches for access in accesses_of(launch) if access.writes}
        numbers: dict[Launch, int] = {}
        self._spelled = [numbers.setdefault(_spelling(launch, written), len(numbers)) for launch in launches]
        self._buffers = [[each.buffer for each in launch.inputs if isinstance(each, Address)] for launch in launches]
        self._dying, self._uses = dying, dict[Buffer, list[tuple[int, int]]]()
        for position, buffers in enumerate(self._buffers):
            for place, buffer in enumerate(buffers):
                self._uses.setdefault(buffer, []).append((position, place))

    def runs_in(self, part: range) -> Iterator[tuple[int, int, int]]:
        """Yield the start, the length of a period and the number of periods, for short periods first."""
        for length in range(1, min(_LONGEST_PERIOD, len(part) // 2) + 1):
            alike = [self._spelled[k] == self._spelled[k + length] and self._recurs(k, length) for k in part[:-length]]
            for repeats, run in itertools.groupby(zip(part, alike, strict=False), lambda each: each[1]):
                if repeats and len(positions := [k for k, _ in run]) >= length:
                    cuts = ((self._lives_cut(k, length), k) for k in positions[:length])
                    start = min(((count, k) for count, k in cuts if count is not None), default=(0, None))[1]
                    if start is not None and positions[-1] + 1 - start >= length:
                        yield start, length, (positions[-1] + 1 - start) // length + 1

    def _recurs(self, position: int, length: int) -> bool:
        """Whether a period later each buffer is the same, or one that is just as old."""
        for buffer, later in zip(self._buffers[position], self._buffers[position + length], strict=True):
            birth, place = self._uses[buffer][0]
            if later != buffer and not (buffer in self._dying and self._uses[later][0] == (birth + length, place)):
                return False
        return True

    def _lives_cut(self, start: int, length: int) -> int | None:
        """Return how many new arrays a period from here would take over, or None if two of a kind overlap."""
        own, later = (set().union(*self._buffers[first : first + length]) for first in (start, start + length))
        lives = [(self._uses[each][0][0], self._uses[each][-1][0]) for each in own - later]
        if any(death >= min(birth, start) + length for birth, death in lives):
            return None
        return sum(birth < start for birth, _ in lives)


def _spelling(launch: Launch, written: Collection[Buffer | None]) -> Launch:
    """Return what must be equal in each period. Of the inputs, that is only the offsets into written buffers."""
    offsets = (each.offset * (each.buffer in written) if isinstance(each, Address) else None for each in launch.inputs)
    return launch._replace(inputs=tuple(offsets))
