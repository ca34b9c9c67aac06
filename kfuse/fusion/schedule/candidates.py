"""Turns a group into a kernel, as ambitious as its registers allow."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from kfuse.fusion import cost
from kfuse.fusion.emission.blocks import emit_on_blocks
from kfuse.fusion.emission.cells import emit_on_cells
from kfuse.fusion.emission.instances import MemberAccess
from kfuse.fusion.emission.loops import emit_as_loops
from kfuse.fusion.emission.writer import Argument, FusedKernel, Scalar, annotate
from kfuse.fusion.group import Group
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.budgets import bounded, budget
from kfuse.fusion.launch import Address, Buffer, Launch
from kfuse.fusion.liveness import Liveness
from kfuse.fusion.schedule import stencils
from kfuse.fusion.schedule.growth import EMPTY, extend, why_unplaceable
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
_EMISSION_BUDGET = 20


@dataclass(frozen=True, eq=False)
class Candidate:
    """All that is needed to write a kernel, for any block size that its group allows."""

    positions: tuple[int, ...]
    group: Group
    dead: frozenset[MemberAccess]
    target: Target
    buffers: tuple[Buffer, ...] | None = None
    """The batch's buffers, if the group numbers its own."""
    resident_blocks: int | None = None
    """How many blocks the assembler must leave room for, if it is told."""

    def emit(self, block_threads: int | None = None) -> FusedKernel:
        """Return the kernel. Its arguments and temporaries name launches by their position in the batch."""
        kernel = _emit(self.group, self.dead, self.target)
        if block_threads is not None and block_threads != kernel.block_threads:
            fixed = replace(self.target, block_threads=block_threads, rival_block_threads=())
            kernel = kernel.resized(block_threads) or _emit(self.group, self.dead, fixed)
        elif self.resident_blocks:
            kernel = _leaving_room(kernel, self.resident_blocks)
        eliminated = tuple(each._replace(launch=self.positions[each.launch]) for each in kernel.eliminated)
        return replace(kernel, arguments=tuple(map(self._in_batch, kernel.arguments)), eliminated=eliminated)

    def _in_batch(self, argument: Argument) -> Argument:
        if isinstance(argument, Scalar):
            return argument._replace(launch=self.positions[argument.launch])
        if isinstance(argument, Address) and self.buffers is not None:
            return argument._replace(buffer=self.buffers[argument.buffer.number])
        return argument


@memoized(512)
def _emit(group: Group, dead: frozenset[MemberAccess], target: Target) -> FusedKernel:
    with budget(_EMISSION_BUDGET):
        emit = emit_on_blocks if group.space.threads else emit_on_cells if target.is_gpu else emit_as_loops
        return emit(group, dead, target)


@memoized(512)
def _leaving_room(kernel: FusedKernel, blocks: int) -> FusedKernel:
    module = kernel.module.copy()
    annotate(module.entry, kernel.block_threads, blocks)
    return replace(kernel, module=module)


def candidates_for_group(
    positions: tuple[int, ...], group: Group, liveness: Liveness, target: Target
) -> Iterator[Candidate]:
    """Yield candidates, each with less work for one thread than the last."""
    for lighter in _lighter_targets(group, target):
        if group.private:
            arranged = stencils.arrange(tuple(each.member for each in group.placements), group.private, lighter)
            if not isinstance(arranged, Group):
                continue
            group = arranged
        dead = frozenset(
            (index, access)
            for index, (position, placement) in enumerate(zip(positions, group.placements, strict=True))
            for access in placement.member.accesses
            if access.writes and liveness.is_dead(position, access, positions)
        )
        yield Candidate(positions, group, dead, lighter)


def candidates_for_launch(position: int, launch: Launch, target: Target) -> list[Candidate]:
    """Return candidates of one launch, with buffers numbered anew so that launches of one shape are planned once."""
    if why_unplaceable(launch, target):
        return []
    buffers = tuple(dict.fromkeys(value.buffer for value in launch.inputs if isinstance(value, Address)))
    renumbered = tuple(
        Address(value.buffer._replace(number=buffers.index(value.buffer)), value.offset)
        if isinstance(value, Address)
        else value
        for value in launch.inputs
    )
    group = extend(EMPTY, launch._replace(inputs=renumbered), 0, target)
    if not isinstance(group, Group):
        return []
    return [Candidate((position,), group, frozenset(), lighter, buffers) for lighter in _lighter_targets(group, target)]


def _lighter_targets(group: Group, target: Target) -> Iterator[Target]:
    yield target
    while target.vector_bytes > _NARROWEST_VECTOR and not group.space.threads:
        yield (target := replace(target, vector_bytes=target.vector_bytes // 2))
    if target.rival_block_threads and not group.space.threads and not group.private:
        yield replace(target, rival_block_threads=())  # a bound on large blocks leaves each thread fewer registers


def fit(candidates: Iterable[Candidate], assemble: Assemble, unavoidable_spills: Callable[[], int]) -> Candidate | int:
    """Return the first candidate that leaves room for enough threads, or else the last that spills no more than its
    members do. If all of them do, return by how many bytes the last spills."""
    chosen: Candidate | int = 0
    for candidate in candidates:
        kernel = candidate.emit()
        if (assembled := assemble(kernel.module)) is None:
            return candidate
        if assembled.spilled_bytes and assembled.spilled_bytes > unavoidable_spills():
            chosen = chosen if isinstance(chosen, Candidate) else assembled.spilled_bytes
            continue
        blocks = (
            cost.resident_threads(assembled.registers, 0, kernel.block_threads, candidate.target)
            // kernel.block_threads
        )
        if blocks == _LEAST_RESIDENT_BLOCKS and candidate.group.private:
            return _with_one_more_block(candidate, assemble)
        if blocks >= _LEAST_RESIDENT_BLOCKS:
            return candidate
        chosen = candidate
    return chosen


def _with_one_more_block(candidate: Candidate, assemble: Assemble) -> Candidate:
    """The assembler starts a stencil's loads as early as registers allow, and another block hides more than that."""
    assembled = assemble(_tighter(candidate).emit().module)
    return candidate if assembled is None or assembled.spilled_bytes else _tighter(candidate)


def _tighter(candidate: Candidate) -> Candidate:
    return replace(candidate, resident_blocks=_LEAST_RESIDENT_BLOCKS + 1)


def likely_kernels(candidate: Candidate) -> list[FusedKernel]:
    """Return the kernels that `fit` will probably ask the assembler about, given its first candidate."""
    kernel = candidate.emit()
    is_large_stencil = candidate.group.private and len(list(kernel.module.entry.instructions())) >= _LARGE_STENCIL
    return [kernel, _tighter(candidate).emit()] if is_large_stencil else [kernel]


@memoized(1024)
@bounded(otherwise=False)
def gains_alone(group: Group) -> bool:
    """Whether a launch is worth writing anew by itself: a sizeable map whose accesses would all be coalesced."""
    (placement,) = group.placements
    member, centre = placement.member, [(low + high) // 2 for low, high in group.bounds]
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
