"""Spells a random time loop in CUDA C++ or Numba, and runs it with fusion off and on."""

import contextlib
import math
import random
import re
import textwrap
from unittest import mock

import numpy as np

import kfuse
from fuzz.running import assert_no_internal_error
from fuzz.time_loops import C_TYPES
from kfuse.fusion.schedule import loops
from kfuse.fusion.tile_cost import TileCost, shapes_for
from kfuse.planner import client, work
from kfuse.scheduler.plans.keys import PlanKey

_HOPELESS = 5  # times the overlap of a last resort: sim would take minutes over each pass
_BLOCKS = {1: (96,), 2: (16, 4), 3: (8, 4, 2)}
_FLAT_BLOCK, _STRIDING_BLOCKS = 128, 3
_LOGIC = {"cuda": ("&&", "/"), "numba": ("and", "//")}
_TABLE_LENGTH, _LEAST_REPLAYS = 7, 8
_FORCINGS = {  # outside a kernel's box `within` may be negative, and some then never end or leave their array
    "cuda": {
        None: "",
        "loop": "for (int k = 0; k != within % 3; k++) f = T(f / 2 + k + step);",
        "local array": "T own[4] = {s, 1, T(step), 3}; own[within % 4] += 2; f = own[step % 4];",
        "look-up": "f = table[(int)table[(within + step) % 7] % 7];",
        "sine": "f = T(2 + sinf(within + 1e5f * step));",
    },
    "numba": {
        None: "",
        "loop": "for k in range(within % 3): f = T(f / 2 + k + step)",
        "local array": "own = cuda.local.array(2, T); own[0] = s; own[1] = 1; own[within % 2] += 2; f = own[step % 2]",
        "look-up": "f = table[int(table[(within + step) % 7]) % 7]",
        "sine": "f = T(2 + math.sin(np.float32(within + 100000 * step)))",
    },
}
_MASKS = {
    None: "1",
    "site": "table[{sites} % 7] > 30",
    "step": "c0 >= step % 5 * 3",
    "site and step": "table[({sites} + step) % 7] > 70",
    "value": "{tap} > T(40)",
}


def check_loop(queue, loop):
    """Return the report of the fused run, which must leave the same bits."""
    kernels = _compile(loop)
    with (
        forcing(loop.tiles) if loop.tiles else contextlib.nullcontext(),
        guessing() if any(kernel.mask for kernel in loop.kernels) else contextlib.nullcontext(),
    ):
        (plain, _), (fused, report) = (_run(queue, loop, kernels, fuse) for fuse in (False, True))
    for name, data in plain.items():
        assert data.tobytes() == fused[name].tobytes(), f"{name} changes with fusion in the loop of seed {loop.seed}"
    assert_no_internal_error(report)
    return report


@contextlib.contextmanager
def forcing(tiles):
    """Plan in this process, and tile every loop that is legal, as nearly as can be in the given way."""
    ranks = {}

    def shapes(loop, target):
        found = [
            TileCost(loop, _resized(tile.shape, tiles), target, tile.unrolled)
            for tile in shapes_for(loop, target)
            if bool(tile.shape.planes) == bool(tiles.planes)
        ]
        random.Random(tiles.seed).shuffle(found)
        ranks.update((tile, rank) for rank, tile in enumerate(found))
        return found

    def seconds(tile, periods):
        """Next to nothing, and least at the depth that is wanted."""
        if modelled(tile, periods) == math.inf:
            return math.inf
        overlap = math.prod(tile.shape.extents) / math.prod(axis.core for axis in tile.cover(periods))
        if overlap > _HOPELESS * tiles.overlap:
            return math.inf
        penalty = abs(periods - tiles.depth) + ranks[tile] / len(ranks) + max(overlap - tiles.overlap, 0)
        return 1e-15 * periods * (1 + penalty)

    modelled = TileCost.seconds
    with (
        mock.patch.object(client, "ask", lambda question, *arguments: question(*arguments)),
        mock.patch.object(work, "_KERNELS", {}),
        mock.patch.multiple(
            loops, shapes_for=shapes, _MOST_SHAPES=1, _HARMLESS_SPILLS=math.inf, _HARMLESS_IN_A_STREAM=math.inf
        ),
        mock.patch.object(TileCost, "seconds", seconds),
    ):
        yield


def guessing():
    """Have each run of a plan test all of its allocations, as it does under the forwarder."""
    return mock.patch.object(PlanKey, "guessed_buffers", lambda key: frozenset(key.buffers))


def _resized(shape, tiles):
    *rows, width = shape.points
    return shape._replace(points=(*rows, max(width // tiles.narrowing, 1)), planes=tiles.planes)


def is_tiled(report):
    return any(kernel.steps > 1 for kernel in report.kernels) or report.scratch_bytes > 0


def loop_features(loop, report):
    """Name what a loop covers, and why it was not tiled, without its own names and numbers."""
    if is_tiled(report):
        return loop.features
    details = (refusal.detail.partition("; the loop is not tiled: ")[2] for refusal in report.refusals)
    why = next(filter(None, details), "no reason given").partition(":")[0]
    return loop.features | {("not tiled", re.sub(r"(?<=[a-z_])\d+", "", why))}


def loop_as_test(loop):
    """Return the text of a test file that runs one loop."""
    about = f"{loop.scheme}, {loop.edge} edges, shape {loop.shape}, {len(loop.steps)} steps, run as {loop.run}"
    about += f", on {loop.tiles}" * bool(loop.tiles)
    return (
        "from fuzz.running_loops import check_loop\n"
        "from fuzz.time_loops import draw_loop\n\n"
        + textwrap.indent(f"{about}\n{source_of(loop)}\n", "# ")
        + f"\n\ndef test_found_loop(queue):\n    check_loop(queue, draw_loop({loop.seed}))\n"
    )


def source_of(loop):
    spell = _cuda_kernel if loop.language == "cuda" else _numba_kernel
    return "\n".join(spell(f"{kernel.name}{k}", kernel, loop) for k, kernel in enumerate(loop.kernels))


def _compile(loop):
    if loop.language == "cuda":
        found = kfuse.Program.from_cuda(source_of(loop))
    else:
        exec(f"import math, numpy as np\nfrom numba import cuda\nT = np.{loop.dtype}\n{source_of(loop)}", found := {})
    return [found[f"{kernel.name}{k}"] for k, kernel in enumerate(loop.kernels)]


def _run(queue, loop, kernels, fuse):
    rng, padded = np.random.default_rng(loop.seed), (*loop.shape[:-1], loop.shape[-1] + loop.padding)
    shapes = {name: len(loop.steps) if name == "log" else padded for name in loop.names}
    whole = {name: queue.array(rng.uniform(0, 100, shape).astype(loop.dtype)) for name, shape in shapes.items()}
    arrays, table = whole, queue.array(rng.uniform(0, 100, _TABLE_LENGTH).astype(loop.dtype))
    if loop.language == "numba":
        arrays = {name: each if name == "log" else each[..., : loop.shape[-1]] for name, each in whole.items()}

    def launch(steps):
        for step in range(steps):
            for place, (number, names) in enumerate(loop.steps[step]):
                scalar = np.dtype(loop.dtype).type(step * step % 7)
                given = [arrays[name] for name in names][: loop.kernels[number].arrays]
                counter = np.int32(place if loop.kernels[number].parity == "step" else step)
                queue.launch(kernels[number], *_geometry(loop.kernels[number]), *given, table, scalar, counter)

    if loop.run == "region":
        with queue.fusion(fuse) as region:
            launch(len(loop.steps))
            queue.discard(*map(whole.get, loop.dead))
        report = region.report
    else:
        period = {"swap": 2, "rotate": 3}.get(loop.scheme, 1)
        with queue.record(fuse) as graph:
            launch(period if loop.run == "replays" else len(loop.steps))
        with queue.fusion(fuse) as region:
            graph.replay(max(len(loop.steps) // period, _LEAST_REPLAYS + loop.seed % 2) if loop.run == "replays" else 2)
        report = region.report
    return {name: each.numpy() for name, each in whole.items() if name not in loop.dead}, report


def _counts(kernel):
    """Return the extent that each axis of threads covers, x first."""
    counts = [high - low for low, high in kernel.box]
    return counts if kernel.order == "transposed" else counts[::-1]


def _geometry(kernel):
    counts = _counts(kernel)
    if kernel.order in ("flat", "grid-stride"):
        return _STRIDING_BLOCKS if kernel.order == "grid-stride" else -(-math.prod(counts) // _FLAT_BLOCK), _FLAT_BLOCK
    block = _BLOCKS[len(counts)]
    return tuple(-(-count // threads) for count, threads in zip(counts, block, strict=True)), block


def _coordinates(kernel, ids, language):
    """Return the guard, and the expression of each coordinate of the site."""
    (conjunction, divide), counts = _LOGIC[language], _counts(kernel)
    if kernel.order in ("flat", "grid-stride"):
        guard = f"t < {math.prod(counts)}"
        ids = [f"t {divide} {math.prod(counts[:k])} % {count}" for k, count in enumerate(counts)]
    else:
        guard = f" {conjunction} ".join(f"{each} < {count}" for each, count in zip(ids, counts, strict=False))
    pairs = list(zip(ids, counts, strict=False))[:: 1 if kernel.order == "transposed" else -1]
    steps = [f"{count - 1} - {each}" if kernel.order == "reversed" else each for each, count in pairs]
    return guard, [f"{low} + {step}" for (low, _), step in zip(kernel.box, steps, strict=True)]


def _index(kernel, loop, shift):
    def neighbour(axis, step, extent):
        plain = f"c{axis} + {step}"
        return {
            "periodic": f"({plain} + {extent}) % {extent}",
            "clamped": f"max(min({plain}, {extent - 1}), 0)",
            "mirrored": f"{extent - 1} - abs({extent - 1} - abs({plain}))",
        }.get(kernel.edge if step else "", plain)

    indices = list(map(neighbour, range(len(shift)), shift, loop.shape))
    if loop.language == "numba":
        return ", ".join(indices)
    flat = indices[0]
    for index, extent in zip(indices[1:], (*loop.shape[1:-1], loop.shape[-1] + loop.padding), strict=False):
        flat = f"({flat}) * {extent} + ({index})"
    return flat


def _statements(kernel, loop):
    is_float = loop.dtype.startswith("float")
    for target, offset, taps in kernel.stores:
        weights = [
            f"T({(k + 2) / (len(taps) * (len(taps) + 3) / 2)})" if is_float else f"T({2 * k + 1})"
            for k in range(len(taps))
        ]
        terms = [
            f"{weight} * p{source}[{_index(kernel, loop, shift)}]"
            for weight, (source, shift) in zip(weights, taps, strict=True)
        ]
        place = "step" if kernel.logs else _index(kernel, loop, offset)
        yield f"p{target}[{place}] = {' + '.join(terms + ['s'] * kernel.has_scalar + ['f'] * bool(kernel.forcing))}"


def _condition(kernel, loop):
    sites, (source, shift) = f"({' + '.join(f'c{axis}' for axis in range(len(kernel.box)))})", kernel.stores[0][2][0]
    mask = _MASKS[kernel.mask].format(sites=sites, tap=f"p{source}[{_index(kernel, loop, shift)}]")
    return mask if kernel.parity is None else f"{sites} % 2 == {kernel.parity} {_LOGIC[loop.language][0]} {mask}"


def _cuda_kernel(name, kernel, loop):
    ids = [f"(int)(blockIdx.{axis} * blockDim.{axis} + threadIdx.{axis})" for axis in "xyz"]
    guard, coordinates = _coordinates(kernel, ids, "cuda")
    head = f"int t = {ids[0]}; if ({guard})"
    if kernel.order == "grid-stride":
        head = f"for (int t = {ids[0]}; {guard}; t += gridDim.x * blockDim.x)"
    parameters = "".join(f"T* p{k}, " for k in range(kernel.arrays))
    body = "".join(f"int c{axis} = {each}; " for axis, each in enumerate(coordinates))
    body += f"T f = 0; int within = c0 - {kernel.box[0][0]}; {_FORCINGS['cuda'][kernel.forcing]} "
    body += f"if ({_condition(kernel, loop)}) {{ {'; '.join(_statements(kernel, loop))}; }}"
    signature = f'extern "C" __global__ void {name}({parameters}const T* table, T s, int step)'
    return f"typedef {C_TYPES[loop.dtype]} T;\n{signature} {{ {head} {{ {body} }} }}"


def _numba_kernel(name, kernel, loop):
    guard, coordinates = _coordinates(kernel, "xyz", "numba")
    head = f"if {guard}:"
    if kernel.order == "grid-stride":
        head = f"for t in range(x, {math.prod(_counts(kernel))}, cuda.gridsize(1)):"
    return "\n".join(
        [
            f"@cuda.jit\ndef {name}({''.join(f'p{k}, ' for k in range(kernel.arrays))}table, s, step):",
            f"    x, y, z = cuda.grid(3)\n    t = x\n    {head}",
            *(f"        c{axis} = {each}" for axis, each in enumerate(coordinates)),
            f"        f, within = T(0), c0 - {kernel.box[0][0]}\n        {_FORCINGS['numba'][kernel.forcing]}",
            f"        if {_condition(kernel, loop)}:",
            *(f"            {statement}" for statement in _statements(kernel, loop)),
        ]
    )
