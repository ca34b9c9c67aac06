"""Where a block's tile lies, and which sites a thread holds. Positions go on past the lattice, but sites wrap."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kfuse.fusion.emission.tiles.shape import Axis, Point, TileShape
from kfuse.fusion.emission.writer import Blank, KernelWriter
from kfuse.fusion.time_loop import Box
from kfuse.ir.types import I32, I64, round_up
from kfuse.ir.values import TRUE, Value, integer


class Sites(NamedTuple):
    """The sites that one thread holds."""

    along: list[list[Value]]
    """For each axis, the coordinate of each of its points."""
    owned: dict[Point, Value]
    """Whether a point is in the tile's core."""

    def of(self, point: Point) -> list[Value]:
        return [axis[k] for axis, k in zip(self.along, point, strict=True)]


def setting(writer: KernelWriter, blank: Blank) -> Value:
    return writer.parameter(blank, I32, blank.name)


class TilePosition:
    def __init__(self, writer: KernelWriter, box: Box, shape: TileShape) -> None:
        self._writer, self._builder, self._box, self._shape = writer, writer.builder, box, shape
        self._axes = [{name: setting(writer, Blank(name, k)) for name in Axis._fields} for k in range(len(box))]
        self._starts = [
            self._builder.binary("add", axis["first"], self._builder.binary("mul", tile, axis["core"]))
            for tile, axis in zip(
                self._digits("ctaid", [each["tiles"] for each in self._axes]), self._axes, strict=True
            )
        ]
        self.thread = self._digits("tid", [integer(I32, count) for count in shape.threads])
        """Its place in the block along each axis."""

    def is_plain(self, interior: Box, rare: Sequence[Box]) -> Value:
        """Return whether the tile lies in the interior, and meets none of some boxes."""
        reaches = [extent - 1 for extent in self._shape.extents]
        inside = [(low, high - reach) for (low, high), reach in zip(interior, reaches, strict=True)]
        conditions = list(map(self._within, self._starts, inside))
        for box in rare:
            meeting = [(low - reach, high) for (low, high), reach in zip(box, reaches, strict=True)]
            conditions.append(self._builder.binary("xor", self._all(map(self._within, self._starts, meeting)), TRUE))
        return self._all(conditions)

    def meets(self, sites: Sites, box: Box) -> Value:
        """Return whether a thread has a site in a box."""
        either = functools.partial(self._builder.binary, "or")
        axes = zip(sites.along, box, strict=True)
        return self._all(functools.reduce(either, (self._within(each, ends) for each in axis)) for axis, ends in axes)

    @property
    def core_end(self) -> Value:
        """The number of the first plane after the core."""
        return self._builder.binary("add", self._axes[0]["margin"], self._axes[0]["core"])

    def sites(self, *, wraps: bool, zero: Value | int = 0, plane: Value | None = None) -> Sites:
        """Compute the thread's sites. A `zero` that the compilers cannot see through keeps them from doing so early,
        and from holding every address in a register for as long as the loop runs.

        A tile that streams gives its `plane`. One outside the tile is not owned, and has the last one's sites.
        """
        builder, along, owned = self._builder, [], []
        for k, (axis, points) in enumerate(zip(self._axes, self._shape.points, strict=True)):
            first = builder.binary("add", builder.binary("mul", self.thread[k], points), zero)
            if plane is not None and k == 0:
                inside, last = [plane], integer(I32, self._shape.planes - 1)
                offsets = [builder.call(I32, "llvm.umin.i32", plane, last)]
            else:
                inside = offsets = [builder.binary("add", first, point, "nsw") for point in range(points)]
            positions = [builder.binary("add", self._starts[k], each, "nsw") for each in offsets]
            deciding = inside if k < len(self._axes) - 1 else [first] * points  # a core splits no row
            in_core = [
                builder.compare("ult", builder.binary("sub", each, axis["margin"]), axis["core"]) for each in deciding
            ]
            if wraps:
                in_core = [
                    self._all([own, self._within(each, self._box[k])])
                    for own, each in zip(in_core, positions, strict=True)
                ]
                positions = [self._wrapped(each, k) for each in positions]
            may_be_negative = not wraps or self._box[k][0] < 0  # a temporary may start before the arrays do
            along.append([builder.resize(each, I64, signed=may_be_negative) for each in positions])
            owned.append(in_core)
        every = self._shape.every_point
        return Sites(along, {point: self._all(map(list.__getitem__, owned, point)) for point in every})

    def _wrapped(self, position: Value, axis: int) -> Value:
        (low, high), builder = self._box[axis], self._builder
        extent = high - low + 1
        positive = builder.binary("add", position, round_up(2 * self._shape.extents[axis], extent) - low)
        return builder.binary("add", builder.binary("urem", positive, extent), low)

    def _within(self, value: Value, ends: tuple[int, int]) -> Value:
        return self._builder.compare("ule", self._builder.binary("sub", value, ends[0]), ends[1] - ends[0])

    def _all(self, conditions: Iterable[Value]) -> Value:
        return functools.reduce(functools.partial(self._builder.binary, "and"), conditions)

    def _digits(self, register: str, bases: list[Value]) -> list[Value]:
        builder, digits = self._builder, []
        number = builder.resize(self._writer.register(register), I32)
        for base in reversed(bases[1:]):
            digits.append(builder.binary("urem", number, base))
            number = builder.binary("udiv", number, base)
        return [number, *reversed(digits)]
