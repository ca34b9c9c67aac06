"""A launch as a set of points: the units of work that a placement moves around."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import islpy as isl

from kfuse.fusion.accesses import BufferAccess, bind_accesses
from kfuse.fusion.analysis.effects import Effect, effect_of
from kfuse.fusion.analysis.evaluation import Reach
from kfuse.fusion.analysis.footprint import Footprint, divisors_of
from kfuse.fusion.analysis.grid import Grid
from kfuse.fusion.analysis.launches import footprint_of
from kfuse.fusion.analysis.stack import carries_on_stack
from kfuse.fusion.analysis.summary import Freedom
from kfuse.fusion.analysis.unrolling import unroll_short_loops
from kfuse.fusion.isl import sets
from kfuse.fusion.launch import Launch
from kfuse.fusion.refusal import KEEPS_CHANGING
from kfuse.ir import edit
from kfuse.ir.cfg import Loop
from kfuse.ir.model import MEMORY, Instruction
from kfuse.ir.types import Int
from kfuse.memos import memoized

_WIDEST_PITCH = 2  # in widths of a plane; the gaps between its rows get threads too


@dataclass(frozen=True, eq=False)
class Member:
    """A point is a thread, with one iteration of each loop in `split`. It runs all code outside those loops, too."""

    launch: Launch
    footprint: Footprint
    split: tuple[Loop, ...]
    _relations: dict[BufferAccess, isl.Map] = field(default_factory=dict, init=False, repr=False)
    _offsets: dict[BufferAccess, isl.PwAff] = field(default_factory=dict, init=False, repr=False)

    @property
    def name(self) -> str:
        return self.launch.kernel.name

    @property
    def is_block(self) -> bool:
        return self.footprint.summary.freedom is Freedom.BLOCK

    @property
    def thread_rank(self) -> int:
        return self.footprint.evaluation.grid.rank

    @property
    def rank(self) -> int:
        return self.thread_rank + len(self.split)

    @functools.cached_property
    def accesses(self) -> tuple[BufferAccess, ...]:
        return bind_accesses(self.footprint, self.launch)

    @functools.cached_property
    def points(self) -> isl.Set:
        """The points that may have an effect. The others need not run."""
        footprint = self.footprint
        if self.is_block or footprint.summary.outputs:
            label = self.split[-1].header if self.split else footprint.code.flow.entry
            effects = [footprint.evaluation.reach[label].may]
        else:
            effects = [access.may for access in footprint.accesses if access.site.writes]
        return sets.tidy(sets.union((sets.keep_dims(where, self.rank) for where in effects), self.rank))

    @functools.cached_property
    def size(self) -> int:
        """About how many points there are."""
        return sets.volume(sets.bounds(self.points))

    def restrict(self, where: isl.Set) -> isl.Set:
        """Return the points of a set of threads and iterations."""
        return sets.keep_dims(where, self.rank).intersect(self.points)

    @functools.cached_property
    def reach(self) -> dict[BufferAccess, Reach]:
        """For each access, the points that may make it and those that must; `points` itself where that is all."""

        def shared(where: isl.Set) -> isl.Set:
            points = self.restrict(where)
            return self.points if self.points.is_subset(points) else points

        return {
            each: Reach(shared(each.pattern.may), shared(each.pattern.must)) for each in self.accesses if each.pattern
        }

    def relation(self, access: BufferAccess) -> isl.Map:
        """Return the bytes that each point may touch."""
        if access not in self._relations:
            self._relations[access] = sets.keep_inputs(access.relation, self.rank).intersect_domain(self.points)
        return self._relations[access]

    def offset(self, access: BufferAccess) -> isl.PwAff | None:
        """Return where each point's access starts, if that is one known place."""
        if access.pattern is None or access.offset is None or len(access.pattern.loops) > len(self.split):
            return None
        if access not in self._offsets:
            self._offsets[access] = sets.keep_arguments(access.offset, self.rank)
        return self._offsets[access]

    def array_of(self, access: BufferAccess) -> str:
        """Return what the kernel calls the array of one of its accesses."""
        return self.launch.kernel.input_name(access.site.origin)

    def unknown_place(self, access: BufferAccess) -> str:
        """Say where an access goes whose offset is not known."""
        offset, launch = access.site.offset, self.launch
        used = self.footprint.code.integers.inputs_of([offset] if offset else [], Int)
        if changing := [index for index in sorted(used) if launch.inputs[index] is None]:
            name = launch.kernel.input_name(changing[0])
            return f"{self.array_of(access)} at an index that depends on {name}, {KEEPS_CHANGING}"
        return f"{self.array_of(access)} at an unknown index"

    @functools.cached_property
    def private_accesses(self) -> tuple[Instruction, ...]:
        """A map's accesses to its local arrays and its constant tables, which no footprint shows."""
        sites = {site.instruction for site in self.footprint.summary.sites}
        others = (each for each in self.footprint.code.flow.home if each not in sites)
        return tuple(each for each in others if each.opcode in MEMORY or effect_of(each) is Effect.BULK)

    def reads_behind(self, writes: Iterable[BufferAccess]) -> list[BufferAccess]:
        """Return the reads that these writes, any branch, or any local array may depend on."""
        code = self.footprint.code
        roots = [*(each.pattern.site.instruction for each in writes if each.pattern), *self.private_accesses]
        needed = edit.needed_by([*roots, *(block.terminator for block in code.flow.blocks.values())], code.function)
        return [
            each for each in self.accesses if each.reads and each.pattern and each.pattern.site.instruction in needed
        ]

    @functools.cached_property
    def counters(self) -> dict[Instruction, isl.PwAff]:
        """The value of each phi in the header of a split loop."""
        blocks, evaluation = self.footprint.code.flow.blocks, self.footprint.evaluation
        phis = ((phi, loop.header) for loop in self.split for phi in blocks[loop.header].phis)
        return {phi: sets.keep_arguments(evaluation.value(phi.result, label), self.rank) for phi, label in phis}


@memoized(4096)
def members_of(launch: Launch) -> tuple[Member, ...]:
    """Return the ways to see a launch as points, the best first. Whether iterations conflict is for legality to say."""
    footprint = footprint_of(launch)
    assert footprint is not None
    members = (Member(launch, variant, split) for variant, split in _variants(footprint))
    return tuple(member for member in members if not member.split or _can_start_anywhere(member))


@memoized(1024)
def in_one_row(member: Member) -> Member | None:
    """Return a map on a plane with its points numbered as its rows lie in memory, gaps and all.

    A kernel that takes the array as flat is then placed beside it without dividing by the length of a row.
    """
    grid, offsets = member.footprint.evaluation.grid, [each.offset for each in member.accesses if each.writes]
    is_a_plane = member.rank == 2 and grid == Grid(grid.blocks, grid.block) and grid.blocks[2] * grid.block[2] == 1
    form = sets.as_linear(offsets[0]) if offsets and offsets[0] is not None else None
    if member.is_block or member.split or member.footprint.summary.outputs or not is_a_plane or not form:
        return None
    rows, columns = form.coefficients[:2]
    left, right = sets.bounds(member.points)[1]
    if columns <= 0 or rows % columns or not right < rows // columns <= _WIDEST_PITCH * (right - left + 1):
        return None
    flat = member.footprint.with_pitch(rows // columns)
    return None if flat is None or divisors_of(flat) else Member(member.launch, flat, ())


@memoized(1024)
def _variants(footprint: Footprint) -> list[tuple[Footprint, tuple[Loop, ...]]]:
    """Return the code for each depth to which its nest of loops may be split, with other short loops unrolled."""
    nest = tuple(_loops_around_all_effects(footprint))
    variants = []
    for depth in range(len(nest), -1, -1):
        unrolled = unroll_short_loops(footprint, keep=nest[:depth])
        variants.append((unrolled, tuple(unrolled.code.flow.loops[loop.header] for loop in nest[:depth])))
    variants.sort(key=lambda variant: _repeats_reads(*variant))
    return [*variants, (unroll_short_loops(footprint.looping), ())] if footprint.looping else variants


def _repeats_reads(footprint: Footprint, split: tuple[Loop, ...]) -> bool:
    """Whether every iteration would load again what its thread needs only once, and other threads do not need."""
    threads = footprint.evaluation.grid.rank
    forms = (sets.as_linear(each.offset) for each in footprint.accesses if each.site.reads and each.offset is not None)
    strides = (form.coefficients for form in forms if form)
    innermost = threads + len(split) - 1
    return bool(split) and any(any(each[:threads]) and not any(each[innermost:]) for each in strides)


def _loops_around_all_effects(footprint: Footprint) -> Iterator[Loop]:
    if footprint.summary.freedom is Freedom.MAP and not footprint.summary.prints:  # a thread's lines keep their order
        nests = [access.loops for access in footprint.accesses if access.site.writes]
        for loops in zip(*nests, strict=False):
            if len(set(loops)) > 1:
                return
            yield loops[0]


def _can_start_anywhere(member: Member) -> bool:
    """Whether any iteration can run by itself: it is known which ones exist, and none hands a value to the next."""
    footprint, innermost = member.footprint, member.split[-1]
    flow = footprint.code.flow
    return (
        all(loop in footprint.evaluation.countable for loop in member.split)
        and all(loop in member.split or loop.header in innermost.blocks for loop in flow.loops.values())
        and all(innermost.header in flow.dominators(label) for label in footprint.summary.fatal)
        and all(member.points.is_subset(value.domain()) for value in member.counters.values())
        and not any(carries_on_stack(footprint.code, loop) for loop in member.split)
    )
