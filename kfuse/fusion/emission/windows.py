"""Promotion: chooses the bytes that a thread keeps in registers.

A *window* is a run of bytes at a place that is a known function of the thread. It is loaded once if the thread may read
what it did not write, and stored once if somebody else may read what it wrote. A temporary is a window that needs
neither; a 16-byte access is the load or store of a window that several cells share.

This is sound because no other thread conflicts on its buffer, and a window takes either all of a thread's accesses
that conflict on its bytes, or none. It loads only bytes that the thread certainly touches, and stores only bytes that
the thread certainly writes.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import islpy as isl

from kfuse.fusion.emission.instances import MemberAccess, Use
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.coalescing import coalesce
from kfuse.fusion.launch import Buffer


@dataclass(eq=False)
class Window:
    """A run of bytes that one thread keeps in registers."""

    buffer: Buffer
    lane: isl.PwAff
    """The offset in the buffer that the positions below count from."""
    positions: dict[Use, int]
    loaded: set[int] = field(default_factory=set)
    stored: set[int] = field(default_factory=set)
    written_through: set[Use] = field(default_factory=set)
    """The writes that go to memory as well, because not every thread is certain to make them."""

    @functools.cached_property
    def form(self) -> sets.Form | None:
        return sets.as_linear(self.lane)

    @property
    def start(self) -> int:
        return min(self.positions.values())

    @property
    def stop(self) -> int:
        return max(position + use.site.size for use, position in self.positions.items())

    def is_private(self, use: Use) -> bool:
        """Whether the bytes of an access stay out of memory."""
        span = range(self.positions[use], self.positions[use] + use.site.size)
        return not self.written_through and self.loaded.isdisjoint(span) and self.stored.isdisjoint(span)

    def absorb(self, other: Window) -> None:
        self.positions |= other.positions
        self.loaded |= other.loaded
        self.stored |= other.stored
        self.written_through |= other.written_through


def plan_windows(candidates: Iterable[Use], dead: Collection[MemberAccess]) -> list[Window]:
    """`candidates` are, in order, all of a thread's accesses to some buffers on which no two threads conflict."""
    by_buffer: dict[Buffer, list[Use]] = collections.defaultdict(list)
    for use in candidates:
        assert use.access.buffer is not None
        by_buffer[use.access.buffer].append(use)
    windows: list[Window] = []
    for buffer, uses in by_buffer.items():
        for lane, positions in _lanes(uses):
            strangers = [use for use in uses if use not in positions]
            clusters = (Window(buffer, lane, cluster) for cluster in _clusters(positions))
            windows += _join_neighbours(
                [window for window in clusters if _is_exclusive(window, strangers) and _plan_traffic(window, dead)]
            )
    return windows


def _lanes(uses: list[Use]) -> Iterator[tuple[isl.PwAff, dict[Use, int]]]:
    """Group the accesses whose offsets differ by constants. Each lane keeps its accesses in program order."""
    lanes: dict[Use, dict[Use, int]] = {}  # by their first access
    plain = [use for use in uses if use.offset is not None and not use.site.is_atomic]
    threads = {id(use.may): use.may for use in plain}  # most accesses share a few
    is_lone = {key: sets.is_singleton(each) for key, each in threads.items()}
    for use in sorted(plain, key=lambda use: is_lone[id(use.may)]):  # one thread's access would fit any lane
        for first, positions in lanes.items():
            if (distance := _distance(use, first)) is not None:
                positions[use] = distance
                break
        else:
            lanes[use] = {use: 0}
    for first, positions in lanes.items():
        assert first.offset is not None
        yield first.offset, {use: positions[use] for use in plain if use in positions}


def _distance(use: Use, first: Use) -> int | None:
    """Return how far an access lies behind the first of a lane, if that is the same in all its threads."""
    assert use.offset is not None and first.offset is not None
    if use.form and first.form and use.form.coefficients == first.form.coefficients:
        return use.form.constant - first.form.constant
    difference = use.offset.sub(first.offset)
    if not use.may.is_subset(difference.domain()):
        return None
    if (known := sets.as_constant(difference)) is not None:
        return known
    extent = sets.extent(use.may.apply(difference.as_map()))
    return extent[0] if extent and extent[0] == extent[1] else None


def _clusters(positions: dict[Use, int]) -> Iterator[dict[Use, int]]:
    """Split a lane wherever no access straddles."""
    starts, reached = [], None
    for use, position in sorted(positions.items(), key=lambda item: item[1]):
        if reached is None or position >= reached:
            starts.append(position)
            reached = position
        reached = max(reached, position + use.site.size)
    for start, stop in itertools.pairwise([*starts, reached or 0]):
        yield {use: position for use, position in positions.items() if start <= position < stop}


def _is_exclusive(window: Window, strangers: list[Use]) -> bool:
    """Whether no access from outside the lane conflicts with the window on one thread."""
    return all(
        use.bytes.is_disjoint(other.bytes)
        for other in strangers
        for use in window.positions
        if use.access.may_conflict(other.access)
    )


def _plan_traffic(window: Window, dead: Collection[MemberAccess]) -> bool:
    """Decide what to load and store. Return False if the window would need a load that may be out of bounds."""
    region = next(iter(window.positions)).instance.region
    spans = {use: range(position, position + use.site.size) for use, position in window.positions.items()}
    needed = [use for use in spans if use.site.writes and use.key not in dead]
    rank, can_defer = sets.rank_of(region), True
    for start, stop in itertools.pairwise(
        sorted({edge for span in spans.values() for edge in (span.start, span.stop)})
    ):
        uses = [use for use, span in spans.items() if start in span]
        written = sets.empty(rank)
        needs_load = False
        for use in uses:
            if use.site.writes:
                written = coalesce(written.union(use.must))
            else:
                needs_load = needs_load or not use.may.is_subset(written)
        if needs_load:
            certain = (use.must for use in uses)
            if all(use.must is not region for use in uses) and not region.is_subset(sets.union(certain, rank)):
                return False
            window.loaded.update(range(start, stop))
        if any(use in needed for use in uses):
            window.stored.update(range(start, stop))
            can_defer = can_defer and region.is_subset(written)
    if not can_defer:
        window.stored, window.written_through = set(), set(needed)
    return True


def _join_neighbours(windows: list[Window]) -> list[Window]:
    joined: list[Window] = []
    for window in windows:
        if joined and joined[-1].stop == window.start:
            joined[-1].absorb(window)
        else:
            joined.append(window)
    return joined
