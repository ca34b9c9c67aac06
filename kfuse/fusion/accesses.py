"""A launch's accesses as bytes of buffers, which is what different launches have in common."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import islpy as isl

from kfuse.fusion.analysis.footprint import Access, Footprint
from kfuse.fusion.analysis.launches import footprint_of
from kfuse.fusion.analysis.summary import Site
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.budgets import bounded
from kfuse.fusion.launch import Address, Buffer, Launch
from kfuse.memos import memoized

_ALL_BYTES = (-(2**48), 2**48)


@dataclass(frozen=True, eq=False)
class _Bytes:
    """The sets behind `BufferAccess`. They do not depend on which buffer it is, so many accesses share them."""

    pattern: Access | None
    base: int
    has_buffer: bool

    @functools.cached_property
    def offset(self) -> isl.PwAff | None:
        if not self.has_buffer or self.pattern is None or self.pattern.offset is None:
            return None
        return sets.plus(self.pattern.offset, self.base)

    @functools.cached_property
    def span(self) -> tuple[int, int]:
        if not self.has_buffer or self.pattern is None or self.pattern.span is None:
            return _ALL_BYTES
        return self.base + self.pattern.span[0], self.base + self.pattern.span[1]

    @functools.cached_property
    def relation(self) -> isl.Map:
        assert self.pattern is not None
        if self.offset is None:
            return isl.Map.from_domain_and_range(self.pattern.may, sets.box([self.span]))
        return sets.bytes_at(self.offset, self.pattern.site.size).intersect_domain(self.pattern.may)

    @functools.cached_property
    def possible_bytes(self) -> isl.Set:
        exact = None if self.offset is None else _range_of(self.relation)
        return sets.box([self.span]) if exact is None else exact

    @functools.cached_property
    def certain_relation(self) -> isl.Map:
        assert self.pattern is not None
        return self.relation.intersect_domain(self.pattern.must)

    @functools.cached_property
    def certain_bytes(self) -> isl.Set:
        exact = _range_of(self.certain_relation)
        return sets.empty(1) if exact is None else exact


@bounded(otherwise=None)
def _range_of(relation: isl.Map) -> isl.Set | None:
    """Return None if isl gives up. `_Bytes` remembers that too, since every launch of a loop would ask again."""
    return sets.tidy(relation.range())


_shared_bytes = memoized(16384)(_Bytes)


@dataclass(frozen=True, eq=False)
class BufferAccess:
    """An access of a launch, bound to the buffer that it reaches and to the `base` offset of its pointer there."""

    buffer: Buffer | None
    """None stands for every exposed buffer, and all memory that kfuse does not know."""
    reads: bool
    writes: bool
    pattern: Access | None = None
    """None in a launch that has no footprint."""
    base: int = 0

    @property
    def site(self) -> Site:
        """The instruction that makes the access. Its launch must have a footprint."""
        assert self.pattern is not None
        return self.pattern.site

    @functools.cached_property
    def _bytes(self) -> _Bytes:
        return _shared_bytes(self.pattern, self.base, self.buffer is not None)

    @functools.cached_property
    def offset(self) -> isl.PwAff | None:
        """Where in the buffer each thread and iteration starts, if that is known."""
        return self._bytes.offset

    @functools.cached_property
    def span(self) -> tuple[int, int]:
        """The first byte and the last that may be touched."""
        return self._bytes.span

    @property
    def relation(self) -> isl.Map:
        """From each thread and iteration to the bytes that it may touch."""
        return self._bytes.relation

    @property
    def possible_bytes(self) -> isl.Set:
        """All the bytes that may be touched."""
        return self._bytes.possible_bytes

    @property
    def count(self) -> int:
        """About how often the access is made."""
        return sets.volume(self.pattern.bounds) if self.pattern else 0

    @property
    def certain_relation(self) -> isl.Map:
        """The part of `relation` that certainly happens."""
        return self._bytes.certain_relation

    @property
    def certain_bytes(self) -> isl.Set:
        """The bytes that are certainly touched."""
        return sets.empty(1) if self.offset is None else self._bytes.certain_bytes

    @property
    def overwritten(self) -> isl.Set:
        """The bytes whose old value is certainly gone, unread."""
        return sets.empty(1) if self.reads else self.certain_bytes

    def may_overlap(self, other: BufferAccess) -> bool:
        """A quick test, by spans."""
        if self.buffer is None or other.buffer is None:
            return all(buffer is None or buffer.exposed for buffer in (self.buffer, other.buffer))
        return self.buffer == other.buffer and max(self.span[0], other.span[0]) <= min(self.span[1], other.span[1])

    def may_conflict(self, other: BufferAccess) -> bool:
        """A quick test too: whether they may overlap, and one writes."""
        return (self.writes or other.writes) and self.may_overlap(other)


@memoized(16384)
def accesses_of(launch: Launch) -> tuple[BufferAccess, ...]:
    """Return all that a launch may touch. Without a footprint, that is its own buffers and every exposed one."""
    footprint = footprint_of(launch)
    if footprint is None:
        buffers = dict.fromkeys(value.buffer for value in launch.inputs if isinstance(value, Address))
        return tuple(BufferAccess(buffer, reads=True, writes=True) for buffer in (None, *buffers))
    return bind_accesses(footprint, launch)


def bind_accesses(footprint: Footprint, launch: Launch) -> tuple[BufferAccess, ...]:
    """Return a footprint's accesses, in a thread's order, on the buffers of one launch."""
    return tuple(_bind(access, launch) for access in footprint.accesses)


def spanned_bytes(accesses: Iterable[BufferAccess]) -> int:
    """Return the size of the union of these accesses' spans."""
    total, buffer, reached = 0, None, 0
    for access in sorted(accesses, key=lambda access: (access.buffer or (), access.span)):
        first, last = access.span
        start = max(first, reached) if access.buffer == buffer else first
        buffer, reached = access.buffer, max(start, last + 1)
        total += reached - start
    return total


def _bind(access: Access, launch: Launch) -> BufferAccess:
    site = access.site
    pointer = launch.inputs[site.origin] if site.origin >= 0 else None
    if isinstance(pointer, Address):
        return BufferAccess(pointer.buffer, site.reads, site.writes, access, pointer.offset)
    return BufferAccess(None, site.reads, site.writes, access)


def lies_within(span: tuple[int, int], accesses: Iterable[BufferAccess]) -> bool:
    """Whether some bytes of a buffer lie between two that its `accesses` certainly touch, and so exist."""
    ends = [each.base + end for each in accesses if each.pattern for end in each.pattern.certain_span or ()]
    return bool(ends) and min(ends) <= span[0] and span[1] <= max(ends)
