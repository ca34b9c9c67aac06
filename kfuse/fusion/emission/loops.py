"""Lays independent cells out as loops that a CPU's compiler can vectorise, and writes their kernel.

A block is one thread, and runs a span of one row of cells:

for column in span, within the interior:   no guard, so no masked store; no division by the row's length, so no gather
for column in the rest of the span:        each member behind its own guard
"""

from collections.abc import Sequence

import islpy as isl

from kfuse.fusion.emission.indexing import Indexer
from kfuse.fusion.emission.instances import MemberAccess, Use, instantiate, uses_of
from kfuse.fusion.emission.interior import find_interior
from kfuse.fusion.emission.regions import Region, RegionWriter
from kfuse.fusion.emission.writer import FusedKernel, KernelWriter
from kfuse.fusion.group import Group
from kfuse.fusion.isl import sets
from kfuse.fusion.target import Target
from kfuse.ir.types import I64, round_up
from kfuse.ir.values import Value, integer

_SHORTEST_ROW = 32  # a shorter one would spend its time starting loops
_SHORTEST_SPAN = 256
_LEAST_BLOCKS = 64  # a few cells may each take long, and the cores share out blocks

Box = list[tuple[int, int]]


def emit_as_loops(group: Group, dead: frozenset[MemberAccess], target: Target) -> FusedKernel:
    """Write a group of maps for a CPU. `dead` are the writes that nobody outside the group reads.

    Legality has put every conflict within one cell, so the loops may take the cells in any order.
    """
    writer = KernelWriter([placement.member for placement in group.placements])
    builder, placements = writer.builder, list(enumerate(group.placements))
    ((first, last),), count = group.bounds, sets.volume(group.bounds)
    span = min(target.block_threads, round_up(-(-count // _LEAST_BLOCKS), _SHORTEST_SPAN))
    length = _row_length(uses_of(instantiate(placements, [sets.identity(1)], sets.box(group.bounds))), count)
    busy = [(first // length, last // length), (0, length - 1)] if length else [(0, 0), (first, last)]
    cell, spans = [sets.linear([length, 1])], (busy[1][1] - busy[1][0]) // span + 1
    regions: list[Region] = []

    def write_loop(where: isl.Set, start: Value, stop: Value) -> None:
        regions.append(Region(instantiate(placements, [cell], where), dead, writer.is_per_thread))
        with builder.loop(start, stop, "column") as column:
            RegionWriter(regions[-1], writer).write(Indexer(writer, [row, column], where))

    def clamp(value: Value, low: Value, high: Value) -> Value:
        return builder.call(I64, "llvm.smin.i64", builder.call(I64, "llvm.smax.i64", value, low), high)

    row, part = integer(I64, 0), writer.register("ctaid")
    if length:
        row = builder.binary("add", builder.binary("udiv", part, spans), busy[0][0])
        part = builder.binary("urem", part, spans)
    start = builder.binary("add", builder.binary("mul", part, writer.bound(span), "nsw"), busy[1][0], "nsw")
    stop = clamp(writer.bound(busy[1][1] + 1), start, builder.binary("add", start, writer.bound(span), "nsw"))

    cells = sets.box(busy)
    everywhere = instantiate(placements, [cell], cells)
    inside = _box_within(find_interior(uses_of(everywhere), cells, busy), busy)
    if inside is None or inside == busy:
        write_loop(cells, start, stop)
    else:
        is_inner_row = Indexer(writer, [row], sets.box(busy[:1])).holds(sets.box(inside[:1]))
        low = clamp(writer.bound(inside[1][0]), start, stop)
        high = builder.select(is_inner_row, clamp(writer.bound(inside[1][1] + 1), low, stop), low)
        write_loop(sets.box(inside), low, high)
        with builder.loop(integer(I64, 0), writer.bound(2), "side") as side:  # a constant would double the code
            is_left = builder.compare("eq", side, 0)
            write_loop(cells, builder.select(is_left, start, high), builder.select(is_left, low, stop))

    in_memory = {use.key for each in regions for use in each.traffic}
    return writer.draft(sets.volume(busy[:1]) * spans, 1, 0, dead - in_memory).finish()


def _row_length(uses: Sequence[Use], cells: int) -> int:
    """Return the least sizeable number by which an offset or a guard divides the cell, or 0."""
    offsets = [use.offset for use in uses if use.offset is not None]
    guards = [*{id(use.may): use.may for use in uses}.values()]
    guards += [where for offset in offsets for where, _ in offset.get_pieces()]
    divisors = set[int]().union(*map(sets.divisors, offsets), *map(sets.divisors, guards))
    return min((each for each in divisors if _SHORTEST_ROW <= each <= cells // 2), default=0)


def _box_within(interior: isl.Set, busy: Box) -> Box | None:
    """Return the columns that the middle row has in the interior, in the rows that have them all, if that is a box."""
    middle = sets.box([((busy[0][0] + busy[0][1]) // 2,) * 2, busy[1]])
    if (columns := sets.extent(interior.intersect(middle), 1)) is None:
        return None
    broken = sets.keep_dims(sets.box([busy[0], columns]).subtract(interior), 1)
    rows = sets.extent(sets.box(busy[:1]).subtract(broken))
    return [rows, columns] if rows and sets.box([rows, columns]).is_subset(interior) else None
