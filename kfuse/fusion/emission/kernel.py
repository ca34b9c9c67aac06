"""Lays a group's cells out on threads, and writes the kernel.

thread = ctaid.x * block + tid.x
if thread is in the interior:   all its cells at once, with wide accesses and no guards
else:                           its cells one by one, each member behind its own guard
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import islpy as isl

from kfuse.frontends.kernel import Dim3
from kfuse.fusion import cost, sets
from kfuse.fusion.emission.bodies import emit_region
from kfuse.fusion.emission.coarsening import Coarsening, choose_coarsening, find_interior
from kfuse.fusion.emission.indexing import Indexer
from kfuse.fusion.emission.instances import Use, instantiate
from kfuse.fusion.emission.windows import plan_windows
from kfuse.fusion.emission.writer import Argument, KernelWriter
from kfuse.fusion.group import Group
from kfuse.fusion.placement import PlacedTouch
from kfuse.fusion.target import Target
from kfuse.fusion.touches import Touch
from kfuse.ir.builder import Builder
from kfuse.ir.model import Module
from kfuse.ir.types import I32, I64
from kfuse.ir.values import Value


@dataclass(frozen=True, eq=False)
class FusedKernel:
    module: Module
    grid: Dim3
    block: Dim3
    arguments: tuple[Argument, ...]
    eliminated_bytes: int


class _Region:
    """Threads that run the same code: each of them the same list of cells."""

    def __init__(
        self,
        group: Group,
        cells: Sequence[isl.PwAff],
        threads: isl.Set,
        dead: frozenset[PlacedTouch],
        writer: KernelWriter,
    ) -> None:
        self.threads, self._writer = threads, writer
        self.instances = instantiate(group.placements, [[cell] for cell in cells], threads)
        self.windows = plan_windows(self.instances, dead, writer.is_tracked)

    @property
    def traffic(self) -> list[Use]:
        """The accesses that reach memory."""
        private = {use for window in self.windows for use in window.positions if window.is_private(use)}
        return [use for instance in self.instances for use in instance.uses if use not in private]

    def emit(self, coordinate: Value) -> None:
        emit_region(Indexer(self._writer, [coordinate], self.threads), self.instances, self.windows)


@functools.lru_cache(maxsize=256)
def emit_kernel(group: Group, dead: frozenset[PlacedTouch], target: Target) -> FusedKernel:
    """Write the kernel of a legal group. Nobody outside it reads what the writes in `dead` write."""
    writer = KernelWriter([placement.member for placement in group.placements], target.block_threads)
    builder = writer.builder
    first, last = cost.cell_range(group.placements)
    margin = max(target.vector_bytes, 1)  # the most cells that a thread can have
    cells = sets.box([(first - margin, last + margin * (target.block_threads + 1))])
    edge = _Region(group, [sets.coordinate(1, 0)], cells, dead, writer)
    layout = choose_coarsening(edge.traffic, first, cost.instruction_count(group.placements), target.vector_bytes)
    blocks = (last - layout.first) // (layout.factor * target.block_threads) + 1
    threads = sets.box([(0, blocks * target.block_threads - 1)])

    thread = _thread_index(builder, target.block_threads)
    indexer = Indexer(writer, [thread], threads)
    own_cells = [sets.linear([layout.factor], layout.first + k) for k in range(layout.factor)]
    everywhere = instantiate(group.placements, [[cell] for cell in own_cells], threads)
    inside = find_interior(everywhere, threads) if target.vector_bytes else sets.empty(1)
    regions = []
    if not inside.is_empty():
        regions.append(_Region(group, own_cells, inside, dead, writer))
        with builder.when(indexer.holds(inside), "interior"):
            regions[0].emit(thread)
            if not threads.is_subset(inside):
                builder.ret()
    if any(not instance.active.is_subset(inside) for instance in everywhere):
        regions.append(edge)
        _emit_cell_by_cell(edge, indexer.value(own_cells[0]), layout, builder)

    in_memory = {use.placed for region in regions for use in region.traffic}
    module, arguments = writer.finish()
    eliminated = _spanned_bytes(placed.touch for placed in dead - in_memory)
    return FusedKernel(module, (blocks, 1, 1), (target.block_threads, 1, 1), arguments, eliminated)


def _thread_index(builder: Builder, block_threads: int) -> Value:
    block, thread = (
        builder.resize(builder.call(I32, f"llvm.nvvm.read.ptx.sreg.{name}.x"), I64) for name in ("ctaid", "tid")
    )
    return builder.binary("add", builder.binary("mul", block, block_threads, "nsw"), thread, "nsw")


def _emit_cell_by_cell(region: _Region, first_cell: Value, layout: Coarsening, builder: Builder) -> None:
    if layout.factor == 1:
        region.emit(first_cell)
    else:
        with builder.loop(first_cell, builder.binary("add", first_cell, layout.factor), "cell") as cell:
            region.emit(cell)


def _spanned_bytes(touches: Iterable[Touch]) -> int:
    total, buffer, reached = 0, None, 0
    for touch in sorted(touches, key=lambda touch: (touch.buffer or (), touch.span)):
        first, last = touch.span
        start = max(first, reached) if touch.buffer == buffer else first
        buffer, reached = touch.buffer, max(start, last + 1)
        total += reached - start
    return total
