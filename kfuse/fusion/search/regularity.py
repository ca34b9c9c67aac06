"""Tells the indices of arrays from those of hashes.

To invert a hash, isl works on ever longer numbers. Its budget counts steps and not their length, so the search must
not start.
"""

import itertools
import math

import islpy as isl

from kfuse.fusion.accesses import BufferAccess
from kfuse.fusion.isl import sets
from kfuse.memos import memoized

_SMALL_STRIDE = 8  # in units of the strides' common divisor


@memoized(16384)
def is_regular(access: BufferAccess) -> bool:
    """Whether an access has a known offset that reads like the digits of a number."""
    if access.offset is None or access.pattern is None:
        return False
    extents = [high - low for low, high in access.pattern.bounds]
    return not any(_interleaves(form, extents) for _, form in access.offset.get_pieces())


def _interleaves(form: isl.Aff, extents: list[int]) -> bool:
    """Whether one coordinate runs across several steps of another, and neither stride is a simple part of the other."""
    values = (form.get_coefficient_val(sets.IN, axis) for axis in range(form.dim(sets.IN)))
    strides = (abs(sets.number(value)) if value.is_int() else 0 for value in values)
    axes = sorted((stride, extent) for stride, extent in zip(strides, extents, strict=True) if stride and extent)
    return any(
        small * extent > large and small > _SMALL_STRIDE * math.gcd(small, large)
        for (small, extent), (large, _) in itertools.combinations(axes, 2)
    )


def is_tangled(points: isl.Set) -> bool:
    """Whether a set has several unknowns. isl solves for them in few operations, but on ever longer numbers."""
    return "exists (e0, e1" in sets.text(points)
