"""Finds the time loops among a batch's launches."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kfuse.fusion.launch import Address, Launch

_LONGEST_PERIOD = 32
_LEAST_STEPS = 4


class Repeat(NamedTuple):
    """Launches that come again and again on the same arrays. An integer that differs among them is unknown."""

    start: int
    period: tuple[Launch, ...]
    periods: int

    @property
    def positions(self) -> range:
        return range(self.start, self.start + self.periods * len(self.period))

    @property
    def steps_in_a_period(self) -> int:
        """A step ends where its kernels come again, on whichever arrays."""
        kernels = [launch.kernel for launch in self.period]
        return len(kernels) // next(k for k in itertools.count(1) if kernels[k:] + kernels[:k] == kernels)


def find_repeats(launches: Sequence[Launch]) -> Iterator[Repeat]:
    """Yield the longest repeat, and then those before it and after it."""
    numbers: dict[Launch, int] = {}
    spelled = [numbers.setdefault(_without_numbers(launch), len(numbers)) for launch in launches]
    parts = [range(len(launches))]
    while parts:
        part = parts.pop()
        if found := max(_runs(spelled, part), key=lambda run: run[1] * run[2], default=None):
            start, length, periods = found
            stop = start + length * periods
            period = tuple(_in_common(launches[first:stop:length]) for first in range(start, start + length))
            if (repeat := Repeat(start, period, periods)).steps_in_a_period * periods >= _LEAST_STEPS:
                yield repeat
            parts += range(part.start, start), range(stop, part.stop)


def _runs(spelled: list[int], part: range) -> Iterator[tuple[int, int, int]]:
    """Yield the start, the length of a period and the number of periods, for short periods first."""
    for length in range(1, min(_LONGEST_PERIOD, len(part) // 2) + 1):
        for repeats, run in itertools.groupby(part[:-length], lambda k, by=length: spelled[k] == spelled[k + by]):  # type: ignore[misc]
            if repeats and len(positions := list(run)) >= length:
                yield positions[0], length, len(positions) // length + 1


def _without_numbers(launch: Launch) -> Launch:
    return launch._replace(inputs=tuple(each if isinstance(each, Address) else None for each in launch.inputs))


def _in_common(launches: Sequence[Launch]) -> Launch:
    columns = zip(*(launch.inputs for launch in launches), strict=True)
    return launches[0]._replace(inputs=tuple(column[0] if len(set(column)) == 1 else None for column in columns))
