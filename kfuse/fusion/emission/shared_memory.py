"""Lays out a block's shared memory: members' own variables, and temporaries that stay within a block."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import islpy as isl

from kfuse.fusion.emission.instances import MemberAccess
from kfuse.fusion.group import Group
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.coalescing import coalesce
from kfuse.fusion.launch import Buffer
from kfuse.fusion.members import Member
from kfuse.fusion.placement import PlacedAccess
from kfuse.ir.types import SHARED, round_up

_ALIGNMENT = 16


@dataclass(frozen=True)
class Tile:
    """The part of a buffer that one block touches. Rows `pitch` bytes apart in the buffer lie `width` bytes apart."""

    start: int
    """Its offset in shared memory."""
    size: int
    first_byte: isl.PwAff
    """Its offset in the buffer, as a function of the block."""
    pitch: int = 0
    width: int = 0


def lay_out_variables(member: Member, start: int) -> tuple[dict[str, int], int]:
    """Return the offset of each shared variable of a member, and where the last ends. Dynamic memory comes last."""
    variables = [each for each in member.footprint.code.module.variables.values() if each.space == SHARED]
    offsets = {}
    for variable in sorted(variables, key=lambda each: each.initializer is None):
        is_dynamic = variable.initializer is None
        offsets[variable.name] = round_up(
            start, max(variable.align or variable.type.align, _ALIGNMENT if is_dynamic else 1)
        )
        start = offsets[variable.name] + (member.launch.shared_bytes if is_dynamic else variable.type.size)
    return offsets, start


def plan_tiles(
    group: Group, candidates: Collection[Buffer], dead: Collection[MemberAccess], start: int, room: int
) -> dict[Buffer, Tile]:
    """Return the temporaries that fit between `start` and `room`. Legality keeps each of their bytes in one block."""
    tiles = {}
    for buffer in sorted(candidates):
        uses = [(k, each) for k, placement in enumerate(group.placements) for each in placement.accesses]
        uses = [(k, each) for k, each in uses if each.access.buffer == buffer and each.cells]
        if _is_temporary(uses, dead):
            shapes = _shapes(group, [each for _, each in uses], round_up(start, _ALIGNMENT))
            tile = min(shapes, key=lambda each: each.size)
            if tile.start + tile.size <= room:
                tiles[buffer], start = tile, tile.start + tile.size
    return tiles


def _is_temporary(uses: list[tuple[int, PlacedAccess]], dead: Collection[MemberAccess]) -> bool:
    """Whether all writes are dead, and every read lies within what earlier members certainly wrote."""
    for index, placed in uses:
        access = placed.access
        if access.offset is None or (access.writes and (access.reads or (index, access) not in dead)):
            return False
        written_before = (other.access.overwritten for member, other in uses if member < index)
        if access.reads and not access.possible_bytes.is_subset(sets.union(written_before, 1)):
            return False
    return bool(uses)


def _shapes(group: Group, uses: list[PlacedAccess], start: int) -> Iterator[Tile]:
    """Yield tiles that hold a block's bytes: one unbroken run, and one for each stride that may be a row's."""
    space = group.space
    texts = dict.fromkeys(use.cells for use in uses if use.cells)
    cells = functools.reduce(isl.Map.union, map(sets.parse_relation, texts))
    possible_bytes = coalesce(sets.keep_inputs(cells.reverse(), space.block_rank))
    unit = max(use.access.pattern.site.size for use in uses if use.access.pattern)
    unit = min(1 << (unit - 1).bit_length(), _ALIGNMENT)
    first = sets.floor_divide(sets.lexmin(possible_bytes).get_at(0), unit).scale_val(sets.val(unit))
    first = sets.simplify(first, possible_bytes.domain())
    distances = sets.tidy(possible_bytes.sum(first.neg().as_map()).range())
    span = sets.bounds(distances)[0][1] + 1
    yield Tile(start, span, first)
    forms = (sets.as_linear(use.access.offset) for use in uses if use.access.offset is not None)
    for pitch in {abs(stride) for form in forms if form for stride in form.coefficients if unit < abs(stride) < span}:
        if pitch % unit == 0:
            columns = distances.apply(sets.coordinate(1, 0).mod_val(sets.val(pitch)).as_map())
            width = round_up(sets.bounds(columns)[0][1] + 1, unit)
            yield Tile(start, -(-span // pitch) * width, first, pitch, width)
