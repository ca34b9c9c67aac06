"""Whether a legal group is worth running as one kernel."""

import functools
from collections.abc import Sequence

from kfuse.fusion import sets
from kfuse.fusion.launch import Address
from kfuse.fusion.placement import Placement
from kfuse.fusion.refusal import Objection, Reason
from kfuse.fusion.target import Target

MOST_MEMBERS = 128
MOST_INSTRUCTIONS = 20_000

_IDLE_CELLS_PER_LAUNCH = 1 << 18  # about as many as start and stop in the time that a launch takes
_BOUNDS_PER_MEMBER = 4


def check(placements: Sequence[Placement], target: Target) -> Objection | None:
    if len(placements) > MOST_MEMBERS:
        return Objection(Reason.TOO_LARGE, f"a kernel takes at most {MOST_MEMBERS} launches")
    if len(placements) > 1 and instruction_count(placements) > MOST_INSTRUCTIONS:
        return Objection(Reason.TOO_LARGE, f"it would have more than {MOST_INSTRUCTIONS} instructions")
    if _parameter_bytes(placements) > target.parameter_bytes:
        return Objection(Reason.TOO_LARGE, f"its arguments would take more than {target.parameter_bytes} bytes")
    first, last = cell_range(placements)
    authors_threads = sum(_size(placement)[2] for placement in placements)
    if last - first > 2 * authors_threads + _IDLE_CELLS_PER_LAUNCH:
        return Objection(Reason.SLOWER, f"it would start {last - first + 1} threads for the work of {authors_threads}")
    return None


def instruction_count(placements: Sequence[Placement]) -> int:
    return sum(len(each.member.footprint.code.flow.home) * len(each.turns) for each in placements)


def cell_range(placements: Sequence[Placement]) -> tuple[int, int]:
    """Return the first cell and the last that have work."""
    sizes = [size for size in map(_size, placements) if size[2]]
    return min((size[0] for size in sizes), default=0), max((size[1] for size in sizes), default=0)


@functools.lru_cache(maxsize=4096)
def _size(placement: Placement) -> tuple[int, int, int]:
    """Return the first cell, the last, and about how many points there are."""
    return *(sets.extent(placement.slots) or (0, 0)), sets.box_volume(placement.member.points)


def _parameter_bytes(placements: Sequence[Placement]) -> int:
    """Return an upper estimate: a word for each buffer, scalar and bound of a guard."""
    inputs = [value for placement in placements for value in placement.member.launch.inputs]
    shared = {value.buffer if isinstance(value, Address) else value for value in inputs}
    guards = {_size(placement) for placement in placements}
    return 8 * (len(shared) + inputs.count(None) + _BOUNDS_PER_MEMBER * len(guards))
