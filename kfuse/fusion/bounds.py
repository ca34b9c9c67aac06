"""What a batch is proved to write, and what it may access, as extents that any run can compare with its allocations."""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kfuse.fusion.accesses import accesses_of
from kfuse.fusion.analysis.footprint import Access
from kfuse.fusion.analysis.launches import footprint_of
from kfuse.fusion.analysis.summary import summary_of
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.budgets import bounded
from kfuse.fusion.launch import Address, Launch

_UNNAMED: tuple[str, int | None] = ("a thread", None)


class Written(NamedTuple):
    """The first byte of a buffer that is certainly written, and the one after the last."""

    buffer: int
    start: int
    stop: int


def written_extents(launches: Iterable[Launch]) -> tuple[Written, ...]:
    """Return one extent for each buffer that the launches certainly write."""
    extents: dict[int, Written] = {}
    for launch in launches:
        for _, _, own in _certain_writes(launch):
            known = extents.get(own.buffer, own)
            extents[own.buffer] = Written(own.buffer, min(known.start, own.start), max(known.stop, own.stop))
    return tuple(extents.values())


def reach_in_guessed(launches: Iterable[Launch]) -> tuple[tuple[Written, ...], frozenset[int]]:
    """Return how far the accesses at known offsets reach in each guessed buffer, and which have other accesses."""
    spans, unbounded = collections.defaultdict(list), set()
    guessing = (each for each in launches if any(isinstance(x, Address) and x.buffer.guessed for x in each.inputs))
    for access in (access for launch in guessing for access in accesses_of(launch)):
        if access.buffer and access.buffer.guessed:
            if access.offset is None:
                unbounded.add(access.buffer.number)
            else:
                spans[access.buffer.number].append(access.span)
    reached = (Written(buffer, min(own)[0], max(last for _, last in own) + 1) for buffer, own in spans.items())
    return tuple(reached), frozenset(unbounded)


def explain_overrun(launch: Launch, room: dict[int, range]) -> str | None:
    """Name a thread that certainly writes outside the offsets that `room` allows in some buffers, if there is one."""
    for access, base, (buffer, start, stop) in _certain_writes(launch):
        if (allowed := room.get(buffer)) is not None and (start < allowed.start or stop > allowed.stop):
            size, array = access.site.size, launch.kernel.input_name(access.site.origin)
            low, high = allowed.start - base, allowed.stop - base - size
            thread, offset = _witness(launch, access, low, high)
            if offset is None:
                offset = (start if start < allowed.start else stop - size) - base
            extent = describe_room(array, size, -low, len(allowed))
            return f"{thread} of {launch.kernel.name} would write {array}[{offset // size}], {extent}"
    return None


def describe_room(array: str, itemsize: int, offset: int, nbytes: int) -> str:
    """Say what an allocation holds, in elements counted from an argument that points `offset` bytes into it."""
    first, last = -(offset // itemsize), (nbytes - offset) // itemsize - 1
    holds = f"{array}[{first}] to {array}[{last}]" if first <= last else "no element"
    return f"outside its allocation of {nbytes:,} bytes, which holds {holds} in elements of {itemsize} bytes"


def _certain_writes(launch: Launch) -> Iterator[tuple[Access, int, Written]]:
    """Yield none for a kernel that can abort. Footprints take assertions to hold, but one may guard the write."""
    for access in () if summary_of(launch.kernel).fatal else accesses_of(launch):
        if access.writes and access.buffer and access.pattern and (span := access.pattern.certain_span):
            yield (
                access.pattern,
                access.base,
                Written(access.buffer.number, access.base + span[0], access.base + span[1] + 1),
            )


@bounded(otherwise=_UNNAMED)
def _witness(launch: Launch, access: Access, low: int, high: int) -> tuple[str, int | None]:
    footprint = footprint_of(launch)
    assert footprint is not None and access.offset is not None
    point = sets.least(access.must.subtract(sets.between(access.offset, low, high)))
    return f"thread {footprint.evaluation.grid.name_thread(point)}", sets.value_at(access.offset, point)
