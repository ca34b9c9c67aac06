"""Lays independent cells out on threads, and writes their kernel.

thread = ctaid.x * ntid.x + tid.x
if thread is in the interior:   all its cells at once, with wide accesses and no guards
else:                           its cells one by one, each member behind its own guard
"""

from collections.abc import Sequence
from dataclasses import replace

import islpy as isl

from kfuse.frontends.architectures import WARP_SIZE
from kfuse.fusion import cost
from kfuse.fusion.emission.coarsening import Coarsening, choose_coarsening
from kfuse.fusion.emission.indexing import Indexer, unflatten
from kfuse.fusion.emission.instances import MemberAccess, instantiate, uses_of
from kfuse.fusion.emission.interior import find_interior
from kfuse.fusion.emission.regions import Region, RegionWriter
from kfuse.fusion.emission.writer import FusedKernel, KernelWriter
from kfuse.fusion.group import Group
from kfuse.fusion.isl import sets
from kfuse.fusion.target import Target
from kfuse.ir.types import round_up

_WIDE_ROW = 8 * WARP_SIZE  # padding such a row to whole warps wastes little, and keeps warps aligned
_MOST_INSTRUCTIONS = 8_000  # in the coarsened code
_SHORT_KERNEL = 4  # about as many cells as the device can hold threads


def emit_on_cells(group: Group, dead: frozenset[MemberAccess], target: Target, most_cells: int) -> FusedKernel:
    """Write maps for a GPU, with at most `most_cells` to a thread. `dead` are the writes that only the group reads.

    Legality has put every conflict within one cell, so cells may be dealt to threads in any way. The code for a flat
    row of cells reads its block size, and is right for any up to the largest of the target's rivals.
    """
    writer = KernelWriter([placement.member for placement in group.placements])
    builder, placements, rank = writer.builder, list(enumerate(group.placements)), group.space.rank

    def region(cells: Sequence[Sequence[isl.PwAff]], threads: isl.Set) -> Region:
        return Region(instantiate(placements, cells, threads), dead, writer.is_per_thread, group.private)

    block_threads, rivals = target.block_threads, target.rival_block_threads if _is_flat(group) else ()
    largest = max((block_threads, *rivals))

    # The margins hold every cell that a thread can have. Being wider than that keeps guards the same for all sizes.
    box, most = _padded(group.bounds), target.vector_bytes
    cells = sets.box([(box[0][0] - most, box[0][1] + most * (largest + 1)), *box[1:]])
    edge = region([sets.identity(rank)], cells)
    layout = _coarsen(group, edge, box[0], target, most_cells)
    busy = [(0, (box[0][1] - layout.first) // layout.factor), *box[1:]]
    blocks = -(-sets.volume(busy) // block_threads)
    threads = sets.box([(0, busy[0][1] + largest), *box[1:]])

    stride = writer.register("ntid") if rivals else block_threads
    number = builder.binary("mul", writer.register("ctaid"), stride, "nsw")
    number = builder.binary("add", number, writer.register("tid"), "nsw")
    coordinates = [number] if rivals else unflatten(writer, number, blocks * block_threads, busy)
    indexer = Indexer(writer, coordinates, threads)
    outermost, *inner = sets.identity(rank)
    first = sets.plus(outermost.scale_val(sets.val(layout.factor)), layout.first)
    own_cells = [[sets.plus(first, k), *inner] for k in range(layout.factor)]
    everywhere = instantiate(placements, own_cells, threads)
    inside = find_interior(uses_of(everywhere), threads, busy)

    regions = []
    if not inside.is_empty():
        regions.append(region(own_cells, inside))
        with builder.when(indexer.holds(inside), "interior"):
            RegionWriter(regions[0], writer).write(indexer.within(inside))
            builder.ret()
    if layout.factor > 1:
        start = indexer.value(first)
        with builder.loop(start, builder.binary("add", start, layout.factor), "cell") as cell:
            RegionWriter(edge, writer).write(Indexer(writer, [cell], cells))
        regions.append(edge)
    elif any(not instance.active.is_subset(inside) for instance in everywhere):
        RegionWriter(edge, writer).write(Indexer(writer, [indexer.value(each) for each in own_cells[0]], cells))
        regions.append(edge)

    in_memory = {use.key for each in regions for use in each.traffic}
    kernel = writer.draft(blocks, largest, 0, dead - in_memory).finish()
    copies = sum(1 if each is edge else layout.factor for each in regions)
    return replace(
        kernel,
        block_threads=block_threads,
        rival_block_threads=rivals,
        busy_threads=sets.volume(busy),
        cell_copies=copies,
    )


def _coarsen(group: Group, edge: Region, cells: tuple[int, int], target: Target, most_cells: int) -> Coarsening:
    if not _is_flat(group) or _waits_for_edges(group, target):
        return Coarsening(1, cells[0])
    most_cells = min(most_cells, _MOST_INSTRUCTIONS // max(cost.instruction_count(group), 1))
    return choose_coarsening(edge.traffic, cells, most_cells, target.vector_bytes)


def _is_flat(group: Group) -> bool:
    """Whether the cells form one row, and are not the tiles of a stencil."""
    return group.space.rank == 1 and not group.private


def _waits_for_edges(group: Group, target: Target) -> bool:
    """Whether a kernel is so short that it lasts as long as a thread at an edge, whose cells run one after another."""
    cells = [turn.cells for placement in group.placements for turn in placement.turns]
    is_short = sets.volume(group.bounds) <= _SHORT_KERNEL * target.rates.saturating_threads
    return is_short and not all(each.is_equal(cells[0]) for each in cells[1:])


def _padded(box: list[tuple[int, int]]) -> list[tuple[int, int]]:
    *outer, (low, high) = box
    is_padded = outer and high - low >= _WIDE_ROW
    return [*outer, (low, low + round_up(high - low + 1, WARP_SIZE) - 1)] if is_padded else box
