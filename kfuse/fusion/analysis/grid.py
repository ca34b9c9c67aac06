"""The coordinates by which a launch's threads are known."""

import functools
from dataclasses import dataclass

import islpy as isl

from kfuse.frontends.kernel import Dim3
from kfuse.fusion import sets


@dataclass(frozen=True)
class Grid:
    """One coordinate for each axis in use, `ctaid * ntid + tid`, or two for an axis in `split`.

    Most kernels use only that sum, and their footprints are then linear in it. For the others, two coordinates avoid
    divisions. The outermost coordinate comes first.
    """

    blocks: Dim3
    block: Dim3
    split: bool = False

    @functools.cached_property
    def _dimensions(self) -> list[tuple[str, int, int]]:
        """The kind, axis and extent of each coordinate."""
        if self.split:
            every = [(kind, axis, shape[axis]) for kind, shape in self._shapes for axis in (2, 1, 0)]
        else:
            every = [("both", axis, self.blocks[axis] * self.block[axis]) for axis in (2, 1, 0)]
        return [dimension for dimension in every if dimension[2] > 1] or every[-1:]

    @property
    def _shapes(self) -> tuple[tuple[str, Dim3], ...]:
        return ("ctaid", self.blocks), ("tid", self.block)

    @property
    def rank(self) -> int:
        return len(self._dimensions)

    def threads(self, rank: int) -> isl.Set:
        """Return all threads, in a space that has further, free dimensions up to `rank`."""
        return sets.box((0, extent - 1) for _, _, extent in self._dimensions).add_dims(sets.SET, rank - self.rank)

    def register(self, name: str, axis: int, rank: int) -> isl.PwAff:
        """Return the value of `tid`, `ntid`, `ctaid` or `nctaid`."""
        extent = dict(self._shapes)[name.removeprefix("n")][axis]
        if name.startswith("n") or extent == 1:
            return sets.constant(rank, extent if name.startswith("n") else 0)
        index = self._dimensions.index((name, axis, extent) if self.split else self._both(axis))
        coordinate = sets.coordinate(rank, index)
        if self.split or (name == "tid" and self.blocks[axis] == 1):
            return coordinate
        size = self.block[axis]
        return coordinate.mod_val(sets.val(size)) if name == "tid" else sets.floor_divide(coordinate, size)

    def _both(self, axis: int) -> tuple[str, int, int]:
        return "both", axis, self.blocks[axis] * self.block[axis]

    def name_thread(self, point: list[int]) -> str:
        """Name a thread by `ctaid * ntid + tid`, as its author would."""
        position = [0, 0, 0]
        for (kind, axis, _), value in zip(self._dimensions, point, strict=False):
            position[axis] += value * self.block[axis] if kind == "ctaid" else value
        used = 1 + max((axis for _, axis, _ in self._dimensions), default=0)
        return str(position[0]) if used == 1 else str(tuple(position[:used]))
