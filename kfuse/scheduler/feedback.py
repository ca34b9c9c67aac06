"""Whether a graph's replay may read what the one before it wrote. If not, replaying it many times is a mistake."""

import collections
import functools
import itertools
from collections.abc import Sequence

from kfuse.cache import Shelf
from kfuse.fusion.accesses import accesses_of
from kfuse.fusion.isl import sets
from kfuse.fusion.launch import Batch, Buffer
from kfuse.fusion.liveness import reads_from_before
from kfuse.scheduler.memory import Allocation
from kfuse.scheduler.prepared import ReadyPlan
from kfuse.scheduler.snapshots import Part

_Spans = list[tuple[Buffer | None, tuple[int, int]]]
_TRAFFIC: Shelf[tuple[_Spans, _Spans]] = Shelf("traffic", Buffer)


def feeds_itself(parts: Sequence[Part], plans: Sequence[ReadyPlan]) -> bool:
    reads: dict[Allocation | None, set[tuple[int, int]]] = collections.defaultdict(set)
    writes: dict[Allocation | None, set[tuple[int, int]]] = collections.defaultdict(set)
    traffic = {plan: _TRAFFIC.fetch(plan.name, functools.partial(_traffic, plan.batch)) for plan in set(plans)}
    for part, plan in zip(parts, plans, strict=True):
        for found, spans in zip((reads, writes), traffic[plan], strict=True):
            for buffer, (first, last) in spans:
                allocation, base = (part.allocations[buffer.number], part.bases[buffer.number]) if buffer else (None, 0)
                found[allocation].add((base + first, base + last))
    if None in reads or None in writes:  # through a pointer of unknown origin
        return True
    pairs = (pair for allocation, spans in reads.items() for pair in itertools.product(spans, writes[allocation]))
    return any(first <= other_last and other_first <= last for (first, last), (other_first, other_last) in pairs)


def _traffic(batch: Batch) -> tuple[_Spans, _Spans]:
    """Return the bytes that a batch may read from before it, and those that it may write."""
    with sets.LOCK:
        writes = [(each.buffer, each.span) for launch in batch.launches for each in accesses_of(launch) if each.writes]
        return [(each.buffer, each.span) for each in reads_from_before(batch)], writes
