"""The cells of a stencil: a small tile of the last member's points for each thread, so that neighbours share work."""

from collections.abc import Sequence

from kfuse.fusion.accesses import BufferAccess
from kfuse.fusion.isl import sets
from kfuse.fusion.members import Member
from kfuse.fusion.placement import Placement
from kfuse.fusion.search.following import in_turns

_WORD = 4


def propose_tiling(anchor: Member, in_memory: Sequence[BufferAccess], vector_bytes: int) -> Placement | None:
    """Return the anchor on cells whose last coordinate runs along memory. `in_memory` is what the group moves."""
    write = next((access for access in anchor.accesses if access.writes and access in in_memory), None)
    offset = anchor.offset(write) if write else None
    strides = [abs(stride) for stride in form.coefficients] if offset and (form := sets.as_linear(offset)) else None
    axes = sorted(range(anchor.rank), key=lambda axis: -strides[axis] if strides else axis)
    columns = max(vector_bytes // strides[axes[-1]], 1) if strides and strides[axes[-1]] else 1
    words = vector_bytes // _WORD
    if anchor.rank == 1:
        tile = [min(columns, words)]
    elif columns > 1 and all(_has_aligned_rows(access, vector_bytes) for access in in_memory):
        tile = [min(2, words), min(columns, words)]
    else:
        tile = [words, 1]  # neighbouring threads then stay on neighbouring addresses
    tile = [1] * (anchor.rank - len(tile)) + tile
    point = [sets.coordinate(anchor.rank, axis) for axis in axes]
    turn = sets.flatten([each.mod_val(sets.val(size)) for each, size in zip(point, tile, strict=True)], tile)
    return in_turns(anchor, [sets.floor_divide(each, size) for each, size in zip(point, tile, strict=True)], turn)


def _has_aligned_rows(access: BufferAccess, alignment: int) -> bool:
    if access.offset is None or access.pattern is None:
        return True
    strides = (
        form.get_coefficient_val(sets.IN, axis)
        for _, form in access.offset.get_pieces()
        for axis in range(form.dim(sets.IN))
    )
    steps = (abs(sets.number(stride)) for stride in strides if stride.is_int())
    return all(step <= access.pattern.site.size or step % alignment == 0 for step in steps)
