"""How far the nonsense at a tile's ends gets into it while a time loop runs.

Each axis is followed by itself, and coordinate by coordinate. So a boundary kernel widens the halo once, by what lies
across it, and not again in every period.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kfuse.fusion.isl import sets
from kfuse.fusion.time_loop import MOST_PERIODS, Field, Sweep, TimeLoop
from kfuse.memos import memoized

LONGEST_TILE = 512
"""In sites, along any axis."""

Halo = tuple[tuple[int, int], ...]
"""For each axis, how many sites at a tile's lower and upper end may hold nonsense."""
_BELOW_AND_ABOVE = np.array([[-1], [1]])


class _Dependency(NamedTuple):
    """Along one axis, a sweep reads a field so many steps from the coordinates of some intervals."""

    field: Field
    step: int
    intervals: tuple[tuple[int, int], ...]


@memoized(256)
def halos_of(loop: TimeLoop) -> list[Halo]:
    """Return what a tile must have around its own sites, for those to be right after 0, 1, ... periods."""
    boxes = {
        sweep: [
            (read.field, shift, sets.boxes(sites))
            for read in sweep.reads.values()
            for shift, sites in read.shifts.items()
        ]
        for sweep in loop.sweeps
    }
    along_axes = []
    for axis, ends in enumerate(loop.box):
        dependencies = {
            sweep: {_Dependency(field, shift[axis], tuple(box[axis] for box in where)) for field, shift, where in reads}
            for sweep, reads in boxes.items()
        }
        along_axes.append(_along_an_axis(loop, ends, dependencies))
    return list(zip(*along_axes, strict=True))


def _along_an_axis(
    loop: TimeLoop, ends: tuple[int, int], dependencies: dict[Sweep, set[_Dependency]]
) -> list[tuple[int, int]]:
    """A value's *reach* is how far below and above its site the loaded values lie that it may depend on."""
    every = set[_Dependency]().union(*dependencies.values())
    ring = _shortened(ends, {end for each in every for interval in each.intervals for end in interval})
    readers = {each: _within(ring, each.intervals) for each in every}
    reaches = dict.fromkeys(loop.fields, np.zeros((2, len(ring)), np.int64))
    found, widest = [(0, 0)], np.zeros(2, np.int64)
    for _ in range(MOST_PERIODS):
        for stage in loop.stages:
            before = dict(reaches)
            for sweep in stage.sweeps:
                needed = np.zeros((2, len(ring)), np.int64)
                for each in dependencies[sweep]:
                    through = np.roll(before[each.field], -each.step, axis=1) + each.step * _BELOW_AND_ABOVE
                    np.maximum(needed, through, out=needed, where=readers[each])
                reaches |= {field: np.maximum(reaches[field], needed) for field in sweep.written}
                widest = np.maximum(widest, needed.max(axis=1))
        found.append((int(widest[0]), int(widest[1])))
    return found


def _shortened(ends: tuple[int, int], marks: set[int]) -> NDArray[np.int64]:
    """Return the coordinates near the ends or a mark. Those between are all alike, and no tile spans what is left."""
    low, high = ends
    near = (np.arange(max(mark - LONGEST_TILE, low), min(mark + LONGEST_TILE, high) + 1) for mark in {*ends, *marks})
    return np.unique(np.concatenate(list(near)))


def _within(coordinates: NDArray[np.int64], intervals: tuple[tuple[int, int], ...]) -> NDArray[np.bool_]:
    inside = np.zeros(len(coordinates), bool)
    for low, high in intervals:
        inside |= (low <= coordinates) & (coordinates <= high)
    return inside
