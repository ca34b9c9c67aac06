"""The legality check for a prologue: a kernel of one block, which every block of its reader runs again for itself.

Each block keeps the prologue's results in its shared memory, and the first block alone stores them. Blocks are not
ordered, so whatever the prologue reads and the same kernel overwrites must be read from a copy.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kfuse.fusion.accesses import BufferAccess, accesses_of
from kfuse.fusion.analysis.divergence import exits_early
from kfuse.fusion.analysis.launches import footprint_of
from kfuse.fusion.analysis.origins import Origins
from kfuse.fusion.analysis.summary import summary_of
from kfuse.fusion.isl import sets
from kfuse.fusion.launch import Address, Buffer, Launch
from kfuse.fusion.liveness import Liveness
from kfuse.fusion.refusal import Objection, Reason
from kfuse.ir.types import Pointer

_MOST_HELD_BYTES = 256
Launches = Mapping[int, Launch]
"""By their positions, in program order."""


class Handover(NamedTuple):
    """How memory gets to a prologue and from it. Each `Address` is one byte."""

    held: tuple[Buffer, ...]
    """What it writes. For both it and its reader, these buffers lie in shared memory."""
    inputs: frozenset[Address]
    """The held bytes whose old values may be read."""
    outputs: frozenset[Address]
    """The held bytes that somebody else needs."""
    renamed: tuple[Buffer, ...]
    """What it reads and its reader overwrites. The kernel before it must write these to scratch instead."""

    @property
    def saved(self) -> frozenset[Address]:
        """What it updates in place. The kernel before it must copy these to scratch."""
        return self.inputs & self.outputs


def check_prologue(prologue: Launches, reader: Launches, liveness: Liveness) -> Handover | Objection:
    """Refuse unless every block gets the same results, and can keep them to itself."""
    both, own, readers = {**prologue, **reader}, list(_accesses(prologue)), list(_accesses(reader))
    if objection := next(filter(None, map(_check_repeatable, prologue.values())), None) or _check_exits(both):
        return objection
    held = tuple(dict.fromkeys(access.buffer for _, access in own if access.writes and access.buffer))
    for buffer in held:
        if objection := _check_movable(buffer, both) or _check_held(buffer, prologue, reader):
            return objection
    inputs, written, outputs = set[Address](), set[Address](), set[Address]()
    for position in both:
        accesses = [each for each in accesses_of(both[position]) if each.buffer in held]
        inputs |= _bytes_of(each for each in accesses if each.reads) - written
        written |= _bytes_of(each for each in accesses if each.writes)
        outputs |= _bytes_of(each for each in accesses if each.writes and not liveness.is_dead(position, each, both))
    overwritten = (read.buffer for _, read in own if any(_conflict(read, other) for _, other in readers))
    renamed = tuple(dict.fromkeys(buffer for buffer in overwritten if buffer and buffer not in held))
    return Handover(held, frozenset(inputs), frozenset(outputs), renamed)


def check_producer(handover: Handover, prologue: Launches, producer: Launches, liveness: Liveness) -> Objection | None:
    """Refuse unless the kernel before a prologue can make its copies. It saves bytes before the `producer` starts."""
    for buffer in handover.renamed:
        if objection := _check_movable(buffer, {**producer, **prologue}):
            return objection
        made = list(_accesses(producer, buffer))
        written = sets.union((access.overwritten for _, access in made), 1)
        is_temporary = all(not each.reads and liveness.is_dead(at, each, prologue) for at, each in made)
        is_covered = all(each.possible_bytes.is_subset(written) for _, each in _accesses(prologue, buffer))
        if not (is_temporary and is_covered):
            array = _array(prologue, buffer)
            return Objection(Reason.CROSS_THREAD_WRITE, f"its reader overwrites {array}, which is no temporary")
    writes = [access for _, access in _accesses(producer) if access.writes]
    for buffer in dict.fromkeys(byte.buffer for byte in handover.saved):
        saved = sets.union((sets.single([byte.offset]) for byte in handover.saved if byte.buffer == buffer), 1)
        reaching = (each for each in writes if each.buffer == buffer or (each.buffer is None and buffer.exposed))
        if not all(saved.is_disjoint(each.possible_bytes) for each in reaching):
            array = _array(prologue, buffer)
            return Objection(Reason.CROSS_THREAD_WRITE, f"it updates {array}, which the kernel before it writes too")
    return None


def _check_repeatable(launch: Launch) -> Objection | None:
    summary, name = summary_of(launch.kernel), launch.kernel.name
    assert summary.code is not None
    if summary.outputs:
        return Objection(Reason.OUTPUT_ORDER, f"{name} can print or abort")
    if any(each.opcode in ("atomicrmw", "cmpxchg") for each in summary.code.flow.home):  # blocks could disagree
        return Objection(Reason.CROSS_THREAD_WRITE, f"{name} has an atomic")
    if any(access.buffer is None for access in accesses_of(launch)):
        return Objection(Reason.UNKNOWN_POINTER, f"{name} follows a pointer of unknown origin")
    return None


def _check_exits(launches: Launches) -> Objection | None:
    for launch in launches.values():
        footprint = footprint_of(launch)
        assert footprint is not None
        if exits_early(footprint):
            return Objection(Reason.EARLY_EXIT, f"some threads of {launch.kernel.name} may leave before a barrier")
    return None


def _check_movable(buffer: Buffer, launches: Launches) -> Objection | None:
    """Some launches can find a buffer at another address only if they neither keep it nor know it otherwise."""
    for launch in launches.values():
        escaping = (launch.inputs[index] for index in summary_of(launch.kernel).escaping)
        is_kept = any(isinstance(each, Address) and each.buffer == buffer for each in escaping)
        if is_kept or (buffer.exposed and any(access.buffer is None for access in accesses_of(launch))):
            return Objection(Reason.UNKNOWN_POINTER, f"{launch.kernel.name} has a pointer that cannot be followed")
        if any(isinstance(each, Address) and each.buffer == buffer for each in _compared(launch)):
            return Objection(Reason.UNKNOWN_POINTER, f"{launch.kernel.name} compares an address that would change")
    return None


def _compared(launch: Launch) -> list[Address | int | None]:
    """Return the pointers that are compared, with null too: LLVM casts that to shared memory, where it may be valid."""
    code = summary_of(launch.kernel).code
    assert code is not None
    origins = Origins(code.module, code.function)
    operands = (operand for each in code.flow.home if each.opcode == "icmp" for operand in each.operands)
    pointers = (each for each in operands if isinstance(each.type, Pointer))
    return [launch.inputs[origin] for pointer in pointers for origin in origins.of(pointer) if origin >= 0]


def _check_held(buffer: Buffer, prologue: Launches, reader: Launches) -> Objection | None:
    """Bytes are copied in and out whatever the data, so the launches must touch them whatever the data."""
    own, readers = ([access for _, access in _accesses(each, buffer)] for each in (prologue, reader))
    array, accesses = _array(prologue, buffer), own + readers
    if any(access.writes for access in readers):
        return Objection(Reason.CROSS_THREAD_WRITE, f"its reader writes {array} too")
    if max(each.span[1] for each in accesses) - min(each.span[0] for each in accesses) >= _MOST_HELD_BYTES:
        return Objection(Reason.TOO_LARGE, f"more than {_MOST_HELD_BYTES} bytes of {array} are in use")
    touched = sets.union((access.certain_bytes for access in accesses), 1)
    if not all(each.possible_bytes.is_subset(each.overwritten if each.writes else touched) for each in accesses):
        return Objection(Reason.NO_PLACEMENT, f"which elements of {array} are used depends on data")
    return None


def _accesses(launches: Launches, buffer: Buffer | None = None) -> Iterator[tuple[int, BufferAccess]]:
    """Yield the accesses to one buffer, or all of them, each with its launch's position."""
    for position, launch in launches.items():
        yield from ((position, each) for each in accesses_of(launch) if buffer in (None, each.buffer))


def _conflict(one: BufferAccess, other: BufferAccess) -> bool:
    return one.may_conflict(other) and not one.possible_bytes.is_disjoint(other.possible_bytes)


def _bytes_of(accesses: Iterable[BufferAccess]) -> set[Address]:
    return {Address(each.buffer, at) for each in accesses if each.buffer for at in sets.ascending(each.possible_bytes)}


def _array(launches: Launches, buffer: Buffer) -> str:
    position, access = next(_accesses(launches, buffer))
    return launches[position].kernel.input_name(access.site.origin)
