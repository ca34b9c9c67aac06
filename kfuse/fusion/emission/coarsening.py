"""Gives each thread several neighbouring cells, so that its accesses join into wide ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kfuse.fusion import sets
from kfuse.fusion.emission.instances import Use

_MOST_INSTRUCTIONS = 8_000


class Coarsening(NamedTuple):
    """Thread `t` runs the `factor` cells from `first + factor * t` on."""

    factor: int
    first: int


def choose_coarsening(traffic: Sequence[Use], first_cell: int, instructions: int, vector_bytes: int) -> Coarsening:
    """Choose from one cell's accesses that reach memory."""
    streams = _streams(traffic)
    widest = max((abs(stride) for stride, _, _ in streams), default=vector_bytes)
    factor = vector_bytes // math.gcd(vector_bytes, widest)
    while factor > 1 and factor * instructions > _MOST_INSTRUCTIONS:
        factor //= 2

    def aligned_bytes(first: int) -> int:
        lowest = ((stride, start + stride * (first + (factor - 1) * (stride < 0)), w) for stride, start, w in streams)
        return sum(weight for stride, start, weight in lowest if start % math.gcd(vector_bytes, stride * factor) == 0)

    return Coarsening(factor, max(range(first_cell, first_cell - factor, -1), key=aligned_bytes))


def _streams(traffic: Sequence[Use]) -> list[tuple[int, int, int]]:
    """Return the stride, the start and the weight of each lane in which one cell's bytes adjoin the next cell's."""
    lanes: dict[tuple[object, int], set[int]] = {}
    written = set()
    for use in traffic:
        form = None if use.offset is None or use.site.is_atomic else sets.as_linear(use.offset)
        if form is not None and form[0][0]:
            key = use.touch.buffer, form[0][0]
            lanes.setdefault(key, set()).update(range(form[1], form[1] + use.site.size))
            written |= {key} if use.site.writes else set()
    return [
        (key[1], min(touched), abs(key[1]) * (1 + (key in written)))
        for key, touched in lanes.items()
        if len({byte % key[1] for byte in touched}) == abs(key[1])
    ]
