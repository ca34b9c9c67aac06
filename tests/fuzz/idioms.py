"""Random spellings of idioms that need more than matching threads. Each depends on its seed alone.

The values are unsigned integers, which keep every wrong bit. No launch has a race, though many may not be fused.
"""

import itertools
import math
import random
from typing import NamedTuple

from fuzz import plane_idioms
from fuzz.idiom_parts import Launch

_PRELUDE = """typedef unsigned T;
#define KERNEL extern "C" __global__ void
#define ID (blockIdx.x * blockDim.x + threadIdx.x)
#define MIX(a) (5 * (a) ^ (a) >> 29)
"""
_FLAT_MAP = "KERNEL flat(const T* a, T* b, int n) { int i = ID; if (i < n) b[i] = MIX(a[i]) + i; }"


class Idiom(NamedTuple):
    seed: int
    name: str
    source: str
    sizes: dict[str, int]
    launches: tuple[Launch, ...]
    dead: tuple[str, ...]
    run: str
    features: frozenset[tuple[str, str]]


class _Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.features = set()

    def pick(self, topic, cases):
        """Choose one and note it. Of a dict, choose a key and return its value."""
        case = self.choice(list(cases))
        self.features.add((topic, str(case)))
        return cases[case] if isinstance(cases, dict) else case

    def rarely(self, topic, usual, cases, chance=0.3):
        return self.pick(topic, cases) if self.random() < chance else usual

    def flat_map(self, source, target, n):
        block = self.choice((64, 96, 128, 256))
        return Launch("flat", -(-n // block), block, (source, target, n))


def _row_reduction(draw):
    lanes = draw.pick("row's threads", (8, 16, 32, 32, 64, 128, 256))
    per_block = draw.choice((2, 4, 8)) * 32 // lanes if lanes <= 32 else 1
    rows, together = per_block * draw.randint(3, 70), draw.pick("run of reads", (1, 1, 2, 4))
    width = together * draw.choice((lanes * draw.randint(1, 24), draw.randint(1, 24 * lanes)))
    rows = max(min(rows, 150_000 // width // per_block * per_block), 2 * per_block)
    bits = lanes.bit_length() - 1
    block, row, lane = draw.pick(
        "row and lane",
        {
            "divided": (lanes * per_block, f"ID / {lanes}", f"threadIdx.x % {lanes}"),
            "shifted": (lanes * per_block, f"blockIdx.x * {per_block} + (threadIdx.x >> {bits})", f"ID & {lanes - 1}"),
            "two axes": ((lanes, per_block), "blockIdx.x * blockDim.y + threadIdx.y", "threadIdx.x"),
        },
    )
    finish = f"for (int d = {lanes // 2}; d; d /= 2) v += __shfl_xor_sync(~0u, v, d);"
    if lanes > 32:
        finish = f"""__shared__ T part[{lanes}]; part[lane] = v; __syncthreads();
        if (!lane) for (int k = 1; k < {lanes}; k++) v += part[k];"""
    index = draw.pick("index", ("int", "unsigned", "long long", "size_t"))
    source = f"""{_FLAT_MAP}
    KERNEL reduce(const T* a, T* sums, int w) {{
        {index} row = {row}, lane = {lane}; T v = 0;
        for ({index} x = lane * {together}; x < w; x += {lanes * together})
            for (int k = 0; k < {together}; k++) v = 3 * v + a[row * w + x + k];
        {finish}
        if (!lane) sums[row] = v;
    }}
    KERNEL spread(const T* a, const T* sums, T* b, int w, int n) {{
        int i = ID; if (i < n) b[i] = a[i] ^ sums[i / w];
    }}"""
    n, middle = rows * width, draw.choice("ttx")
    shift, surplus, other_row = draw.rarely(
        "row's hazard", (0, 0, 0), {"shift": (1, 0, 0), "short": (0, -3, 0), "long": (0, 9, 0), "next row": (0, 0, 1)}
    )
    launches = [
        draw.flat_map("x", middle, n + surplus),
        Launch("reduce", rows // per_block, block, ((middle, shift), "sums", width)),
    ]
    if other_row or draw.random() < 0.5:
        target = draw.choice((middle, "y"))
        launches.append(Launch("spread", -(-n // 128), 128, (middle, ("sums", other_row), target, width, n)))
    return source, dict.fromkeys("xty", n + 9) | {"sums": rows + 1}, launches, draw.choice(((), ("t",)))


def _tile_patterns(draw):
    threads, each = draw.choice((32, 64, 128, 128, 256)), draw.choice((2, 4, 4, 8))
    n = threads * each * draw.randint(2, 12) - draw.pick("last tile", {"whole": 0, "ragged": draw.randint(1, 60)})
    arrays = ["x", *(draw.choice("xtty") for _ in range(draw.choice((2, 2, 3))))]
    kernels, launches, bits = [], [], threads.bit_length() - 1
    for stage, (source, target) in enumerate(itertools.pairwise(arrays)):
        own = draw.rarely("tile", each, {"half": each // 2, "double": 2 * each, "threefold": 3 * each})
        run = draw.choice([size for size in (1, 2, 4) if own % size == 0])
        low, tile = run.bit_length() - 1, threads * own
        within = f"k / {run} * {threads * run} + t * {run} + k % {run}"
        in_bits = f"k >> {low} << {bits + low} | (t & {threads - 1}) << {low} | k & {run - 1}"
        patterns = {
            "runs": f"blockIdx.x * {tile} + {within}",
            "bits": f"blockIdx.x * {tile} + ({in_bits})",
            "blocked": f"ID * {own} + k",
            "by warps": f"ID / 32 * {32 * own} + t % 32 + 32 * k",
            "backwards": f"blockIdx.x * {tile} + {tile - 1} - ({within})",
        }
        crossing = {"across the grid": f"ID + k * gridDim.x * {threads}", "shifted": f"ID * {own} + k + 1"}
        index = draw.rarely("pattern", None, crossing, 0.1)
        kernels.append(f"""KERNEL tile{stage}(const T* a, T* b, int n) {{
        int t = threadIdx.x;
        _Pragma("{draw.choice(("unroll", "unroll", "unroll", "unroll 1"))}") for (int k = 0; k < {own}; k++) {{
            int i = {index or draw.pick("pattern", patterns)}; if (i < n) b[i] = MIX(a[i]) + t;
        }}\n    }}""")
        launches.append(Launch(f"tile{stage}", -(-n // tile), threads, (source, target, n)))
    return "\n".join(kernels), dict.fromkeys("xty", n), launches, draw.choice(((), ("t",)))


_STATEMENTS = {
    "early start": 'asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");',
    "fence and trap": "if (three > 3) { __threadfence(); __trap(); }",
    "tickets": "for (int k = 0; k < three; k++) v = 7 * v + atomicAdd(own + i, v);",
    "exchanges": "for (int k = 0; k < three; k++) v += atomicExch(own + i, v + k);",
    "tickets as indices": "for (int k = 0; k < three; k++) v += table[atomicAdd(own + i, 1) % 4];",
    "tickets in a branch": "for (int k = 0; k < three; k++) if (atomicXor(own + i, v) & 4) v = MIX(v);",
    "warp's tail": """{ __shared__ T s[256]; volatile T* p = s; int t = threadIdx.x; s[t] = v; __syncthreads();
        if (t < 32) for (int d = 32; d; d /= 2) p[t] += p[t + d];
        if (t == 0) v = p[0]; }""",
}
_WAITS = {
    "retry": "for (T old = 0, seen; (seen = atomicCAS(own + i, old, old + v)) != old;) old = seen;",
    "search": "for (int k = 0; k < three; k++) { if (atomicAdd(own + i, 1) % 2) break; v++; }",
    "fence": "if (v % 2) { own[i] = v; __threadfence(); }",
    "volatile": "v += ((volatile T*)own)[i];",
}


def _obstacles(draw):
    block, blocks, turns = draw.choice((64, 128, 256)), draw.randint(1, 6), draw.pick("turns", (1, 1, 3, 4))
    threads = block * blocks
    statements = [draw.pick("statement", _STATEMENTS) for _ in range(draw.randint(1, 3))]
    statements.insert(draw.randrange(3), draw.rarely("wait", "", _WAITS))
    place = draw.choice((f"i + turn * {threads}", f"i * {turns} + turn"))
    source = f"""{_FLAT_MAP}
    KERNEL middle(const T* a, T* b, T* own, const T* table, int three, int turns) {{
        int i = ID;
        for (int turn = 0; turn < turns; turn++) {{
            T v = a[{place}];
            {" ".join(statements)}
            b[{place}] = v;
            {"__syncthreads();" * any("__shared__" in each for each in statements)}
        }}
    }}"""
    n, result = threads * turns, draw.choice("tu")
    launches = [
        draw.flat_map("x", "t", n),
        *[draw.flat_map("x", "own", threads)] * draw.randrange(2),
        Launch("middle", blocks, block, ("t", result, "own", "table", 3, turns)),
        draw.flat_map((result, draw.rarely("reader", 0, {"shifted": 1})), "y", n - 1),
        *[draw.flat_map("own", "own", threads)] * draw.randrange(2),
    ]
    sizes = dict.fromkeys("xtuy", n) | {"own": threads, "table": 4}
    return source, sizes, launches, draw.choice(((), ("t", "u"), ("t", "u", "own")))


def _recurrence(draw):
    grid, block = draw.pick(
        "threads", {"row": ((3, 1, 1), (64, 1, 1)), "plane": ((2, 3, 1), (8, 4, 1)), "box": ((1, 2, 2), (4, 2, 3))}
    )
    threads, steps = math.prod(grid + block), draw.randint(50, 110)
    width = threads - draw.choice((0, 0, 5))
    counter = draw.pick("counter", ("int", "int", "unsigned", "long long", "size_t"))
    limit = (1 << 30) // threads
    far = {"negative": ("int", -20), "passes its limit": (counter, limit - 40), "16 bits": ("short", -20)}
    far |= {"passes 2^31": ("unsigned", 2**31 - 40), "passes 2^32": ("long long", 2**32 - 40)}
    counter, first = draw.rarely("far counter", (counter, 2), far, 0.2)
    ring = 32 if first != 2 else draw.rarely("rows", 0, {"ring": 4})
    row = f"#define ROW(r) (((r) & {ring - 1}) * w)" if ring else "#define ROW(r) ((r) * w)"
    asides = {"left": "max(j - 1, 0)", "right": "(j + 1) % w", "in one row": f"r == {first + 33} ? w - 1 - j : j"}
    if first != 2:
        asides = {"in far rows": f"r < 0 || r >= {limit} ? w - 1 - j : j"}
    kernels = []
    for stage in range(draw.pick("kernels a row", (1, 1, 2))):
        column = draw.rarely("aside", "j", asides, 0.15 if first == 2 else 0.6)
        term = draw.pick(
            "term",
            {
                "scalar": "s",
                "two rows back": "a[ROW(r - 2) + j]",
                "second counter": "c[other % 8 * w + j]",
                "read-only neighbour": "c[j + 1]",
                "table": "table[v % 4]",
                "local array": "(own[v % 4] += s, own[v / 4 % 4])",
                "running total": "atomicAdd(total + j, v)",
            },
        )
        kernels.append(f"""KERNEL row{stage}(
        const T* a, T* b, const T* c, T* total, {counter} r, int other, T s, int w) {{
        int j = ID + gridDim.x * blockDim.x * (blockIdx.y * blockDim.y + threadIdx.y
            + gridDim.y * blockDim.y * (blockIdx.z * blockDim.z + threadIdx.z));
        if (j >= w) return;
        T v = a[ROW(r - 1) + ({column})], own[4] = {{1, s, v, 4}};
        b[ROW(r) + j] += MIX(v) + {term};\n    }}""")
    arrays = ["xx"] if len(kernels) == 1 else draw.choice((["xy", "yx"], ["xx", "xy"]))
    rows = range(first, first + steps)[:: draw.pick("direction", {"down": 1, "up": -1})]
    launches = [
        Launch(f"row{stage}", grid, block, (*names, "c", "total", r, 3 * step, step * step, width))
        for step, r in enumerate(rows)
        for stage, names in enumerate(arrays)
    ]
    source = "\n".join([row, "__constant__ T table[4] = {3, 1, 4, 15};", *kernels])
    return source, dict.fromkeys("xy", (steps + 2) * width) | {"c": 8 * width, "total": width}, launches, ()


_DRAWERS = {"reduction": _row_reduction, "tiles": _tile_patterns, "obstacles": _obstacles, "recurrence": _recurrence}
_DRAWERS |= {"edges": plane_idioms.edges, "plane": plane_idioms.padded_plane, "functors": plane_idioms.functors}


def draw_idiom(seed):
    """Consecutive seeds take the idioms in turn."""
    draw, name = _Draw(seed), list(_DRAWERS)[seed % len(_DRAWERS)]
    source, sizes, launches, dead = _DRAWERS[name](draw)
    run = draw.pick("run", ("region", "two regions", "graph"))
    return Idiom(seed, name, _PRELUDE + source, sizes, tuple(launches), dead, run, frozenset(draw.features))
