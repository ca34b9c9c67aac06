"""Runs a random idiom with fusion off and on."""

import textwrap

import numpy as np

import kfuse
from fuzz.idiom_parts import Struct
from fuzz.running import assert_no_internal_error


def check_idiom(queue, idiom):
    """Return the report of the last fused run. Each must leave the same bits."""
    program = kfuse.Program.from_cuda(idiom.source)
    (plain, _), (fused, report) = (_run(queue, idiom, program, fuse) for fuse in (False, True))
    for (run, name), data in plain.items():
        assert data == fused[run, name], f"{name} changes with fusion in the idiom of seed {idiom.seed}"
    assert_no_internal_error(report)
    return report


def is_fused(idiom, report):
    """Whether the launches became half as many kernels, rounded up, or fewer."""
    return len(report.kernels) <= (len(idiom.launches) + 1) // 2


def idiom_features(idiom, report):
    outcome = "fused" if is_fused(idiom, report) else next((each.reason.name for each in report.refusals), "apart")
    return idiom.features | {(idiom.name, outcome)}


def idiom_as_test(idiom):
    """Return the text of a test file that runs one idiom."""
    about = "\n".join([f"{idiom.name}, run as {idiom.run}", idiom.source, *map(str, idiom.launches[:6])])
    return (
        "from fuzz.idioms import draw_idiom\nfrom fuzz.running_idioms import check_idiom\n\n"
        + textwrap.indent(f"{about}\n", "# ")
        + f"\n\ndef test_found_idiom(queue):\n    check_idiom(queue, draw_idiom({idiom.seed}))\n"
    )


def _run(queue, idiom, program, fuse):
    rng, seen = np.random.default_rng(idiom.seed), {}
    for run in range(2 if idiom.run == "two regions" else 1):
        arrays = {name: queue.array(rng.integers(0, 2**32, size, np.uint32)) for name, size in idiom.sizes.items()}
        is_graph = idiom.run == "graph"
        with (queue.record if is_graph else queue.fusion)(fuse) as region:
            for kernel, grid, block, arguments in idiom.launches:
                queue.launch(program[kernel], grid, block, *(_argument(each, arrays) for each in arguments))
            queue.discard(*map(arrays.get, idiom.dead))
        if is_graph:
            graph = region
            with queue.fusion(fuse) as region:
                graph.replay()
        seen |= {(run, name): each.numpy().tobytes() for name, each in arrays.items() if name not in idiom.dead}
    return seen, region.report


def _argument(given, arrays):
    if isinstance(given, Struct):
        return tuple(_argument(each, arrays) for each in given)
    return arrays[given[0]][given[1] :] if isinstance(given, tuple) else arrays.get(given, given)
