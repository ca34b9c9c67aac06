"""A kernel on one device: checks the shapes of its launches, and runs it as written."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import struct
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from kfuse.backends.cache import compile_cached
from kfuse.backends.device import Call, Chain, Device, Executable, Stream
from kfuse.cache import digest
from kfuse.errors import CompileError, LaunchError
from kfuse.frontends.kernel import Dim3, Field, Kernel, Kind, Variable, interface_of
from kfuse.frontends.listing import Listing
from kfuse.ir import types
from kfuse.scheduler import release
from kfuse.scheduler.binding import Binder, BinderMaker, binder_for, decline
from kfuse.scheduler.commands import ADDRESS, Command, Facts, Fields, Value
from kfuse.scheduler.memory import Pointer
from kfuse.scheduler.naming import arrays_as_written
from kfuse.scheduler.traits import traits_of
from kfuse.scheduler.variables import locate
from kfuse.workers import WorkerKilledError

if TYPE_CHECKING:
    from kfuse.scheduler.scheduler import Scheduler

_REGISTERS_PER_BLOCK = 65_536
_MOST_SHAPES = 4096
_NULL = bytes(8)


class Compiled(NamedTuple):
    executable: Executable
    llvm_ir: str | None
    """None for a kernel that cannot be lifted."""
    fields: tuple[tuple[int, int], ...]
    """The offset and the size of each input in the packed arguments."""
    argument_bytes: int

    def call(self, grid: Dim3, block: Dim3, shared_bytes: int) -> Call:
        return Call(self.executable, grid, block, shared_bytes, self.argument_bytes)

    def layout(self, are_addresses: Iterable[bool]) -> str:
        """Return the `struct` format of the arguments, which takes addresses as integers and all else as bytes."""
        layout, end = "", 0
        for (offset, size), is_address in zip(self.fields, are_addresses, strict=True):
            layout += f"{offset - end}x{'Q' if is_address else f'{size}s'}"
            end = offset + size
        return f"{layout}{self.argument_bytes - end}x"


def compile_listing(device: Device, listing: Listing) -> Compiled:
    return Compiled(compile_cached(device, listing), listing.text, listing.fields, listing.argument_bytes)


def _fields_as_declared(kernel: Kernel) -> tuple[tuple[tuple[int, int], ...], int]:
    fields, end = [], 0
    for parameter in kernel.parameters:
        fields.append((types.round_up(end, parameter.align), parameter.size))
        end = sum(fields[-1])
    return tuple(fields), end


@dataclass(frozen=True, eq=False)
class Shape:
    """A checked grid and block. Equal launches get the same object, which makes plan keys cheap."""

    launcher: Launcher
    grid: Dim3
    block: Dim3
    shared_bytes: int
    bind: Binder

    @functools.cached_property
    def compiled(self) -> Compiled:
        return self.launcher.compiled_for(math.prod(self.block))

    @functools.cached_property
    def call(self) -> Call:
        call, kernel = self.compiled.call(self.grid, self.block, self.shared_bytes), self.launcher.kernel
        arrays = functools.partial(arrays_as_written, kernel, self.compiled.fields)
        return call._replace(members=(kernel.name,), arrays=arrays)

    @functools.cached_property
    def _chain(self) -> Chain:
        return self.launcher.device.chain([self.call])

    def run(self, stream: Stream, values: Iterable[Value]) -> None:
        encoded = [value if isinstance(value, bytes) else value.encode() for value in values]
        stream.run(self._chain, self.launcher.pack(*encoded))

    def commands(self, arguments: Sequence[Pointer | Fields]) -> list[Command]:
        """Return the command for the author's arguments, or none if the grid is empty."""
        return [] if 0 in self.grid else [(self, *self.launcher.inputs(arguments))]


class Launcher:
    def __init__(self, kernel: Kernel, scheduler: Scheduler, make_binder: BinderMaker = binder_for) -> None:
        self.kernel, self.device = kernel, scheduler.device
        self.shapes: dict[tuple[Any, ...], Shape] = {}
        """By their dimensions, and by each way in which those were spelled."""
        self._bind: Binder = decline
        self.is_dropped = False
        self._traits = traits_of(kernel)
        self._listing: Listing | None = None
        self._sources: list[Pointer | tuple[int, slice]] = [(k, slice(None)) for k in range(len(kernel.parameters))]
        self._pointers: frozenset[int] = frozenset()
        """The inputs that are addresses, whatever is passed for them."""
        self._escaping = self._traits.escaping
        """The inputs whose array may be reached, from now on, in ways that kfuse cannot see."""
        self._roams = self._traits.roams
        try:
            body = kernel.body
        except WorkerKilledError:
            raise
        except CompileError as reason:
            self._compiled = Compiled(self.device.load_original(kernel, reason), None, *_fields_as_declared(kernel))
            return
        self._listing = listing = body.listing
        self._sources = [
            _source(origin, size, scheduler) for origin, (_, size) in zip(body.inputs, listing.fields, strict=True)
        ]
        self._pointers = listing.pointers
        self._escaping |= {  # an address that the code takes for a number
            k
            for k, origin in enumerate(body.inputs)
            if isinstance(origin, Field) and kernel.parameters[origin.argument].kind is Kind.WORD
        } - self._pointers
        if self._escaping.isdisjoint(self._pointers):  # the quick way takes only numbers for the other inputs
            self._bind = make_binder(kernel, self._pointers, self._traits.index_inputs)
        if self._traits.is_opaque:  # it will run as written, and an error belongs to this call
            self._compiled = compile_listing(self.device, listing)

    @functools.cached_property
    def digest(self) -> str:
        """Stands for all that a plan may learn of the kernel."""
        if self._listing is None:
            return digest(interface_of(self.kernel), self._traits.constraint)
        inputs = [each.name if isinstance(each, Variable) else each for each in self.kernel.body.inputs]
        return digest(interface_of(self.kernel), self._listing.digest, inputs)

    @functools.cached_property
    def _compiled(self) -> Compiled:
        assert self._listing is not None
        return compile_listing(self.device, self._listing)

    def still_to_compile(self) -> Listing | None:
        return None if "_compiled" in vars(self) else self._listing

    def compiled_for(self, threads: int) -> Compiled:
        """Return the kernel as written, with few enough registers for a block of this size."""
        resources = self._compiled.executable.resources
        needed = types.round_up(resources.registers, 8) * types.round_up(threads, 128) if resources else 0
        if needed <= _REGISTERS_PER_BLOCK or self._listing is None or self.kernel.required_block:
            return self._compiled
        bounded = self._listing.module.copy()
        others = (each for each in bounded.entry.attributes if not each.startswith('"nvvm.max'))
        bounded.entry.attributes = (*others, f'"nvvm.maxntid"="{threads}"')
        return compile_listing(self.device, Listing.of(bounded))

    @functools.cached_property
    def pack(self) -> Callable[..., bytes]:
        return struct.Struct("<" + self._compiled.layout([False] * len(self._sources))).pack

    def inputs(self, arguments: Sequence[Pointer | Fields]) -> tuple[Facts, tuple[Pointer, ...], tuple[Value, ...]]:
        """Return what the normalised code takes, given the author's arguments."""
        values: list[Value] = []
        facts: list[bytes | bool | None] = []
        for index, source in enumerate(self._sources):
            value = source if isinstance(source, Pointer) else _field(arguments[source[0]], source[1])
            if isinstance(value, Pointer):
                facts.append(ADDRESS)
                if index in self._escaping:
                    value.allocation.expose()
            else:
                is_known = index in self._traits.index_inputs or (index in self._pointers and value == _NULL)
                facts.append(value if is_known else None)
            values.append(value)
        return tuple(facts), tuple(value for value in values if isinstance(value, Pointer)), tuple(values)

    def executables(self) -> list[Executable]:
        """Return the code that has been loaded to run it as written."""
        return [self._compiled.executable] if "_compiled" in vars(self) else []

    def written(self, pointers: Sequence[Pointer]) -> Iterable[Pointer]:
        """Guess which of a command's addresses are written through."""
        origins = self._traits.written
        if self._traits.is_opaque or len(pointers) != len(self._pointers) or not origins <= self._pointers:
            return pointers
        return (pointer for index, pointer in zip(sorted(self._pointers), pointers, strict=True) if index in origins)

    def may_roam(self, facts: Facts) -> bool:
        """Whether a command may reach arrays that it does not name."""
        return self._roams or any(facts[k] is None for k in self._pointers)

    def inputs_from(self, argument: int) -> list[int]:
        """Return the inputs that are made from one of the author's arguments."""
        return [
            k for k, source in enumerate(self._sources) if not isinstance(source, Pointer) and source[0] == argument
        ]

    def is_steered_by(self, argument: int) -> bool:
        """Whether one of the author's arguments may decide which bytes of the other arrays are touched."""
        return not (self._traits.index_inputs | self._traits.tested_pointers).isdisjoint(self.inputs_from(argument))

    def shape(self, grid: Any, block: Any, shared_bytes: Any) -> Shape:
        key = dimensions(grid, "grid"), dimensions(block, "block"), dimensions(shared_bytes, "shared_bytes", 1)[0]
        if (shape := self.shapes.get(key)) is None:
            self._check(*key)
            if len(self.shapes) >= _MOST_SHAPES:
                self.shapes.clear()
            shape = Shape(self, *key, decline if 0 in key[0] or self._roams else self._bind)
            if self._traits.is_opaque:
                self.device.check(shape.call)
            self.shapes[key] = shape
        with suppress(TypeError):  # a list is checked each time
            if not isinstance(grid, Iterator) and not isinstance(block, Iterator):
                self.shapes[grid, block, shared_bytes, type(grid), type(block)] = shape
        return shape

    def _check(self, grid: Dim3, block: Dim3, shared_bytes: int) -> None:
        kernel, target, threads = self.kernel, self.device.target, math.prod(block)
        static = self._listing.static_shared if self._listing else 0
        if not 0 < threads <= target.max_threads or any(map(operator.gt, block, target.max_block)):
            problem = f"a block has 1 to {target.max_threads} threads, and at most {target.max_block} on its axes"
        elif any(map(operator.gt, grid, target.max_grid)):
            problem = f"a grid has at most {target.max_grid} blocks on its axes"
        elif kernel.max_threads is not None and threads > kernel.max_threads:
            problem = f"its launch bounds allow at most {kernel.max_threads} threads in a block"
        elif kernel.required_block not in (None, block):
            problem = f"it requires the block {kernel.required_block}"
        elif static + shared_bytes > target.shared_bytes:
            problem = f"it needs {static + shared_bytes} bytes of shared memory, and a block has {target.shared_bytes}"
        else:
            return
        raise LaunchError(f"{kernel.name} cannot run with the grid {grid} and the block {block}: {problem}")


def _field(argument: Pointer | Fields, place: slice) -> Value:
    return argument if isinstance(argument, Pointer) else argument[place]


def _source(origin: Field | Variable, size: int, scheduler: Scheduler) -> Pointer | tuple[int, slice]:
    if isinstance(origin, Variable):
        return Pointer(locate(origin, scheduler), 0)
    return origin.argument, slice(origin.offset, origin.offset + size)


def dimensions(given: Any, role: str, most: int = 3) -> Dim3:
    if type(given) is int and given >= 0:
        return given, 1, 1
    try:
        parts = itertools.islice(given, most + 1) if isinstance(given, Iterable) else [given]
        numbers = [operator.index(each) for each in parts]
    except (TypeError, ValueError):
        numbers = []
    if not 0 < len(numbers) <= most or min(numbers) < 0:
        expected = "an integer or up to three" if most > 1 else "an integer"
        raise LaunchError(f"{role} must be {expected}, none of them negative, and not {given!r:.60}")
    x, y, z, *_ = *numbers, 1, 1
    return x, y, z


def launcher_for(kernel: Kernel, scheduler: Scheduler, make_binder: BinderMaker = binder_for) -> Launcher:
    launcher: Launcher | None = kernel._per_device.get(scheduler.device)
    if launcher is None:
        launcher = kernel._per_device.setdefault(scheduler.device, Launcher(kernel._twin, scheduler, make_binder))
        if kernel._twin is not kernel:
            weakref.finalize(kernel, release.note_dropped, launcher).atexit = False
    return launcher
