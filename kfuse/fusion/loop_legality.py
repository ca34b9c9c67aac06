"""The legality check for placements on a lattice, where tiles compute the sites around their own again.

Each access of a member must be shown to be a field's value at a neighbour, or else to conflict with nothing that the
tiles hold. That the nonsense at a tile's outermost sites does no harm is for `tolerance.py` to show.
"""

import functools
import itertools

import islpy as isl

from kfuse.fusion.accesses import BufferAccess
from kfuse.fusion.refusal import Objection, Reason
from kfuse.fusion.time_loop import Field, Stage, Sweep, TimeLoop
from kfuse.fusion.tolerance import check_steering

_LARGEST_ELEMENT = 8
_LONGEST_AXIS = 2**30


def check_loop(loop: TimeLoop) -> Objection | None:
    """Refuse unless tiles with the loop's halo leave what its launches would. Its members must be tolerant."""
    if max(loop.extents) > _LONGEST_AXIS or not all(map(_is_one_to_one, loop.fields)):
        return Objection(Reason.NO_PLACEMENT, f"its arrays are no grids of elements of up to {_LARGEST_ELEMENT} bytes")
    for stage in loop.stages:
        objection = _check_stores(stage, loop) or _check_reads(stage, loop) or _check_masks(stage, loop)
        if objection := objection or check_steering(stage):
            return objection
    return _check_conflicts(loop)


def _is_one_to_one(field: Field) -> bool:
    widths = (
        *(stride * extent for stride, extent in zip(field.strides[1:], field.extents[1:], strict=True)),
        field.type.size,
    )
    is_aligned = all(each % field.type.size == 0 for each in (field.base, *field.strides))
    is_word = field.type.size.bit_count() == 1 and field.type.size <= _LARGEST_ELEMENT
    return is_word and is_aligned and all(width <= stride for width, stride in zip(widths, field.strides, strict=True))


def _is_at(sweep: Sweep, access: BufferAccess, field: Field, sites: isl.Map) -> bool:
    """Whether an access is to a field's element at the site that a relation gives, wherever the sweep makes it."""
    member, offset = sweep.turn.member, sweep.turn.member.offset(access)
    if offset is None or access.site.size != field.type.size:
        return False
    made = sweep.turn.graph.intersect_range(member.reach[access].may).apply_range(offset.as_map())
    return made.is_subset(sites.apply_range(field.layout))


def _check_stores(stage: Stage, loop: TimeLoop) -> Objection | None:
    """Each store happens at most once, on its own site."""
    member, own_site = stage.member, loop.shifted((0,) * loop.rank)
    for access in (each for each in member.accesses if each.writes):
        sweeps = [sweep for sweep in stage.sweeps if access in sweep.writes or access in sweep.in_memory]
        graph = sweeps[0].turn.graph
        is_once = len(sweeps) == 1 and graph.is_bijective() and member.reach[access].may.is_subset(graph.range())
        field = sweeps[0].writes.get(access)
        if (
            not is_once
            or not graph.domain().is_subset(loop.sites)
            or (field and not _is_at(sweeps[0], access, field, own_site))
        ):
            return Objection(
                Reason.NO_PLACEMENT, f"{member.name} does not write {member.array_of(access)} site by site"
            )
    for first, second in itertools.combinations(stage.sweeps, 2):
        for (one, field), (other, same) in itertools.product(first.writes.items(), second.writes.items()):
            if field is same and not first.sites_of(one).is_disjoint(second.sites_of(other)):
                return Objection(Reason.CROSS_THREAD_WRITE, f"{member.name} writes one element in two ways")
    return None


def _check_reads(stage: Stage, loop: TimeLoop) -> Objection | None:
    """Each read gets its neighbour's value from before the launch, or its own site's as the thread has left it."""
    member, writes = stage.member, [each for sweep in stage.sweeps for each in sweep.writes]
    for sweep in stage.sweeps:
        stores = [*sweep.writes, *(each for each in sweep.in_memory if each.writes)]
        for access in (each for each in member.reads_behind(stores) if each not in sweep.in_memory):
            read, array = sweep.reads[access], member.array_of(access)
            pieces = [loop.shifted(shift).intersect_domain(sites) for shift, sites in read.shifts.items()]
            neighbour = functools.reduce(isl.Map.union, pieces, isl.Map.empty(loop.sites.get_space().map_from_set()))
            if not (neighbour.is_single_valued() and _is_at(sweep, access, read.field, neighbour)):
                return Objection(Reason.NO_PLACEMENT, f"{member.name} does not read {array} site by site")
            is_own = list(read.shifts) == [(0,) * loop.rank]
            unseen = (each for each in writes if access.may_overlap(each) and not (is_own and each in sweep.writes))
            if not all(member.relation(access).is_disjoint(member.relation(each)) for each in unseen):
                return Objection(Reason.NO_PLACEMENT, f"a thread of {member.name} updates several sites of {array}")
    return None


def _check_masks(stage: Stage, loop: TimeLoop) -> Objection | None:
    """No launch races, but under a mask of nonsense a tile might store what another thread of it is still to read."""
    for writer, reader in itertools.product(stage.sweeps, repeat=2):
        for access, read in reader.reads.items():
            if (masked := writer.masked.get(read.field)) is None:
                continue
            others = ((shift, sites) for shift, sites in read.shifts.items() if any(shift) or reader is not writer)
            if not all(sites.apply(loop.shifted(shift)).is_disjoint(masked) for shift, sites in others):
                name, array = stage.member.name, stage.member.array_of(access)
                return Objection(Reason.CROSS_THREAD_READ, f"only data keeps the threads of {name} apart in {array}")
    return None


def _check_conflicts(loop: TimeLoop) -> Objection | None:
    """Accesses that conflict are to one field, or are stores that one thread of one tile makes in their order."""
    for (sweep, one, field), (later, other, same) in itertools.combinations_with_replacement(list(loop.uses), 2):
        if not one.may_conflict(other) or (field and field is same):
            continue
        if field is None and same is None and one.writes and other.writes:
            # Threads that may store to one byte need not race: in each step, it may be another that does.
            is_in_place = sweep is later and one is other and sweep.turn.member.relation(one).is_injective()
            if is_in_place or sweep.turn.cells.union(later.turn.cells).is_singleton():
                continue
        if not one.possible_bytes.is_disjoint(other.possible_bytes):
            names = " and ".join(dict.fromkeys(each.turn.member.name for each in (sweep, later)))
            return Objection(
                Reason.NO_PLACEMENT, f"the accesses of {names} to {sweep.turn.member.array_of(one)} fit no grid"
            )
    return None
