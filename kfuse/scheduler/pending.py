"""The commands that a queue has recorded and not yet submitted."""

from collections.abc import Hashable
from typing import NamedTuple

from kfuse.fusion.launch import Address, Batch, Buffer, Discard, Launch
from kfuse.scheduler.launcher import Shape, Value
from kfuse.scheduler.memory import Allocation, Pointer, View

_NULL = bytes(8)


class Command(NamedTuple):
    shape: Shape
    values: list[Value]


class Pending:
    """Keeps, as commands arrive, a key that holds all that their plan may rely on: the `Batch`, in a cheaper form."""

    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.discards: list[tuple[int, View]] = []
        self.orderings: list[tuple[int, int]] = []
        self.allocations: dict[Allocation, int] = {}
        """Each with its number, in order of appearance."""
        self._launch_keys: list[Hashable] = []

    def add(self, shape: Shape, values: list[Value]) -> None:
        self.commands.append(Command(shape, values))
        launcher, keys, numbers = shape.launcher, self._launch_keys, self.allocations
        keys.append(shape)
        for index, value in enumerate(values):
            if isinstance(value, Pointer):
                keys.append((numbers.setdefault(value.allocation, len(numbers)), value.offset))
            elif index in launcher.summary.index_inputs:
                keys.append(value)
            elif index in launcher.pointers:
                keys.append(value == _NULL)
            else:
                keys.append(None)

    def discard(self, view: View) -> None:
        self.discards.append((len(self.commands), view))

    def snapshot(self) -> "Snapshot":
        """Judge now which allocations are abandoned."""
        buffers = tuple((each.nbytes, each.exposed, each.is_abandoned) for each in self.allocations)
        discards = tuple(
            (position, self.allocations[view.start.allocation], view.start.offset, *view[1:3], view.dtype.itemsize)
            for position, view in self.discards
        )
        return Snapshot(tuple(self._launch_keys), buffers, discards, tuple(self.orderings))


class Snapshot(NamedTuple):
    launches: tuple[Hashable, ...]
    """Each launch's shape, followed by a key for each of its inputs."""
    buffers: tuple[tuple[int, bool, bool], ...]
    discards: tuple[tuple[int, int, int, tuple[int, ...], tuple[int, ...], int], ...]
    orderings: tuple[tuple[int, int], ...]

    @property
    def shapes(self) -> list[Shape]:
        return [key for key in self.launches if isinstance(key, Shape)]

    def to_batch(self) -> Batch:
        buffers = [Buffer(number, nbytes, exposed) for number, (nbytes, exposed, _) in enumerate(self.buffers)]
        inputs: list[list[Address | int | None]] = []
        for key in self.launches:
            if isinstance(key, Shape):
                inputs.append([])
            elif isinstance(key, tuple):
                inputs[-1].append(Address(buffers[key[0]], key[1]))
            elif isinstance(key, bytes):
                inputs[-1].append(int.from_bytes(key, "little", signed=True))
            else:
                inputs[-1].append(0 if key else None)
        return Batch(
            tuple(
                Launch(shape.launcher.kernel, shape.grid, shape.block, shape.shared_bytes, tuple(values))
                for shape, values in zip(self.shapes, inputs, strict=True)
            ),
            tuple(
                Discard(position, Address(buffers[number], offset), shape, strides, itemsize)
                for position, number, offset, shape, strides, itemsize in self.discards
            ),
            frozenset(buffer for buffer, (_, _, abandoned) in zip(buffers, self.buffers, strict=True) if abandoned),
            self.orderings,
        )
