"""Turns a group into a kernel, as ambitious as its registers allow."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from kfuse.fusion.emission.blocks import emit_on_blocks
from kfuse.fusion.emission.cells import emit_on_cells
from kfuse.fusion.emission.instances import MemberAccess
from kfuse.fusion.emission.loops import emit_as_loops
from kfuse.fusion.emission.writer import Argument, FusedKernel, Scalar, annotate
from kfuse.fusion.group import Group
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.budgets import bounded, budget
from kfuse.fusion.launch import Address, Launch
from kfuse.fusion.liveness import Liveness
from kfuse.fusion.numbering import NO_BUFFERS, Numbering
from kfuse.fusion.schedule.growth import EMPTY, extend, why_unplaceable
from kfuse.fusion.schedule.stencil_tiles import arrange
from kfuse.fusion.schedule.work import OutOfWorkError, WorkBudget, launches_in, steps_to_compile_cell, steps_to_write
from kfuse.fusion.target import Assembled, Target
from kfuse.ir.model import Module
from kfuse.memos import memoized

Assemble = Callable[[Module], Assembled | None]
"""Asks the device's assembler, if it has one."""

_LEAST_RESIDENT_BLOCKS = 3
_LARGE_STENCIL = 600  # in instructions; a smaller one hardly runs short of registers
_LEAST_POINTS_TO_REWRITE = 1024
_WIDEST_COALESCED_STRIDE = 64
_NARROWEST_VECTOR = 4
_THIN_COPIES = 2  # one for the interior and one for the edges
_EMISSION_BUDGET = 20
_KEPT_OCCUPANCY = 0.75


@dataclass(frozen=True, eq=False)
class Candidate:
    """All that is needed to write a kernel, for any block size that its group allows."""

    positions: tuple[int, ...]
    group: Group
    dead: frozenset[MemberAccess]
    target: Target
    numbering: Numbering
    work: WorkBudget
    resident_blocks: int | None = None
    """How many blocks the assembler must leave room for, if it is told."""
    has_rivals: bool = True
    """Whether the kernel keeps its other block sizes, if it has any."""

    def emit(self, block_threads: int | None = None) -> FusedKernel:
        """Return the kernel. Its arguments and temporaries name launches by their position in the batch.

        Raises `OutOfWorkError` unless the budget covers writing it and compiling it.
        """
        kernel = self._write(self.target)
        if block_threads is not None and block_threads != kernel.block_threads:
            fixed = replace(self.target, block_threads=block_threads, rival_block_threads=())
            kernel = kernel.resized(block_threads) or self._write(fixed)
        elif self.resident_blocks or not self.has_rivals:
            kernel = _for_one_block_size(kernel, self.resident_blocks)
        self.work.compile(kernel.module)
        eliminated = tuple(each._replace(launch=self.positions[each.launch]) for each in kernel.eliminated)
        return replace(kernel, arguments=tuple(map(self._in_batch, kernel.arguments)), eliminated=eliminated)

    def _write(self, target: Target) -> FusedKernel:
        group, work = self.group, self.work
        dead = frozenset((index, group.placements[index].member.accesses.index(each)) for index, each in self.dead)
        code, steps = (launches_in(group), group.private, dead, target), steps_to_write(group)
        if not work.afford(code, steps):
            raise OutOfWorkError
        copies = work.steps_per_kernel // max(steps_to_compile_cell(group), 1)  # one of which is for the edges
        kernel = _emit(group, self.dead, target, max(1, min(copies - 1, target.vector_bytes)))
        work.charge(("copies", code), steps * (kernel.cell_copies - 1))
        return kernel

    def _in_batch(self, argument: Argument) -> Argument:
        if isinstance(argument, Scalar):
            return argument._replace(launch=self.positions[argument.launch])
        if isinstance(argument, Address):
            return argument._replace(buffer=self.numbering.in_batch(argument.buffer))
        return argument


@memoized(512)
def _emit(group: Group, dead: frozenset[MemberAccess], target: Target, most_cells: int) -> FusedKernel:
    with budget(_EMISSION_BUDGET):
        if group.space.threads:
            return emit_on_blocks(group, dead, target)
        return emit_on_cells(group, dead, target, most_cells) if target.is_gpu else emit_as_loops(group, dead, target)


@memoized(512)
def _for_one_block_size(kernel: FusedKernel, resident_blocks: int | None) -> FusedKernel:
    module = kernel.module.copy()
    annotate(module.entry, kernel.block_threads, resident_blocks)
    return replace(kernel, module=module, rival_block_threads=())


def candidates_for_group(
    positions: tuple[int, ...], group: Group, numbering: Numbering, liveness: Liveness, target: Target, work: WorkBudget
) -> Iterator[Candidate]:
    """Yield candidates, each with less work for one thread than the last."""
    for lighter in _lighter_targets(group, target):
        if group.private:
            arranged = arrange(tuple(each.member for each in group.placements), group.private, lighter, work)
            if not isinstance(arranged, Group):
                continue
            group = arranged
        dead = frozenset(
            (index, access)
            for index, (position, placement) in enumerate(zip(positions, group.placements, strict=True))
            for access in placement.member.accesses
            if access.writes and liveness.is_dead(position, numbering.access_in_batch(access), positions)
        )
        yield Candidate(positions, group, dead, lighter, numbering, work)


def candidates_for_launch(position: int, launch: Launch, target: Target, work: WorkBudget) -> list[Candidate]:
    """Return the candidates for writing one launch anew."""
    if why_unplaceable(launch, target):
        return []
    numbering = NO_BUFFERS.including([launch])
    group = extend(EMPTY, numbering.renumber(launch), 0, target, work)
    if not isinstance(group, Group):
        return []
    targets = _lighter_targets(group, target)
    return [Candidate((position,), group, frozenset(), lighter, numbering, work) for lighter in targets]


def _lighter_targets(group: Group, target: Target) -> Iterator[Target]:
    yield target
    while target.vector_bytes > _NARROWEST_VECTOR and not group.space.threads:
        yield (target := replace(target, vector_bytes=target.vector_bytes // 2))


def fit(candidates: Iterable[Candidate], assemble: Assemble, unavoidable_spills: Callable[[], int]) -> Candidate | int:
    """Return the first candidate that leaves room for enough threads, or else the last that spills no more than its
    members do. If all of them do, return by how many bytes the last spills."""
    chosen: Candidate | int = 0
    try:
        for candidate in _worth_trying(candidates):
            kernel = candidate.emit()
            if (assembled := assemble(kernel.module)) is None:
                return candidate
            if assembled.spilled_bytes and assembled.spilled_bytes > unavoidable_spills():
                chosen = chosen if isinstance(chosen, Candidate) else assembled.spilled_bytes
                continue
            blocks = candidate.target.architecture.resident_blocks(kernel.block_threads, assembled.registers, 0)
            if blocks == _LEAST_RESIDENT_BLOCKS and candidate.group.private:
                return _with_one_more_block(candidate, assemble)
            if blocks >= _LEAST_RESIDENT_BLOCKS:
                return candidate
            chosen = candidate
    except OutOfWorkError:
        if not isinstance(chosen, Candidate):
            raise
    return chosen


def occupancy(kernel: FusedKernel, assemble: Assemble, target: Target) -> int:
    """Return how many of a kernel's threads one multiprocessor holds at a time."""
    registers, threads = assembled.registers if (assembled := assemble(kernel.module)) else 0, kernel.block_threads
    return threads * target.architecture.resident_blocks(threads, registers, kernel.shared_bytes)


def keeps_occupancy(merged: FusedKernel, parts: Iterable[FusedKernel], assemble: Assemble, target: Target) -> bool:
    """Whether some parts of a kernel can bear that they get the registers and shared memory of its hungriest."""
    if (assembled := assemble(merged.module)) is not None and assembled.spilled_bytes:
        return False
    threads = occupancy(merged, assemble, target)
    return all(threads >= _KEPT_OCCUPANCY * occupancy(part, assemble, target) for part in parts)


def _worth_trying(candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    """Yield candidates until a thread is down to one cell.

    Last comes that one without its rival block sizes, since a bound on small blocks leaves it the most registers.
    """
    last = None
    for last in candidates:
        yield last
        if not last.group.private and last.emit().cell_copies <= _THIN_COPIES:
            break
    if last is not None and last.emit().rival_block_threads:
        yield replace(last, has_rivals=False)


def _with_one_more_block(candidate: Candidate, assemble: Assemble) -> Candidate:
    """Bound a stencil's registers to leave room for another block, unless it then spills.

    The assembler starts its loads as early as registers allow, but another block hides more latency than that does.
    """
    try:
        assembled = assemble(_tighter(candidate).emit().module)
    except OutOfWorkError:
        return candidate
    return candidate if assembled is None or assembled.spilled_bytes else _tighter(candidate)


def _tighter(candidate: Candidate) -> Candidate:
    return replace(candidate, resident_blocks=_LEAST_RESIDENT_BLOCKS + 1)


def likely_kernels(candidate: Candidate) -> list[FusedKernel]:
    """Return the kernels that `fit` will probably ask the assembler about, given its first candidate."""
    kernels = [candidate.emit()]
    if candidate.group.private and len(list(kernels[0].module.entry.instructions())) >= _LARGE_STENCIL:
        with suppress(OutOfWorkError):
            kernels.append(_tighter(candidate).emit())
    return kernels


@memoized(1024)
@bounded(otherwise=False)
def gains_alone(group: Group) -> bool:
    """Whether a launch is worth writing anew by itself: a sizeable map whose accesses would all be coalesced."""
    (placement,) = group.placements
    member, centre = placement.member, sets.centre(group.bounds)
    if member.is_block or member.size < _LEAST_POINTS_TO_REWRITE:
        return False
    for source in (each for turn in placement.turns for each in turn.accesses.values()):
        if source.offset is None:
            return False
        offsets = (sets.value_at(source.offset, [centre[0] + step]) for step in range(3))  # one step may end a row
        strides = [abs(b - a) for a, b in itertools.pairwise(offsets) if a is not None and b is not None]
        if min(strides, default=0) > _WIDEST_COALESCED_STRIDE:
            return False
    return True
