"""Writes a kernel whose blocks each run a prologue, and then take the blocks of another kernel in turns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kfuse.fusion.analysis.origins import Origins
from kfuse.fusion.emission.linking import link
from kfuse.fusion.emission.writer import Argument, FusedKernel, KernelWriter, Scratch
from kfuse.fusion.launch import Address, Buffer
from kfuse.fusion.members import Member
from kfuse.ir.types import I32, PTR, VOID, Int
from kfuse.ir.values import Value, integer

_WORD_SIZES = (8, 4, 2, 1)


class Shared(NamedTuple):
    """An address in a block's shared memory."""

    offset: int


Place = Address | Scratch | Shared
Relocations = Mapping[Buffer, Scratch | Shared]
"""Where offset 0 of some buffers lies instead, at a multiple of 16 bytes."""


class Part(NamedTuple):
    """A kernel, and the buffers that it finds elsewhere."""

    kernel: FusedKernel
    moved: Relocations

    @property
    def arguments(self) -> list[Argument | Shared]:
        return [_place_of(each, self.moved) if isinstance(each, Address) else each for each in self.kernel.arguments]


class Word(NamedTuple):
    """A copy of a few bytes."""

    source: Place
    target: Place
    size: int


class Wrapped(NamedTuple):
    """A kernel's body, and what runs before it."""

    body: Part
    shared_bytes: int
    prologue: Part | None = None
    loads: tuple[Word, ...] = ()
    """Every block makes these before the prologue."""
    stores: tuple[Word, ...] = ()
    """The first block makes these after it."""


def _place_of(address: Address, moved: Relocations) -> Place:
    """Return where a byte of a buffer lies."""
    origin = moved.get(address.buffer)
    return address if origin is None else type(origin)(origin.offset + address.offset)


def words(addresses: Iterable[Address], source: Relocations, target: Relocations) -> Iterator[Word]:
    """Yield the copies of some bytes, as wide as their alignment allows."""
    left = set(addresses)
    while left:
        buffer, offset = first = min(left)
        runs = ({Address(buffer, offset + k) for k in range(size)} for size in _WORD_SIZES if offset % size == 0)
        run = next(run for run in runs if run <= left)
        yield Word(_place_of(first, source), _place_of(first, target), len(run))
        left -= run


def emit_wrapped(wrapped: Wrapped, members: Sequence[Member], resident_blocks: int | None = None) -> FusedKernel:
    """Return a kernel for the body's blocks. With a prologue, it is right on fewer blocks too."""
    body, shared_bytes, prologue, loads, stores = wrapped
    if not prologue and not stores:
        return replace(body.kernel, arguments=tuple(each for each in body.arguments if not isinstance(each, Shared)))
    writer = KernelWriter(members)
    builder, threads = writer.builder, body.kernel.block_threads
    block, is_first_thread = writer.register("ctaid"), builder.compare("eq", writer.register("tid"), 0)
    if loads:
        with builder.when(is_first_thread, "load"):
            _copy(writer, loads)
        writer.barrier()
    if prologue:
        _call(writer, prologue, "prologue", integer(I32, 0))
        writer.barrier()
    with builder.when(builder.binary("and", is_first_thread, builder.compare("eq", block, 0)), "store"):
        _copy(writer, stores)
    if prologue:
        _take_turns(writer, body, block)
    else:  # its threads may leave before a barrier, so nothing may follow it
        _call(writer, body, "body", builder.resize(block, I32))
    kernel = writer.draft(body.kernel.blocks, threads, shared_bytes, (), resident_blocks).finish()
    parts = (prologue.kernel, body.kernel) if prologue else (body.kernel,)
    return replace(kernel, eliminated=tuple(sorted(each for part in parts for each in part.eliminated)))


def _take_turns(writer: KernelWriter, body: Part, block: Value) -> None:
    builder = writer.builder
    stride, blocks = writer.register("nctaid"), writer.bound(body.kernel.blocks)
    with builder.loop(block, blocks, "turn", stride) as turn:
        if body.kernel.shared_bytes:  # the last turn may still be using that
            with builder.when(builder.compare("ne", turn, block), "again"):
                writer.barrier()
        _call(writer, body, "body", builder.resize(turn, I32))


def _copy(writer: KernelWriter, copies: Sequence[Word]) -> None:
    values = [writer.builder.load(Int(8 * size), _pointer(writer, source)) for source, _, size in copies]
    for value, (_, target, _) in zip(values, copies, strict=True):
        writer.builder.store(value, _pointer(writer, target))


def _call(writer: KernelWriter, part: Part, name: str, block: Value) -> None:
    function = link(writer.module, part.kernel, name)
    arguments = part.arguments
    in_shared_memory = {index for index, each in enumerate(arguments) if isinstance(each, Shared)}
    origins = Origins(writer.module, function)
    for load in function.instructions():
        if load.invariant and origins.of(load.address) & in_shared_memory:  # this kernel writes them
            load.invariant = False
    values = (
        _pointer(writer, each) if isinstance(each, Place) else writer.parameter(each, parameter.type, "scalar")
        for each, parameter in zip(arguments, function.parameters, strict=False)
    )
    writer.builder.call(VOID, function.name, *values, block)


def _pointer(writer: KernelWriter, place: Place) -> Value:
    if isinstance(place, Shared):
        return writer.builder.cast("addrspacecast", writer.shared(place.offset), PTR)
    return writer.parameter(place, PTR, "buffer")
