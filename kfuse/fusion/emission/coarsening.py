"""Gives each thread several neighbouring cells, so that its accesses join into wide ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kfuse.fusion.emission.instances import Use
from kfuse.fusion.isl import sets

_AMPLE_BYTES = 32
_LINE_BYTES = 128


class Coarsening(NamedTuple):
    """Thread `t` runs the `factor` cells from `first + factor * t` on."""

    factor: int
    first: int


def choose_coarsening(traffic: Sequence[Use], cells: tuple[int, int], most_cells: int, vector_bytes: int) -> Coarsening:
    """Choose from one cell's accesses that reach memory. `cells` are the first and the last."""
    if all(use.must.is_empty() for use in traffic):  # only certain accesses join, so these would have gaps
        return Coarsening(1, cells[0])
    streams = _streams(traffic)
    widest = max((abs(stride) for stride, _, _ in streams), default=vector_bytes)
    factor = vector_bytes // math.gcd(vector_bytes, widest)
    while factor > max(most_cells, 1):
        factor //= 2

    def aligned_bytes(first: int) -> int:
        lowest = ((stride, start + stride * (first + (factor - 1) * (stride < 0)), w) for stride, start, w in streams)
        return sum(weight for stride, start, weight in lowest if start % math.gcd(vector_bytes, stride * factor) == 0)

    first = max(range(cells[0], cells[0] - factor, -1), key=aligned_bytes)
    middle = first + (cells[1] - first) // (2 * factor) * factor
    if _is_better_thin(traffic, middle, factor):
        return Coarsening(1, cells[0])
    return Coarsening(factor, first)


def _is_better_thin(traffic: Sequence[Use], cell: int, factor: int) -> bool:
    """Whether one cell loads enough to hide the latency, and several would leave accesses narrow and with gaps."""
    lines: dict[tuple[object, bool, int], tuple[int, Use]] = {}
    for use in traffic:
        if use.offset is not None and not use.offset.is_cst() and sets.single([cell]).is_subset(use.may):
            start = sets.value_at(use.offset, [cell]) or 0
            key = use.access.buffer, use.site.writes, start // _LINE_BYTES
            lines[key] = min(lines.get(key, (start, use)), (start, use), key=lambda each: each[0])
    return sum(use.site.size for _, use in lines.values() if use.site.reads) >= _AMPLE_BYTES and any(
        start % (factor * use.site.size) or not use.form for start, use in lines.values()
    )


def _streams(traffic: Sequence[Use]) -> list[tuple[int, int, int]]:
    """Return the stride, the start and the weight of each lane in which one cell's bytes adjoin the next cell's."""
    lanes: dict[tuple[object, int], set[int]] = {}
    written = set()
    for use in traffic:
        if use.form and not use.site.is_atomic and (stride := use.form.coefficients[0]):
            key, start = (use.access.buffer, stride), use.form.constant
            lanes.setdefault(key, set()).update(range(start, start + use.site.size))
            written |= {key} if use.site.writes else set()
    return [
        (key[1], min(lane), abs(key[1]) * (1 + (key in written)))
        for key, lane in lanes.items()
        if len({byte % key[1] for byte in lane}) == abs(key[1])
    ]
