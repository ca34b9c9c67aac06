"""Saves the launch of a small final reduction, by making it the prologue of its reader.

A prologue that needs copies in scratch gets them from the kernel before it. The two are then calls of one step, since
scratch lasts no longer than that.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from kfuse.frontends.kernel import Dim3
from kfuse.fusion import cost
from kfuse.fusion.accesses import BufferAccess, accesses_of
from kfuse.fusion.analysis.summary import Freedom, summary_of
from kfuse.fusion.emission.prologues import Part, Relocations, Shared, Wrapped, emit_wrapped, words
from kfuse.fusion.emission.writer import BUFFER_ALIGNMENT, FusedKernel, Scratch
from kfuse.fusion.isl.budgets import OverBudgetError, bounded, budget
from kfuse.fusion.launch import Address, Buffer
from kfuse.fusion.members import members_of
from kfuse.fusion.prologue_legality import Handover, Launches, check_producer, check_prologue
from kfuse.fusion.refusal import PROOF_OVER_BUDGET, Objection, Reason
from kfuse.fusion.schedule.candidates import Candidate, candidates_for_launch, keeps_occupancy, occupancy
from kfuse.fusion.schedule.passes import Pass
from kfuse.fusion.schedule.unit import Node, Remark, Unit
from kfuse.fusion.schedule.work import OutOfWorkError
from kfuse.ir.types import round_up

_LONGEST_IN_LAUNCHES = 1.4  # with its own launch; every multiprocessor runs it several times over
_WAVES = (16, 2, 0.5)  # rival grids, in blocks that the device holds at a time. Each block repeats the prologue
_PROOF_BUDGET = 4
_ONE_BLOCK = (1, 1, 1)

Room = TypeVar("Room", Scratch, Shared)


@dataclass(frozen=True)
class _Call:
    positions: tuple[int, ...]
    wrapped: Wrapped
    prologue_positions: tuple[int, ...] = ()
    outputs: frozenset[Address] = frozenset()
    """The bytes that its prologue writes and somebody else needs."""


class _Step(NamedTuple):
    calls: tuple[_Call, ...] = ()
    scratch_bytes: int = 0


def repeat_reductions(unit: Unit) -> None:
    """On a GPU, merge each reduction of one block into its first reader, or note why not."""
    steps: dict[Node, _Step] = {}
    for node in unit.graph.in_order() if unit.target.is_gpu else ():
        if node in unit.graph.edges and _is_final_reduction(node, unit) and (reader := _first_reader(node, unit)):
            try:
                with budget(_PROOF_BUDGET):
                    objection = _merge(node, reader, steps, unit)
            except OverBudgetError:
                objection = PROOF_OVER_BUDGET
            except OutOfWorkError:
                objection = unit.work.objection("compiling that")
            if objection:
                remark = f"the reduction is not repeated in each block of its reader: {objection.detail}"
                unit.remarks.append(Remark(node.positions + reader.positions, remark))


@bounded(otherwise=False)
def is_left_to_a_prologue(final: Node, reader: Node, unit: Unit) -> bool:
    """Whether the second level of a reduction should not take in a reader, although its one block could.

    As a prologue it saves the same launch, and the reader stays free to join the next reduction.
    """
    if _block_grids(final.positions, unit) != {_ONE_BLOCK} or final not in unit.graph.edges.predecessors(reader):
        return False
    own, readers = _launches(final.positions, unit), _launches(reader.positions, unit)
    is_second_level = _block_grids(unit.predecessors_of(final), unit) - {_ONE_BLOCK}
    is_wide = any(each.grid != _ONE_BLOCK for each in readers.values())
    return bool(is_second_level) and is_wide and isinstance(check_prologue(own, readers, unit.liveness), Handover)


def _is_final_reduction(node: Node, unit: Unit) -> bool:
    return _block_grids(node.positions, unit) == {_ONE_BLOCK} and _candidate(node, unit) is not None


def _block_grids(positions: Iterable[int], unit: Unit) -> set[Dim3]:
    launches = _launches(positions, unit).values()
    return {each.grid for each in launches if summary_of(each.kernel).freedom is Freedom.BLOCK}


def _first_reader(node: Node, unit: Unit) -> Node | None:
    writes = [each for each in _accesses(node.positions, unit) if each.writes]
    for later in sorted(unit.graph.edges.successors(node), key=lambda later: later.positions):
        reads = (each for each in _accesses(later.positions, unit) if each.reads)
        is_reader = any(read.may_overlap(write) for read in reads for write in writes)
        if is_reader and not unit.graph.node_between((node, later)):
            return later
    return None


def _merge(final: Node, reader: Node, steps: dict[Node, _Step], unit: Unit) -> Objection | None:
    if not isinstance(kernels := _kernels(final, reader, unit), list):
        return kernels
    own = _launches(final.positions, unit)
    if not isinstance(handover := check_prologue(own, _launches(reader.positions, unit), unit.liveness), Handover):
        return handover
    nodes, step = [final, reader], _Step()
    copies: Relocations = {}
    if handover.renamed or handover.saved:
        nodes += sorted(unit.graph.edges.predecessors(final), key=lambda node: node.positions[-1])[-1:]
        if len(nodes) < 3 or unit.graph.node_between(nodes) or not (step := _step_of(nodes[2], steps, unit)).calls:
            return Objection(Reason.CROSS_THREAD_WRITE, "what it reads is overwritten, and no kernel can copy that")
        if objection := check_producer(handover, own, _launches(step.calls[-1].positions, unit), unit.liveness):
            return objection
        step, copies = _with_copies(step, handover, final, unit)
    step = step._replace(calls=(*step.calls, _with_prologue(final, reader, kernels, handover, copies, unit)))
    if not isinstance(merged := _node_of(step, unit), Node):
        return merged
    unit.graph.contract(nodes, merged)
    steps[merged] = step
    return None


def _kernels(final: Node, reader: Node, unit: Unit) -> list[FusedKernel] | Objection:
    """Return the two kernels, with one block size."""
    prologue, body = _candidate(final, unit), _candidate(reader, unit)
    assert prologue is not None
    threads, longest = prologue.group.space.block_threads, _LONGEST_IN_LAUNCHES * unit.target.rates.launch_seconds
    if cost.seconds(prologue.group, unit.target) > longest or prologue.emit().blocks > 1:
        return Objection(Reason.SLOWER, "that would take longer than its launch does")
    if body is None:
        return Objection(Reason.NO_PLACEMENT, "its reader takes no other launch")
    if body.group.space.threads and body.group.space.block_threads != threads:
        return Objection(Reason.BLOCK_KERNEL, f"its reader's blocks do not have {threads} threads")
    return [prologue.emit(), body.emit(threads)]


def _step_of(node: Node, steps: Mapping[Node, _Step], unit: Unit) -> _Step:
    """Return a node's step so far, which has no calls if nothing can be added to its kernel."""
    if node not in steps and (candidate := _candidate(node, unit)):
        kernel = candidate.emit()
        return _Step((_Call(node.positions, Wrapped(Part(kernel, {}), kernel.shared_bytes)),))
    return steps.get(node, _Step())


def _with_copies(step: _Step, handover: Handover, final: Node, unit: Unit) -> tuple[_Step, Relocations]:
    """Return the step whose last call makes the copies that a prologue needs, and where those lie."""
    *calls, last = step.calls
    renamed, end = _lay_out(handover.renamed, _accesses(last.positions, unit), Scratch(step.scratch_bytes))
    saved, end = _lay_out(sorted({byte.buffer for byte in handover.saved}), _accesses(final.positions, unit), end)
    body, fresh = last.wrapped.body, handover.saved & last.outputs  # these are still in shared memory
    stores = (*last.wrapped.stores, *words(fresh, body.moved, saved), *words(handover.saved - fresh, {}, saved))
    wrapped = last.wrapped._replace(body=body._replace(moved={**body.moved, **renamed}), stores=stores)
    return _Step((*calls, replace(last, wrapped=wrapped)), end.offset), {**renamed, **saved}


def _with_prologue(
    final: Node, reader: Node, kernels: list[FusedKernel], handover: Handover, copies: Relocations, unit: Unit
) -> _Call:
    start = Shared(max(kernel.shared_bytes for kernel in kernels))
    held, end = _lay_out(handover.held, _accesses(final.positions + reader.positions, unit), start)
    loads = (*words(handover.saved, copies, held), *words(handover.inputs - handover.saved, {}, held))
    stores = tuple(words(handover.outputs, held, {}))
    prologue, body = Part(kernels[0], {**copies, **held}), Part(kernels[1], held)
    wrapped = Wrapped(body, end.offset, prologue, loads, stores)
    return _Call(reader.positions, wrapped, final.positions, handover.outputs)


def _lay_out(buffers: Iterable[Buffer], accesses: list[BufferAccess], end: Room) -> tuple[dict[Buffer, Room], Room]:
    """Make room from `end` on for the used part of some buffers. Return where each starts, and the new end."""
    origins = {}
    for buffer in buffers:
        firsts, lasts = zip(*(access.span for access in accesses if access.buffer == buffer), strict=True)
        origin = round_up(end.offset, BUFFER_ALIGNMENT) - (min(firsts) & -BUFFER_ALIGNMENT)
        origins[buffer], end = end._replace(offset=origin), end._replace(offset=origin + max(lasts) + 1)
    return origins, end


def _node_of(step: _Step, unit: Unit) -> Node | Objection:
    rivals: list[list[Pass]] = [[] for _ in _WAVES]
    for call in step.calls:
        positions = tuple(sorted(call.prologue_positions + call.positions))
        if (kernel := _emit(call.wrapped, positions, unit)) is None:
            return Objection(Reason.SPILLS, "together they would need too many registers or too much shared memory")
        wave = unit.target.multiprocessors * occupancy(kernel, unit.assemble, unit.target) // kernel.block_threads
        for rival, waves in zip(rivals, _WAVES, strict=True):
            turns = math.ceil(kernel.blocks / (waves * wave)) if call.wrapped.prologue else 1
            rival.append(Pass(positions, replace(kernel, blocks=math.ceil(kernel.blocks / turns))))
    distinct = {tuple(each.kernel.blocks for each in rival): tuple(rival) for rival in rivals}
    positions = tuple(sorted(position for each in rivals[0] for position in each.positions))
    return Node(positions, passes=tuple(distinct.values()), scratch_bytes=step.scratch_bytes)


def _emit(wrapped: Wrapped, positions: Iterable[int], unit: Unit) -> FusedKernel | None:
    """Return the kernel, unless it spills or loses too much occupancy.

    It is first held to its body's registers, since authors often size a reduction's grid to fill the device just once.
    """
    body, members = wrapped.body.kernel, [members_of(launch)[0] for launch in _launches(positions, unit).values()]
    for resident_blocks in (occupancy(body, unit.assemble, unit.target) // body.block_threads, None):
        kernel = emit_wrapped(wrapped, members, resident_blocks)
        unit.work.compile(kernel.module)
        if keeps_occupancy(kernel, [body], unit.assemble, unit.target):
            return kernel
    return None


def _candidate(node: Node, unit: Unit) -> Candidate | None:
    if node.candidate or len(node.positions) > 1:
        return node.candidate
    (position,) = node.positions
    return next(iter(candidates_for_launch(position, unit.launches[position], unit.target, unit.work)), None)


def _launches(positions: Iterable[int], unit: Unit) -> Launches:
    return {position: unit.launches[position] for position in positions}


def _accesses(positions: Iterable[int], unit: Unit) -> list[BufferAccess]:
    return [access for position in positions for access in accesses_of(unit.launches[position])]
