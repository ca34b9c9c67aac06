"""Placements on the threads of a block kernel."""

import itertools
import math
from collections.abc import Iterator, Sequence

import islpy as isl

from kfuse.fusion.cell_space import CellSpace
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.coalescing import coalesce
from kfuse.fusion.isl.runs import united
from kfuse.fusion.members import Member
from kfuse.fusion.placement import Placement
from kfuse.fusion.search.following import follow, in_turns, neighbours
from kfuse.fusion.search.rows import memory_orders, thread_order

_MOST_NEIGHBOURS = 4


def space_of(member: Member) -> CellSpace:
    """Return the structure of a block kernel, with a coordinate for each axis that it uses, and for each digit that it
    takes from a thread's number, such as its warp and its lane. Its offsets are then linear in the cell."""
    *outer, width = (member.launch.block[axis] for axis in _axes(member.launch.block))
    radices = member.footprint.evaluation.grid.radices if member.launch.block[0] > 1 else ()
    weights = [width, *(each for each in reversed(radices) if each < width and width % each == 0), 1]
    threads = (*outer, *(above // below for above, below in itertools.pairwise(weights)))
    return CellSpace(len(_axes(member.launch.grid)) + len(threads) + 1, threads)


def _axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis in (2, 1, 0) if shape[axis] > 1] or [0]


def propose_on_blocks(member: Member, placed: Sequence[Placement], space: CellSpace) -> Iterator[Placement | None]:
    """Yield placements beside those of `placed`, the most promising first."""
    if member.is_block:
        yield from whole_blocks(member, placed, space)
        return
    order = next(iter(memory_orders(member)), thread_order(member))
    yield from follow(member, placed, space.cells)
    yield from (_spread(member, block, order, space) for block in _blocks_beside(member, placed, space))
    blocks = [sets.constant(member.rank, 0)] * (space.block_rank - 1)
    yield _spread(member, [sets.floor_divide(order, space.block_threads), *blocks], order, space)


def whole_blocks(member: Member, placed: Sequence[Placement], space: CellSpace) -> Iterator[Placement | None]:
    grid, rank = member.footprint.evaluation.grid, member.rank
    own = [grid.register("ctaid", axis, rank) for axis in _axes(grid.blocks)]
    numberings = [own] if len(own) == space.block_rank else []
    numberings += _blocks_beside(member, placed, space)
    if placed and placed[0].turns:
        numberings.append(sets.unflatten(grid.number("ctaid", rank), placed[0].bounds[0][: space.block_rank]))
    if math.prod(grid.block) == space.block_threads:
        for block in numberings:
            yield in_turns(member, _cell(block, grid.number("tid", rank), space), sets.constant(rank, 0))


def _blocks_beside(member: Member, placed: Sequence[Placement], space: CellSpace) -> Iterator[list[isl.PwAff]]:
    """Yield, as functions of the point, the one block in which a placed member touches the same bytes."""
    for access, other in neighbours(member, placed)[:_MOST_NEIGHBOURS]:
        kin = [each.cells for each in other.placement.accesses if each.cells and access.may_overlap(each.access)]
        if not kin:
            continue
        owners = united([sets.parse_relation(each).reverse() for each in kin]).reverse()
        owners = coalesce(owners.project_out(sets.OUT, space.block_rank, space.rank - space.block_rank))
        blocks = member.relation(access).apply_range(owners)
        if member.is_block:  # a thread that skips the access goes with its block
            number = member.footprint.evaluation.grid.number("ctaid", member.rank).as_map()
            number = number.intersect_domain(member.points)
            blocks = number.apply_range(blocks.apply_domain(number))
        if blocks.is_single_valued() and member.points.is_subset(blocks.domain()):
            function = sets.simplify_tuple(sets.lexmin(blocks), member.points)
            yield [function.get_at(axis) for axis in range(space.block_rank)]


def _spread(member: Member, block: list[isl.PwAff], order: isl.PwAff, space: CellSpace) -> Placement | None:
    """Deal each block's points out to its threads, in `order`."""
    blocks = sets.stack(block)
    numbers = order.as_map().intersect_domain(member.points).apply_domain(blocks.as_map())
    if numbers.is_empty():
        return Placement(member, ())
    first = sets.simplify(sets.lexmin(numbers).get_at(0), numbers.domain())
    local = order.sub(first.pullback_pw_multi_aff(blocks))
    thread = local.mod_val(sets.val(space.block_threads))
    return in_turns(member, _cell(block, thread, space), sets.floor_divide(local, space.block_threads))


def _cell(block: list[isl.PwAff], thread: isl.PwAff, space: CellSpace) -> list[isl.PwAff]:
    within = sets.unflatten(thread, [(0, extent - 1) for extent in space.threads])
    return [*block, *within, sets.constant(thread.dim(sets.IN), 0)]
