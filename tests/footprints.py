"""An independent check of footprints: sim records the accesses of a launch, and the analysis must agree with them.

    with audited() as audit:
        ...  # launches on a sim queue, with fusion off

Each access must be one that its thread *may* make, and each that a thread *must* make has to be recorded. So a
footprint in which the two are the same equals the record. A disagreement is an `AssertionError` from the launch.
"""

import collections
import contextlib
import math
from dataclasses import dataclass
from unittest import mock

import islpy as isl

from kfuse.backends.sim import SimStream
from kfuse.fusion.accesses import accesses_of
from kfuse.fusion.analysis.launches import footprint_of
from kfuse.fusion.isl import sets
from kfuse.fusion.launch import Buffer
from kfuse.scheduler.launch.commands import Command
from kfuse.scheduler.launch.pending import Pending
from kfuse.scheduler.plans.keys import parts_of
from kfuse.scheduler.plans.trace import Trace

IDS = [(register, axis) for register in ("ctaid", "tid") for axis in range(3)]


@dataclass
class Audit:
    launches: int = 0
    """Those that were checked."""
    exact: int = 0
    """Those of them in which every access was foreseen as certain."""
    skipped: int = 0
    """Those that are too large, or have no footprint."""
    accesses: int = 0


@contextlib.contextmanager
def audited(most_accesses=50_000):
    """Check every launch that runs as written on sim. It still runs just once, and gives its results."""
    audit, run = Audit(), Command.run

    def run_and_check(command, stream):
        if not isinstance(stream, SimStream):
            return run(command, stream)
        (launch, allocations), config = _describe(command), command.config
        with sets.LOCK:
            if math.prod(config.grid + config.block) > most_accesses or footprint_of(launch) is None:
                audit.skipped += 1
                return run(command, stream)
            for allocation in command.allocations:
                allocation.address()
            listing, arguments = launch.kernel.body.listing, config.signature.pack(command.record)
            trace = stream.trace(listing, config.grid, config.block, config.shared_bytes, arguments, most_accesses)
            if trace is None:
                audit.skipped += 1
            else:
                audit.exact += _compare(launch, _recorded(trace, allocations))
                audit.launches += 1
                audit.accesses += len(trace)
        return None

    with mock.patch.object(Command, "run", run_and_check):
        yield audit


def _describe(command):
    """Return the launch as a plan sees it, and for each of its buffers the allocation and where offsets count from."""
    pending = Pending()
    pending.commands.append(command)
    ((key, _, allocations, bases),) = parts_of(Trace.of(pending))
    pairs = enumerate(zip(allocations, bases, strict=True))
    return key.to_batch().launches[0], {Buffer(k, each.is_exposed): (each, base) for k, (each, base) in pairs}


def _recorded(trace, allocations):
    """Return the ids and the offset of each access, by its buffer, its size and whether it writes."""
    places = {buffer: range(each.address, each.address + each.size) for buffer, (each, _) in allocations.items()}
    recorded = collections.defaultdict(set)
    for each in trace:
        buffer = next((buffer for buffer, addresses in places.items() if each.address in addresses), None)
        ids = each.ctaid_x, each.ctaid_y, each.ctaid_z, each.tid_x, each.tid_y, each.tid_z
        offset = each.address - places[buffer].start - allocations[buffer][1] if buffer else 0
        recorded[buffer, each.size, bool(each.writes)].add((*ids, offset))
    return recorded


def _compare(launch, recorded):
    """Return whether the certain accesses are all that there were."""
    grid, touches = footprint_of(launch).evaluation.grid, accesses_of(launch)
    certain = collections.defaultdict(set)
    for touch in touches:
        if touch.offset is not None:
            kind = touch.buffer, touch.pattern.site.size, touch.writes
            foreseen = _points(_graph(grid, touch, touch.pattern.must))
            if missing := foreseen - recorded[kind]:
                raise AssertionError(f"{_words(launch, kind, min(missing))} is certain, but did not happen")
            certain[kind] |= foreseen
    uncertain = {kind: rest for kind, made in recorded.items() if (rest := made - certain[kind])}
    for kind, accesses in uncertain.items():
        possible = sets.union((_graph(grid, each, each.pattern.may) for each in touches if _covers(each, *kind)), 7)
        for access in sorted(accesses):
            assert sets.single(access).is_subset(possible), f"{_words(launch, kind, access)} is outside the footprint"
    return not uncertain


def _covers(touch, buffer, size, writes):
    if touch.writes != writes:
        return False
    if touch.buffer is None:
        return buffer is None or buffer.exposed
    return touch.buffer == buffer and (touch.offset is None or touch.pattern.site.size == size)


def _graph(grid, touch, points):
    """Return the ids and the offsets of some of a touch's points. An unknown offset is free."""
    columns = [grid.register(register, axis, sets.rank_of(points)) for register, axis in IDS]
    columns += [] if touch.offset is None else [touch.offset]
    return sets.keep_dims(points.apply(isl.Map.from_pw_multi_aff(sets.stack(columns))), 7)


def _points(graph):
    assert graph.is_bounded(), f"endless accesses are taken for certain: {graph}"
    points = set()
    graph.foreach_point(lambda point: points.add(tuple(map(int, str(point).strip("{ []}").split(",")))))
    return points


def _words(launch, kind, access):
    (buffer, size, writes), thread = kind, f"thread {access[3:6]} of block {access[:3]} of {launch.kernel.name}"
    place = f"offset {access[6]} of buffer {buffer.number}" if buffer else "memory that is no argument"
    return f"a {'write' if writes else 'read'} of {size} bytes at {place} by {thread}, given {launch.inputs},"
