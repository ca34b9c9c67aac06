"""Guesses how the buffers of a time loop are laid out as fields. Legality checks every access against the guess."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from kfuse.fusion.accesses import BufferAccess
from kfuse.fusion.isl import sets
from kfuse.fusion.launch import Buffer
from kfuse.fusion.members import Member
from kfuse.fusion.time_loop import MOST_RADIUS, Field
from kfuse.ir.types import Float, Int, Type

_MOST_RANK = 3
_MOST_GHOST_ROWS = 8

Cluster = list[BufferAccess]
"""Accesses to one buffer whose spans overlap, directly or through others."""
Fields = dict[BufferAccess, Field]


def propose_fields(members: Sequence[Member], temporaries: Collection[Buffer]) -> Iterator[Fields]:
    """Yield the field of each access that a tile must serve, but for temporaries. Strides come from how threads write,
    or else from where they read, as they must if the threads are numbered in one row."""
    known = [access for member in members for access in member.accesses if member.offset(access) is not None]
    known = [access for access in known if access.buffer not in temporaries]
    largest = max((access.count for access in known if access.writes), default=0)
    clusters = [each for each in _clusters(known) if _is_state(each, largest)]
    if not clusters:
        return
    anchor = _element_strides(max(clusters, key=lambda each: max(access.count for access in each)))
    yield _fields(clusters, lambda cluster: _own_strides(cluster, anchor))
    large = (access for cluster in clusters for access in cluster if 4 * access.count > largest)
    own = (_element_strides([access]) for access in sorted(large, key=lambda each: each.reads))
    finest = max(own, key=len, default=anchor)  # a copy may ignore rows, and so may an operation on whole arrays
    for strides in dict.fromkeys([finest, _strides_of_neighbours(members)]):
        if strides != anchor:
            yield _fields(clusters, functools.partial(_in_bytes, strides))


def _clusters(accesses: Iterable[BufferAccess]) -> list[Cluster]:
    clusters: list[Cluster] = []
    end = 0
    for access in sorted(accesses, key=lambda each: (each.buffer, each.span)):
        if not clusters or clusters[-1][0].buffer != access.buffer or access.span[0] > end:
            clusters.append([])
            end = access.span[1]
        clusters[-1].append(access)
        end = max(end, access.span[1])
    return clusters


def _is_state(cluster: Cluster, largest: int) -> bool:
    """What is never written stays in memory, and so does a little that is never read, such as a probe's log."""
    written = max((access.count for access in cluster if access.writes), default=0)
    return bool(written) and (any(access.reads for access in cluster) or 4 * written > largest)


def _size(cluster: Cluster) -> int:
    return cluster[0].site.size


def _in_bytes(strides: Sequence[int], cluster: Cluster) -> tuple[int, ...]:
    return tuple(stride * _size(cluster) for stride in strides)


def _coefficients(cluster: Cluster) -> list[int]:
    """Return how far the largest linear access moves along each of its threads' axes, the furthest first."""
    for access in sorted(cluster, key=lambda each: (-each.count, each.reads)):
        if access.pattern and access.offset is not None and (form := sets.as_linear(access.offset)):
            axes = zip(form.coefficients, access.pattern.bounds, strict=True)
            return sorted({abs(step) for step, (low, high) in axes if step and low < high}, reverse=True)
    return []


def _element_strides(cluster: Cluster) -> tuple[int, ...]:
    return tuple(max(each // _size(cluster), 1) for each in _coefficients(cluster)[-_MOST_RANK:]) or (1,)


def _own_strides(cluster: Cluster, anchor: tuple[int, ...]) -> tuple[int, ...]:
    """The arrays of a staggered grid have rows of different lengths."""
    own = _coefficients(cluster)
    return tuple(own) if len(own) == len(anchor) else _in_bytes(anchor, cluster)


def _strides_of_neighbours(members: Sequence[Member]) -> tuple[int, ...]:
    """Return strides, in elements, in terms of which a thread's accesses to one buffer lie close together."""
    largest = max(member.size for member in members)
    distances = sorted({abs(each) for member in members if 4 * member.size > largest for each in _distances(member)})
    strides = [1]
    while len(strides) < _MOST_RANK and (far := [each for each in distances if _steps(each, strides) is None]):
        guesses = [[each, *strides] for each in far if each <= far[0] + 2 * MOST_RADIUS * strides[0]]
        strides = min(guesses, key=lambda guess: sum(_steps(each, guess) or 99 for each in far))
    return tuple(strides)


def _distances(member: Member) -> Iterator[int]:
    """Yield how many elements a thread's accesses lie from its first store, each within its own array.

    It is a thread far from every edge, where neighbours are what they seem.
    """
    middle = [(2 * low + high) // 3 for low, high in sets.bounds(member.points)]
    near = member.points.intersect(sets.box((each, each + _MOST_GHOST_ROWS) for each in middle))
    point, origin = sets.sample(member.points if near.is_empty() else near), None
    for access in sorted(member.accesses, key=lambda each: each.reads):
        offset = member.offset(access)
        if access.pattern and offset is not None and (start := sets.value_at(offset, point)) is not None:
            element = (start - access.base) // access.pattern.site.size
            origin = element if origin is None else origin
            yield element - origin


def _steps(distance: int, strides: Sequence[int]) -> int | None:
    """Return how many steps along the axes a distance takes, or None if it leads to no neighbour."""
    total = 0
    for stride in strides:
        steps = round(distance / stride)
        if abs(steps) > MOST_RADIUS:
            return None
        total, distance = total + abs(steps), distance - steps * stride
    return total


def _fields(clusters: list[Cluster], strides_of: Callable[[Cluster], tuple[int, ...]]) -> Fields:
    """A cluster has a field for each member of the structs that it holds."""
    fields: Fields = {}
    for cluster in clusters:
        strides, first, last = strides_of(cluster), cluster[0].span[0], max(each.span[1] for each in cluster)
        base = min(access.base for access in cluster)
        if not 0 <= first - base < _MOST_GHOST_ROWS * strides[0]:  # one of several planes, or a pointer into the grid
            base = first - (first - base) % strides[max(len(strides) - 2, 0)]
        for stride, inner in reversed(list(itertools.pairwise(strides))):
            base = _start_of_rows(cluster, base, stride, inner)
        extents = ((last - base) // strides[0] + 1, *(outer // inner for outer, inner in itertools.pairwise(strides)))
        by_member: dict[int, Field] = {}
        for access in sorted(cluster, key=lambda each: each.reads):
            assert access.buffer is not None
            start = access.span[0] - base
            for stride in strides:
                start %= stride
            field = Field(access.buffer, base + start, strides, (0,) * len(strides), extents, element_type(access))
            fields[access] = by_member.setdefault(start, field)
    written = {field for access, field in fields.items() if access.writes}
    return {access: field for access, field in fields.items() if field in written}


def _start_of_rows(cluster: Cluster, guess: int, stride: int, inner: int) -> int:
    """A slice's pointer is not the array's. Rows start where the fewest accesses then run over their end."""

    def overruns(start: int) -> int:
        return sum((each.span[0] - start) % stride > (each.span[1] - start) % stride for each in cluster)

    starts = (each.span[0] - (each.span[0] - guess) % inner for each in cluster)
    return guess - (guess - min([guess, *starts], key=overruns)) % stride


def element_type(access: BufferAccess) -> Type:
    of = access.site.instruction.accessed_type
    return of if isinstance(of, Int | Float) and of.size == of.bits // 8 else Int(8 * of.size)
