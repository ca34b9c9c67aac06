"""A tile's values, in the registers of its threads, and how a thread gets those of its neighbours.

Along a row they come by shuffles. Only the rows that another warp needs pass through shared memory. A thread at the
tile's end gets values of its own instead, which are nonsense, but of a size that slows no division or root.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable

from kfuse.fusion.emission.tiles.shape import Point, TileShape
from kfuse.fusion.emission.writer import BUFFER_ALIGNMENT, KernelWriter
from kfuse.fusion.time_loop import Field, Shift, TimeLoop
from kfuse.ir.builder import Builder
from kfuse.ir.types import I32, Int, Type, Vector
from kfuse.ir.values import Value, integer, zero

_MOST_DOUBLED_BYTES = 32 * 1024
_LAST_LANE = 31

Row = tuple[Field, Point]


def _foreign_rows(neighbours: Iterable[tuple[Field, Shift]], shape: TileShape) -> list[Row]:
    """Return the rows that a thread reads and does not hold, unless it is alone on their axes."""
    rows = ((field, tuple(map(int.__add__, row, shift))) for field, shift in neighbours for row in shape.rows)
    return [row for row in dict.fromkeys(rows) if any(_owner(row[1], shape)[0])]


def _exchanged_bytes(loop: TimeLoop, shape: TileShape) -> int:
    """Return the most that the threads of a block hand each other at one barrier."""
    phases = ([each for sweep in phase for each in sweep.neighbours] for phase in loop.phases)
    offered = ({(field, _owner(row, shape)[1]) for field, row in _foreign_rows(each, shape)} for each in phases)
    return max(sum(field.type.size for field, _ in rows) for rows in offered) * shape.points[-1] * shape.block_threads


def shared_bytes(loop: TimeLoop, shape: TileShape) -> int:
    """Two small buffers take turns, which saves the barrier that would keep an exchange from overwriting the last."""
    nbytes = _exchanged_bytes(loop, shape)
    return 2 * nbytes if nbytes <= _MOST_DOUBLED_BYTES else nbytes


def chunks(field: Field, count: int, alignment: int = BUFFER_ALIGNMENT) -> list[tuple[int, Type]]:
    """Return the first element and the type of each access that moves so many neighbouring elements."""
    width = max(min(count, alignment // field.type.size), 1)
    return [(first, Vector(width, field.type) if width > 1 else field.type) for first in range(0, count, width)]


def join(builder: Builder, of: Type, values: list[Value]) -> Value:
    """Return a chunk of the first values."""
    return builder.aggregate(of, values[: of.count]) if isinstance(of, Vector) else values[0]


def split(builder: Builder, chunk: Value) -> list[Value]:
    return [builder.extract(chunk, k) for k in range(chunk.type.count)] if isinstance(chunk.type, Vector) else [chunk]


def _owner(row: Point, shape: TileShape) -> tuple[tuple[int, ...], Point]:
    """Return how many threads away a row is on each axis, and what that thread calls it."""
    axes = list(zip(row, shape.points, shape.threads, strict=False))
    own = tuple(k % size for k, size, _ in axes)
    distance = tuple(k // size if threads > 1 else 0 for k, size, threads in axes)
    return distance, (row[0], *own[1:]) if shape.planes else own


class TileRegisters:
    """`thread` has the thread's place in its block along each axis. One that streams also holds `behind` planes."""

    def __init__(
        self, writer: KernelWriter, loop: TimeLoop, shape: TileShape, thread: list[Value], behind: int = 0
    ) -> None:
        self.lag = 0
        """How far the plane at which points count lies behind the newest."""
        self._writer, self._builder, self._shape, self._thread = writer, writer.builder, shape, thread
        self._buffer_bytes = _exchanged_bytes(loop, shape)
        self._is_doubled = shared_bytes(loop, shape) > self._buffer_bytes
        self._buffer = self._builder.alloca(I32, hint="buffer")
        self._builder.store(integer(I32, 0), self._buffer)
        points = [(first - lag, *rest) for lag in reversed(range(behind + 1)) for first, *rest in shape.every_point]
        self._slots = {field: {point: self._builder.alloca(field.type) for point in points} for field in loop.fields}
        self._values: dict[Field, dict[Point, Value]] = {}
        """What fields held at the last `exchange`: at the thread's own points, and at others that it has fetched."""
        self._offered: dict[Row, Callable[[], list[Value]]] = {}

    def get(self, field: Field, point: Point) -> Value:
        return self._builder.load(field.type, self._slots[field][point[0] - self.lag, *point[1:]])

    def set(self, field: Field, point: Point, value: Value) -> None:
        self._builder.store(value, self._slots[field][point[0] - self.lag, *point[1:]])

    def clear(self) -> None:
        for field, slots in self._slots.items():
            for slot in slots.values():
                self._builder.store(zero(field.type), slot)

    def advance(self) -> None:
        """Make room for the next plane. Only the values that are still needed take registers, and so are moved."""
        for field, slots in self._slots.items():
            for (first, *rest), slot in slots.items():
                if first < 0:
                    self._builder.store(self._builder.load(field.type, slots[first + 1, *rest]), slot)

    def read(self, point: Point, field: Field, shift: Shift) -> Value:
        """Return a point's own value as it is now, or a neighbour's as it was at the last `exchange`."""
        return self._value(field, tuple(map(int.__add__, point, shift))) if any(shift) else self.get(field, point)

    def exchange(self, neighbours: Collection[tuple[Field, Shift]]) -> None:
        """Get ready for some reads of neighbours. Every thread of the block must get here."""
        builder, shape, fields = self._builder, self._shape, dict.fromkeys(field for field, _ in neighbours)
        held = [(first + self.lag, *rest) for first, *rest in next(iter(self._slots.values()))]
        self._values = {field: {point: self.get(field, point) for point in held} for field in fields}
        rows = _foreign_rows(neighbours, shape)
        if not rows:
            return
        buffer = builder.load(I32, self._buffer)
        if self._is_doubled:
            builder.store(builder.binary("xor", buffer, self._buffer_bytes), self._buffer)
        else:
            self._writer.barrier()
        offered = sorted(
            dict.fromkeys((field, _owner(row, shape)[1]) for field, row in rows), key=lambda each: -each[0].type.size
        )
        sizes = (field.type.size * shape.points[-1] * shape.block_threads for field, _ in offered)
        starts = dict(zip(offered, itertools.accumulate(sizes, initial=0), strict=False))
        for (field, row), start in starts.items():
            values = [self._values[field][*row, x] for x in range(shape.points[-1])]
            for first, of, address in self._in_shared_memory(field, buffer, start, (0,) * len(row)):
                builder.store(join(builder, of, values[first:]), address)
        self._writer.barrier()
        owners = {(field, row): _owner(row, shape) for field, row in rows}
        self._offered = {
            (field, row): functools.partial(self._take, field, buffer, starts[field, own], distance)
            for (field, row), (distance, own) in owners.items()
        }

    def _value(self, field: Field, point: Point) -> Value:
        known, (*row, x), width = self._values[field], point, self._shape.points[-1]
        if point not in known:
            distance, own = _owner(tuple(row), self._shape)
            if not 0 <= x < width:
                known[point] = self._shuffle(self._value(field, (*row, x % width)), x // width)
            elif any(distance):
                known |= {(*row, k): each for k, each in enumerate(self._offered[field, tuple(row)]())}
            else:
                known[point] = known[*own, x]
        return known[point]

    def _take(self, field: Field, buffer: Value, start: int, distance: tuple[int, ...]) -> list[Value]:
        places = self._in_shared_memory(field, buffer, start, distance)
        return [each for _, of, address in places for each in split(self._builder, self._builder.load(of, address))]

    def _in_shared_memory(
        self, field: Field, buffer: Value, start: int, distance: tuple[int, ...]
    ) -> list[tuple[int, Type, Value]]:
        """Return each chunk of a row that another thread holds, with its address. Lanes lie side by side."""
        builder, number, places = self._builder, integer(I32, 0), []
        for own, step, threads in zip(self._thread, (*distance, 0), self._shape.threads, strict=True):
            other = builder.binary("add", own, step)
            other = builder.select(builder.compare("ult", other, threads), other, own)
            number = builder.binary("add", builder.binary("mul", number, threads), other)
        for first, of in chunks(field, self._shape.points[-1]):
            base = self._writer.shared(start + first * field.type.size * self._shape.block_threads)
            places.append(
                (first, of, builder.offset(base, builder.binary("add", buffer, builder.binary("mul", number, of.size))))
            )
        return places

    def _shuffle(self, value: Value, lanes: int) -> Value:
        builder, bits = self._builder, Int(8 * value.type.size)
        name, clamp = ("down", _LAST_LANE) if lanes > 0 else ("up", 0)

        def moved(word: Value) -> Value:
            settings = (integer(I32, each) for each in (abs(lanes), clamp))
            return builder.call(I32, f"llvm.nvvm.shfl.sync.{name}.i32", integer(I32, -1), word, *settings)

        if bits.size > I32.size:
            words = builder.cast("bitcast", value, Vector(bits.size // I32.size, I32))
            return builder.cast(
                "bitcast", join(builder, words.type, list(map(moved, split(builder, words)))), value.type
            )
        word = moved(builder.resize(builder.cast("bitcast", value, bits), I32))
        return builder.cast("bitcast", builder.resize(word, bits), value.type)
