"""The command record, in which every launch ends, whoever made it.

    record:   the address of its LaunchConfig | its arguments | a handle for each allocation

Where the arguments hold an address, the record has only its offset, like a relocation, since a temporary may never get
memory. The executor reads records, and the rest of kfuse reads `Command`s.
"""

from __future__ import annotations

import bisect
import functools
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kfuse.backends.device import Call, Chain, Stream
from kfuse.errors import LaunchError
from kfuse.executor import tables
from kfuse.executor.tables import Move, Packer, Place
from kfuse.frontends.kernel import Dim3
from kfuse.fusion.refusal import Reason, Refusal
from kfuse.report import KernelReport, Submission
from kfuse.scheduler.launch.launcher import WORD, Compiled, Field, Launcher, dimensions
from kfuse.scheduler.launch.naming import arrays_as_written
from kfuse.scheduler.memory.allocation import Allocation, Pointer

Value = Pointer | bytes
_NO_PLAN = Refusal(0, 0, Reason.NO_PLAN, "no plan that gains was ready, so it ran as written; wait=True would wait")


def _reader(fields: Iterable[tuple[int, int, str]]) -> Callable[[bytes], tuple[Any, ...]]:
    """Return what reads some fields of a record, each with its `struct` code."""
    layout, end = "<", 0
    for offset, length, code in fields:
        layout, end = f"{layout}{offset - end}x{code}", offset + length
    return struct.Struct(layout).unpack_from


class Signature:
    """What a kernel's inputs are in some launches: addresses, null pointers, indices, or numbers that no proof uses."""

    def __init__(
        self, launcher: Launcher, addresses: tuple[int, ...], nulls: frozenset[int], guessed: frozenset[int]
    ) -> None:
        self.addresses, self.nulls, self.guessed = addresses, nulls, guessed
        """Inputs, with `addresses` in order of offset. A guessed one came as a number that points into an array."""
        self.fields: list[Field] = [(WORD + offset, size) for offset, size in launcher.fields]
        """Where each input stands in the record."""
        self.indices = sorted(launcher.traits.index_inputs.difference(addresses), key=self.fields.__getitem__)
        handles = WORD + launcher.argument_bytes
        self.places: list[Place] = [(self.fields[k][0], handles + WORD * n) for n, k in enumerate(addresses)]
        self.record_bytes = handles + WORD * len(addresses)
        self.read_offsets = _reader((*self.fields[k], "q") for k in addresses)
        self.read_facts = _reader((*self.fields[k], f"{self.fields[k][1]}s") for k in self.indices)
        self.may_roam = launcher.traits.roams or not launcher.pointers <= nulls.union(addresses)
        """Whether a command may reach arrays that it does not name."""
        self._launcher = launcher

    @functools.cached_property
    def moves(self) -> list[Move]:
        """The moves from a record to the packed arguments of the kernel as written."""
        places = dict(zip(self.addresses, self.places, strict=True))
        targets = enumerate(zip(self._launcher.compiled_for(1).fields, self.fields, strict=True))
        return [
            Move(tables.ADDRESS if k in places else tables.BYTES, target, size, places.get(k, (source, 0)))
            for k, ((target, _), (source, size)) in targets
        ]

    @functools.cached_property
    def pack(self) -> Packer:
        return tables.packer(self._launcher.compiled_for(1).argument_bytes, self.moves)


@dataclass(eq=False)
class LaunchConfig:
    """All of a launch but the values of its arguments. Equal ones are one object, which makes plan keys cheap."""

    launcher: Launcher
    signature: Signature
    grid: Dim3
    block: Dim3
    shared_bytes: int

    @classmethod
    def of(cls, launcher: Launcher, signature: Signature, grid: Any, block: Any, shared: Any) -> LaunchConfig | None:
        """Check a grid, a block and shared bytes as the user spelled them. Return None if the grid is empty."""
        shape = dimensions(grid, "grid"), dimensions(block, "block"), dimensions(shared, "shared_bytes", 1)[0]
        config: LaunchConfig | None = launcher.configs.get((signature, shape))
        if config is None:
            launcher.check(*shape)
            if 0 in shape[0]:
                return None
            config = cls(launcher, signature, *shape)
            if launcher.traits.is_opaque:
                launcher.device.check(config.call)
            launcher.configs[signature, shape] = config
        return config

    @functools.cached_property
    def compiled(self) -> Compiled:
        return self.launcher.compiled_for(math.prod(self.block))

    @functools.cached_property
    def call(self) -> Call:
        (executable, _, fields, nbytes), kernel = self.compiled, self.launcher.kernel
        arrays = functools.partial(arrays_as_written, kernel, fields)
        return Call(executable, self.grid, self.block, self.shared_bytes, nbytes, (kernel.name,), arrays)

    @functools.cached_property
    def chain(self) -> Chain:
        return self.launcher.device.chain([self.call])

    @functools.cached_property
    def as_written(self) -> Submission:
        """What a report says of one launch that runs by itself."""
        return Submission(1, (KernelReport.of(self.call, self.compiled.llvm_ir, (0,)),))

    @functools.cached_property
    def without_a_plan(self) -> Submission:
        """The same, where it would have fused if there had been a plan."""
        return Submission(1, self.as_written.kernels, refusals=(_NO_PLAN,))


class Command(NamedTuple):
    """One launch."""

    config: LaunchConfig
    record: bytes
    allocations: Sequence[Allocation]
    """One for each address in the record, and then any that it may reach in a way that kfuse cannot follow."""

    def run(self, stream: Stream) -> None:
        """Run it as written."""
        config, record, allocations = self
        chain = config.chain
        while (arguments := config.signature.pack(record)) is None:
            for allocation in allocations:
                allocation.address()
        stream.run(chain, arguments)


def allocations_of(commands: Iterable[Command]) -> Iterator[Allocation]:
    return (allocation for command in commands for allocation in command.allocations)


class Arguments:
    """The arguments of one launch, on their way to a command."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher, self._data = launcher, bytearray(launcher.argument_bytes)
        self._pointers, self._guessed = dict(launcher.addresses), set[int]()

    @classmethod
    def of(cls, launcher: Launcher, values: Iterable[Value]) -> Arguments:
        """Take one value for each declared parameter."""
        arguments = cls(launcher)
        for offset, value in zip(launcher.offsets, values, strict=True):
            arguments.put(offset, value)
        return arguments

    def put(self, offset: int, value: Value) -> None:
        if isinstance(value, Pointer):
            if value.is_read_only:
                self._refuse_stores(offset)
            self._pointers[offset] = value
        else:
            self._data[offset : offset + len(value)] = value

    def _refuse_stores(self, offset: int) -> None:
        launcher = self.launcher
        if not launcher.traits.written.isdisjoint(launcher.inputs_in(offset, WORD)):
            parameter = launcher.kernel.parameters[bisect.bisect(launcher.offsets, offset) - 1]
            raise LaunchError(
                f"{launcher.kernel.name} may write {parameter.name}, which is a read-only array of another library: "
                "pass a copy"
            )

    def resolve(self, inputs: Iterable[int], find: Callable[[int], Pointer | None], *, guess: bool = False) -> None:
        """Take those inputs for addresses whose bytes `find` knows as one."""
        for k in inputs:
            offset, size = self.launcher.fields[k]
            number = int.from_bytes(self._data[offset : offset + size], "little")
            if size == WORD and number and offset not in self._pointers and (pointer := find(number)):
                self._pointers[offset] = pointer
                self._guessed |= {k} if guess else set()

    def as_declared(self) -> list[bytes]:
        """Return the bytes of each declared parameter, with real addresses."""
        for offset, pointer in self._pointers.items():
            self._data[offset : offset + WORD] = pointer.encode()
        sizes = (each.size for each in self.launcher.kernel.parameters)
        return [bytes(self._data[k : k + size]) for k, size in zip(self.launcher.offsets, sizes, strict=True)]

    def commands(self, grid: Any, block: Any, shared_bytes: Any = 0) -> list[Command]:
        """Return the command, or none if the grid is empty."""
        launcher, data = self.launcher, self._data
        inputs = {offset: k for k, (offset, size) in enumerate(launcher.fields) if size == WORD}
        followed = {inputs[offset]: each for offset, each in sorted(self._pointers.items()) if offset in inputs}
        are_zero = (k for k in launcher.pointers if not any(data[(at := launcher.fields[k][0]) : at + WORD]))
        kinds = tuple(followed), frozenset(are_zero).difference(followed), frozenset(self._guessed)
        if (signature := launcher.signatures.get(kinds)) is None:
            signature = launcher.signatures[kinds] = Signature(launcher, *kinds)
        if (config := LaunchConfig.of(launcher, signature, grid, block, shared_bytes)) is None:
            return []
        allocations = [pointer.allocation for pointer in followed.values()]
        handles = struct.pack(f"<{len(allocations)}Q", *(each.handle for each in allocations))
        for offset, pointer in self._pointers.items():
            if offset in inputs:
                data[offset : offset + WORD] = pointer.offset.to_bytes(WORD, "little", signed=True)
                if lets_escape(launcher, inputs[offset]):
                    pointer.allocation.expose()
            elif launcher.inputs_in(offset, WORD):  # the code takes it in pieces, or within a whole struct
                data[offset : offset + WORD] = pointer.encode()
                pointer.allocation.expose()
                allocations.append(pointer.allocation)
        return [Command(config, id(config).to_bytes(WORD, "little") + data + handles, allocations)]


def lets_escape(launcher: Launcher, index: int) -> bool:
    """Whether an array that is passed for an input may be reached, from then on, in ways that kfuse cannot see."""
    return index in launcher.traits.escaping or index not in launcher.pointers


def may_write(launcher: Launcher, offset: int) -> bool:
    """Whether a launch, or a later one that finds its address, may write the array that is passed at an offset."""
    return launcher.traits.is_opaque or any(
        k in launcher.traits.written or lets_escape(launcher, k) for k in launcher.inputs_in(offset, WORD)
    )
