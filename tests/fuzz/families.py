"""The kernels, written once in Numba's Python. `cuda_text` and `llvm_text` translate them.

A kernel reads the arrays `a` and `b`, and writes `o`. All have the extents `nz, ny, nx`, as far as their rank goes. The
value `s` and the natural number `k` steer it. Names from `u` to `w` hold values, and the rest hold indices, which are
never negative, so that they may be unsigned. In a body, `@` stands for the leading coordinates.
"""

import math
import re
import textwrap
from typing import NamedTuple

DTYPES = ("float32", "int32", "float64", "int64", "int16", "uint8")
GUARDS = ("if", "return", "stride", "chunk", "flat", "none")
FORMULAS = ("u + v", "u * s + v", "u * v", "u - s", "v - u * s", "u + s", "u * s", "(u if u > v else v + s)")
VALUES = frozenset("suvw")
_CHUNK = 3


class Family(NamedTuple):
    kind: str
    body: str
    in_place: bool = False
    """Whether a source may be the very view that is the target."""
    overwrites: bool = True
    """Whether it writes all of its target, and reads none of it."""
    threads: str = "element"
    """There is one for each "element" or "row", or a "block" for each piece of a row."""
    dtypes: tuple[str, ...] = DTYPES

    @property
    def sources(self):
        return [name for name in "ab" if re.search(rf"\b{name}\[", self.body)]


_BUCKET = "j = (index(a[@x]) & 1023) % nx\n"
_PIECE = "t = cuda.threadIdx.x\nv = value(0)\nif x < nx:\n v = a[@x]\n"
_TILE = _PIECE + "tile = cuda.shared.array(128, value)\ntile[t] = v\ncuda.syncthreads()\n"
_TREE = """h = cuda.blockDim.x // 2
while h > 0:
 if t < h:
  tile[t] = tile[t] + tile[t + h]
 cuda.syncthreads()
 h = h // 2
if t == 0:
 o[@cuda.blockIdx.x] = tile[0]"""
_SHUFFLES = """for d in range(0, 5, 1):
 v = value(v + cuda.shfl_down_sync(0xFFFFFFFF, v, 16 >> d))
if t % 32 == 0 and x < nx:
 o[@x // 32] = v"""
_WINDOW = "v = s\nfor d in range(0, k + 1, 1):\n if x + d < nx:\n  v = value(v + a[@x + d])\no[@x] = v"
_ROW_SUM = "v = s\nfor d in range(0, nx, 1):\n v = value(v + a[@d])\no[@k % nx] = v"
_CLAMPED = "u = value(a[@max(x, 1) - 1] + a[@min(x + 1, nx - 1)])\nv = value(a[ABOVE] + b[@x])\no[@x] = FORMULA"
_INTERIOR = "if x > 0 and x + 1 < nx:\n u = a[@x - 1]\n v = a[@x + 1]\n o[@x] = FORMULA"

FAMILIES = {
    "map": Family("map", "u = a[@x]\nv = b[@x]\no[@x] = FORMULA", in_place=True),
    "unary": Family("map", "u = a[@x]\nv = value(x + k)\no[@x] = FORMULA", in_place=True),
    "convert": Family("map", "o[@x] = value(a[@x])", in_place=True),
    "update": Family("map", "u = o[@x]\nv = a[@x]\no[@x] = FORMULA", in_place=True, overwrites=False),
    "select": Family("map", "u = a[@x]\nif u > s:\n o[@x] = u - s", in_place=True, overwrites=False),
    "comb": Family("map", "if x % (k + 1) == 0:\n o[@x] = a[@x] + s", in_place=True, overwrites=False),
    "broadcast": Family("map", "u = a[@k % nx]\nv = b[@x]\no[@x] = FORMULA"),
    "clamped": Family("stencil", _CLAMPED),
    "periodic": Family("stencil", "u = a[@(x + k) % nx]\nv = a[@x]\no[@x] = FORMULA"),
    "interior": Family("stencil", _INTERIOR, overwrites=False),
    "window": Family("stencil", _WINDOW),
    "tile": Family(
        "stencil", _TILE + "if x < nx:\n o[@x] = v + tile[(t + k) % cuda.blockDim.x]", in_place=True, threads="block"
    ),
    "row_sum": Family("reduction", _ROW_SUM, in_place=True, overwrites=False, threads="row"),
    "block_sum": Family("reduction", _TILE + _TREE, overwrites=False, threads="block"),
    "warp_sum": Family("reduction", _PIECE + _SHUFFLES, overwrites=False, threads="block", dtypes=DTYPES[:2]),
    "gather": Family("scatter", _BUCKET + "o[@x] = b[@j]"),
    "rotate": Family("scatter", "o[@(x + k) % nx] = a[@x]"),
    "mark": Family("scatter", _BUCKET + "o[@j] = s", overwrites=False),
    "histogram": Family("atomic", _BUCKET + "cuda.atomic.add(o, (@j), ADDEND)", overwrites=False, dtypes=DTYPES[:4]),
    "total": Family(
        "atomic", "if a[@x] != s:\n cuda.atomic.add(o, (@x // (7 * k + 1)), ADDEND)", False, False, dtypes=DTYPES[:4]
    ),
    "ends": Family("boundary", "o[@0] = o[@k % nx] + s\no[@nx - 1] = a[@0]", True, False, threads="row"),
    "rim": Family("boundary", "if x == 0 or x + k + 1 >= nx:\n o[@x] = a[@x] * s", in_place=True, overwrites=False),
}


def axes(kernel):
    return "zyx"[-kernel.rank :]


def arrays(kernel):
    return [*FAMILIES[kernel.family].sources, "o"]


def python_text(kernel):
    """Return the kernel's statements. Float atomics all add the same number, so their order cannot show."""
    names, body = axes(kernel), FAMILIES[kernel.family].body
    above = ", ".join(f"max({name}, 1) - 1" if name == names[0] else name for name in names)
    body = body.replace("FORMULA", kernel.formula).replace("ABOVE", above)
    body = body.replace("ADDEND", "s" if kernel.dtype.startswith("float") else "a[@x]")
    return _guarded(kernel, body.replace("@", "".join(f"{name}, " for name in names[:-1])))


def _spread(kernel):
    """Return the axes that threads are spread over, in the order of the grid's dimensions."""
    threads, names = FAMILIES[kernel.family].threads, axes(kernel)
    names = names[:-1] or "x" if threads == "row" else names
    return names if kernel.crosswise and threads != "block" else names[::-1]


def _guarded(kernel, body):
    names, threads = _spread(kernel), FAMILIES[kernel.family].threads
    ids = [f"cuda.blockIdx.{d} * cuda.blockDim.{d} + cuda.threadIdx.{d}" for d in "xyz"]
    limits = ["1" if threads == "row" and name == "x" else f"n{name}" for name in names]
    lines = [f"{name} = {id_}" for name, id_ in zip(names, ids, strict=False)]
    inside = " and ".join(f"{name} < {limit}" for name, limit in zip(names, limits, strict=True))
    match "none" if threads == "block" else kernel.guard:
        case "none":
            return "\n".join([*lines, body])
        case "return":
            return "\n".join([*lines, f"if {inside.replace('<', '>=').replace('and', 'or')}:\n return", body])
        case "flat":
            lines, inside = [f"i = {ids[0]}"], f"i < {' * '.join(limits)}"
            parts = (
                f"{name} = i // ({' * '.join(['1', *limits[:d]])}) % {limits[d]}\n" for d, name in enumerate(names)
            )
            body = "".join(parts) + body
        case "stride":
            lines[0] = f"i = {ids[0]}"
            lines += [f"for {names[0]} in range(i, {limits[0]}, cuda.gridDim.x * cuda.blockDim.x):"]
        case "chunk":
            lines[0] = f"i = {ids[0]}"
            lines += [f"for {names[0]} in range({_CHUNK} * i, {_CHUNK} * i + {_CHUNK}, 1):"]
    guarded = f"if {inside}:\n" + textwrap.indent(body, " ")
    return "\n".join([*lines, textwrap.indent(guarded, " " * lines[-1].endswith(":"))])


def geometry(launch):
    """Return a grid and a block that cover the launch's elements as its guard needs."""
    kernel, threads = launch.kernel, FAMILIES[launch.kernel.family].threads
    extent = dict(zip(axes(kernel), launch.target.shape, strict=True)) | ({"x": 1} if threads == "row" else {})
    counts = [extent[name] for name in _spread(kernel)]
    block = [*launch.block, 1, 1][: len(counts)]
    if threads == "block":
        block = [max(32, 1 << (math.prod(launch.block).bit_length() - 1)), 1, 1][: len(counts)]
    elif kernel.guard == "none":
        block = list(map(math.gcd, block, counts))
    elif kernel.guard == "flat":
        counts, block = [math.prod(counts)], [math.prod(launch.block)]
    elif kernel.guard == "stride":
        counts[0] = min(counts[0], 2 * block[0])
    elif kernel.guard == "chunk":
        counts[0] = -(-counts[0] // _CHUNK)
    return tuple(-(-count // size) for count, size in zip(counts, block, strict=True)), tuple(block)


def integer_parameters(kernel):
    """Return the names of what a kernel with plain pointers takes after `s`."""
    layouts = [f"{array}_{part}" for array in arrays(kernel) for part in ("origin", *axes(kernel))]
    return ["k", *(f"n{name}" for name in axes(kernel)), *layouts]


def flat_index(kernel, array, coordinates):
    """Return the text of an element's position behind a plain pointer."""
    if array == "tile":
        return coordinates[0]
    terms = (f"({each}) * {array}_{name}" for each, name in zip(coordinates, axes(kernel), strict=True))
    return " + ".join([f"{array}_origin", *terms])
