"""The shape of a tile, and how tiles cover a lattice."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from kfuse.fusion.halos import Halo
from kfuse.fusion.time_loop import Box
from kfuse.ir.types import round_up

Point = tuple[int, ...]
"""A site, counted from the first of those that a thread holds."""


class Axis(NamedTuple):
    """How tiles are laid along one axis. A tile's *core* is the sites that it owns and stores."""

    first: int
    """Where the first tile starts."""
    margin: int
    """The sites in front of each core."""
    core: int
    tiles: int


class TileShape(NamedTuple):
    """A thread holds a box of `points`, and a block has a box of `threads`. Along the last axis they are one warp."""

    points: tuple[int, ...]
    threads: tuple[int, ...]
    planes: int = 0
    """If any, the block is one plane thick, and streams through so many along the first axis."""

    @property
    def extents(self) -> tuple[int, ...]:
        first, *others = (points * threads for points, threads in zip(self.points, self.threads, strict=True))
        return self.planes or first, *others

    @property
    def block_threads(self) -> int:
        return math.prod(self.threads)

    @property
    def rows(self) -> Iterator[Point]:
        """A thread's points without their last coordinate."""
        return itertools.product(*map(range, self.points[:-1]))

    @property
    def every_point(self) -> Iterator[Point]:
        return itertools.product(*map(range, self.points))

    def cover(self, box: Box, halo: Halo) -> list[Axis] | None:
        """Return the tiles whose cores cover a box, or None if the halo leaves none. No core splits a thread's row."""
        axes: list[Axis] = []
        units = (*[1] * (len(box) - 1), self.points[-1])
        for (low, high), (before, after), extent, unit in zip(box, halo, self.extents, units, strict=True):
            margin, start = round_up(before, unit), low // unit * unit
            if (core := extent - margin - round_up(after, unit)) <= 0:
                return None
            tiles = (high - start) // core + 1
            if self.planes and not axes:  # these take as long as their cores are, so all get the same share
                core = (high - start) // tiles + 1
            axes.append(Axis(start - margin, margin, core, tiles))
        return axes
