"""The operands of the cases, as bits: every pair of a type's edge values, then rarer ones, then random ones."""

import functools
import math
import random

import numpy as np

ROWS, WARP = 1024, 32
FRACTION_BITS = {"f16": 10, "bf16": 7, "f32": 23, "f64": 52}

# Operands that are not just any value of their type: the width of their register, and their edges.
_COUNTS = [0, 1, 2, 7, 8, 15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 127, 255, 256, 257, 288, 65537, 2**31, 2**32 - 1]
_SPECIAL = {"count": (32, _COUNTS), "field": (32, _COUNTS[:17]), "pred": (32, [0, 1]), "byte": (8, [0, 1, 127, 255])}
_MASKS = [0xFFFF_FFFF, 1, 1 << 31, 0xFFFF, 0xFFFF_0000, 0x5555_5555, 0x8000_0001, 0x7FFF_FFFF, 0xFFFF_FFFE, 0xFF0]


def width(kind):
    """Return the bits of the register that holds an operand. Compilers keep bytes in 16."""
    if kind in _SPECIAL:
        return _SPECIAL[kind][0]
    if kind in ("mask", "alike"):
        return 32
    if kind in ("e4m3x2", "e5m2x2"):
        return 16
    return max(int(kind.removesuffix("x2").lstrip("bfstu")) * (1 + kind.endswith("x2")), 16)


def decoded(bits, kind):
    """Return floats of one of the four formats as doubles."""
    if kind == "bf16":
        bits, kind = bits << 16, "f32"
    with np.errstate(invalid="ignore"):
        return bits.astype(f"u{width(kind) // 8}").view(f"f{width(kind) // 8}").astype(np.float64)


def _encoded(numbers, kind):
    if kind == "bf16":
        return [bits >> 16 for bits in _encoded(numbers, "f32")]
    with np.errstate(over="ignore"):
        return np.array(numbers, np.float64).astype(f"f{width(kind) // 8}").view(f"u{width(kind) // 8}").tolist()


def _floats(kind, draw):
    normal, sign = 1 << FRACTION_BITS[kind], 1 << width(kind) - 1
    one, infinity = _encoded([1, math.inf], kind)
    signed = [0, 1, normal - 1, normal, one, infinity - 1, infinity]
    edges = [*signed, *(sign | bits for bits in signed), sign - 1, sign | infinity | 1, one - 1, one + 1, normal + 1]
    edges += _encoded([0.5, -1.5, 2.5, 3, -1 / 3, 0.5 / normal], kind)

    ends = [2.0**power + step for power in (7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, -0.5, 0)]
    ties = [1 + odd * 2.0**-place for place in (8, 11, 24) for odd in (1, 3)]
    limits = [448, 464, 57344, 61440, 65504, 65520, 2.0**128 - 2.0**119, 2.0**128 - 2.0**103, 126, 149, 100 * math.pi]
    tiny = [2.0**-power for power in (10, 14, 17, 24, 25, 126, 134, 149, 150)] + [2.0**-126 - 2.0**-150]
    rare = _encoded([*ends, *ties, *limits, *tiny, 1.5, math.pi], kind)
    rare += [bits + step for bits in _encoded([*ties, *tiny], kind) if bits for step in (-1, 1)]
    rare += [sign | bits for bits in rare]
    near_one = [one + draw(FRACTION_BITS[kind] + 3) - 4 * normal | draw(1) * sign for _ in range(ROWS)]
    return edges, rare, [bits if row % 3 else draw(width(kind)) for row, bits in enumerate(near_one)]


def _integers(bits, draw):
    top = 1 << bits - 1
    edges = [0, 1, 2, 3, -1, -2, -7, top, top + 1, top - 1, top >> 1, 0x7F, 0x80, 0xFF, 0x100, -0x80, -0x81]
    edges += [0x7FFF, 0x8000, 0xFFFF, 0x80_0000, 0x7F80_FF01, 0x8000_0000, 0xFFFF_FFFF, 0x0123_4567_89AB_CDEF]
    ties = [(1 << kept) + odd for kept in (8, 11, 24, 53) if kept < bits - 1 for odd in (1, 3)]
    rare = [(tie << bits - 1 - tie.bit_length()) + step for tie in ties for step in (-1, 0, 1)]
    rare += [*ties, 65504, 65519, 65520, 65536, 2**31 - 1, 2**31 + 1, 2**32]
    others = [draw(bits) >> draw(6) % bits * (row % 2) for row in range(ROWS)]
    return [[value % (2 * top) for value in part] for part in (edges, rare + [-value for value in rare], others)]


@functools.cache
def column(kind, position):
    """Return the operand at `position` for each thread. No release of Python or NumPy changes it."""
    draw = random.Random(f"{kind} {position}").getrandbits
    if kind == "mask":  # the same for all lanes of a warp
        return np.repeat(np.array([*_MASKS, *(draw(32) for _ in range(ROWS))][: ROWS // WARP], np.uint64), WARP)
    if kind == "alike":  # some warps agree, and others have a few values
        return np.array([draw(2) * (row // WARP % 3 > 0) + row // WARP % 2 for row in range(ROWS)], np.uint64)
    if kind in ("e4m3x2", "e5m2x2"):
        return np.array([row % 256 | draw(8) << 8 for row in range(ROWS)], np.uint64)
    if kind.endswith("x2"):
        lane = column(kind[:-2], position)
        return lane | lane[::-1] << 16
    if kind in _SPECIAL:
        edges, rare = _SPECIAL[kind][1], []
        others = [edges[draw(16) % len(edges)] for _ in range(ROWS)]
    else:
        edges, rare, others = _floats(kind, draw) if kind in FRACTION_BITS else _integers(width(kind), draw)
    side = range(25)
    picks = [(first, second, draw(16))[min(position, 2)] for first in side for second in side]
    values = [edges[pick % len(edges)] for pick in picks] + (rare if position == 0 else []) + others
    return np.array(values[:ROWS], np.uint64)
