"""A run's results as Markdown tables, for the terminal and for the manual. `tables.py RESULTS.json` prints them."""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from targets import LOOPS_OVER_THE_GRAPH, TITLES, Results, speedups_over, timed_loops, times_of, verdicts

Row = list[str]

HOST_ROWS = (  # what is timed, its case and figure, and the figure and the title of its peer
    ("A launch in a repeated region, with a new temporary", "block", "new", "raw_kernel", "a CuPy `RawKernel`"),
    ("The same with discarded temporaries", "block", "discarded", "raw_kernel", "a CuPy `RawKernel`"),
    ("A Numba launch in a repeated region", "caught", "inside", "numba", "Numba alone"),
    ("A Numba launch outside a region, once kfuse watches Numba", "caught", "outside", "numba", "Numba alone"),
    ("`graph.replay()` of one kernel", "replay", "plain", "bare", "a bare `cuLaunchKernel`"),
    ("The same with a new float", "replay", "new_float", "bare", "a bare `cuLaunchKernel`"),
    ("100,000 dependent launches that take their step number", "counter", "inside", "outside", "outside a region"),
    ("The same, the first time", "counter", "first", "outside", "outside a region"),
    ("300 steps of new sizes, compiling included", "sizes", "fused", "unfused", "unfused and compiled"),
    ("Planning and compiling 1,000 launches in no repeating order", "planning", "1000", "100", "100 launches"),
)


def number(value: float | None) -> str:
    """Return three significant digits, but every digit of the whole part."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def duration(seconds: float) -> str:
    return f"{number(1e6 * seconds)} µs" if seconds < 1e-3 else f"{number(seconds)} s"


def holds(condition: bool) -> str:
    return "yes" if condition else "**no**"


def steps(results: Results) -> Iterator[Row]:
    times = {title: found for contender, title in TITLES.items() if (found := times_of(results, contender))}
    yield ["Workload", "Launches", "Kernels", "Floor", *times]
    for name, each in results["steps"].items():
        ours, seconds = each["contenders"]["replay"], [each["floor"], *(column.get(name) for column in times.values())]
        yield [name, str(ours["launches"]), str(ours["kernels"]), *(number(one and 1e6 * one) for one in seconds)]


def recorded(results: Results) -> Iterator[Row]:
    yield ["Formula", "Launches", "Kernels", "Replay, µs", "Speed-up over CuPy", "Recording and first replay, s"]
    cupy = times_of(results, "cupy")
    for name, seconds in times_of(results, "recorded").items():
        ours, speedup = results["steps"][name]["contenders"]["recorded"], cupy[name] / seconds if name in cupy else None
        figures = 1e6 * seconds, speedup, ours["first_seconds"]
        yield [name, str(ours["launches"]), str(ours["kernels"]), *map(number, figures)]


def host(results: Results) -> Iterator[Row]:
    yield ["What", "kfuse", "Peer", "The peer's time"]
    for what, case, ours, theirs, peer in HOST_ROWS:
        if ours in (figures := results["host"].get(case, {})):
            yield [
                what,
                duration(figures[ours]),
                *([peer, duration(figures[theirs])] if theirs in figures else ["", ""]),
            ]


def first_result(results: Results) -> Iterator[Row]:
    yield ["Workload", "kfuse, cold", "kfuse, warm", "torch.compile, cold", "kfuse, running", "torch.compile, running"]
    in_process = [times_of(results, contender, "first_seconds") for contender in ("region", "torch.compile")]
    for name, each in results["first_result"].items():
        running = (times.get(name) for times in in_process)
        yield [name, *map(number, (each["cold"], each["warm"], each.get("torch.compile"), *running))]


def loops(results: Results) -> Iterator[Row]:
    yield ["Loop", "Launches", "Kernels", "Fusion off, s", "Fusion on, s", "Speed-up", "Trials", "Worst trial"]
    for name, each in timed_loops(results).items():
        times = map(number, (each["off"], each["on"], each["off"] / each["on"]))
        worst = number(min(off / on for off, on in each["trials"]))
        yield [name, f"{each['launches']:,}", f"{each['kernels']:,}", *times, str(len(each["trials"])), worst]


def time_loops(results: Results) -> Iterator[Row]:
    times = {title: found for each, title in TITLES.items() if (found := times_of(results, each, part="time_loops"))}
    speedups = speedups_over(results, "graph", part="time_loops")
    yield ["Loop", "Steps", "Launches", "Kernels", "Depth", *times, "Speed-up over the graph", "Target", "Same bits"]
    for name, each in results.get("time_loops", {}).items():
        if ours := each["contenders"].get("replay"):
            counts = (f"{count:,}" for count in (each["steps"], ours["launches"], ours["kernels"], ours["depth"]))
            micros = (number(1e6 * column[name]) if name in column else "" for column in times.values())
            target = str(LOOPS_OVER_THE_GRAPH.get(name, "")) if name in speedups else ""
            yield [name, *counts, *micros, number(speedups.get(name)), target, holds(each["same_bits"])]


def loop_planning(results: Results) -> Iterator[Row]:
    yield ["Loop", "Recorded", "In a region"]
    for name, each in results.get("loop_planning", {}).items():
        yield [name, *(number(each["seconds"].get(way)) for way in ("replay", "region"))]


def targets(results: Results) -> Iterator[Row]:
    yield ["Target", "Measured", "Bound", "Holds"]
    for each in verdicts(results):
        bound = f"{'≤' if each.is_upper else '≥'} {each.bound:.3g}"
        yield [each.what, f"{each.ratio:#.4g}", bound, holds(each.holds)]


TABLES = {
    "A step, in µs": steps,
    "Recorded CuPy code": recorded,
    "Host cost": host,
    "First result, in s": first_result,
    "A long loop in one region, from empty caches": loops,
    "A step of a time loop, in µs": time_loops,
    "Planning a time loop with empty caches, in s": loop_planning,
    "Targets": targets,
}


def markdown(rows: Iterable[Row]) -> str:
    """Return a table whose first column is aligned left and the others right, or nothing if it has only a heading."""
    heading, *body = rows
    first, *widths = (max(3, *map(len, column)) for column in zip(heading, *body, strict=True))
    rule = ["-" * first, *(":".rjust(width, "-") for width in widths)]
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in (heading, rule, *body))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if body else ""


def faults(results: Results) -> list[str]:
    parts = ("steps", "first_result", "loops", "time_loops", "loop_planning")
    checked = [pair for part in parts for pair in results.get(part, {}).items()]
    return [f"WRONG: {name}: {fault}" for name, each in checked for fault in each["faults"]]


def as_text(results: Results) -> str:
    hardware = f"{results['hardware']}; host cores: {results['cores']}"
    if results["steps"]:
        hardware += f"; copies {results['bytes_per_second'] / 1e9:,.0f} GB/s; size {results['size']:,}"
    parts = [f"{title}\n\n{table}" for title, rows in TABLES.items() if (table := markdown(rows(results)))]
    return "\n\n".join([hardware, *parts, *faults(results)])


if __name__ == "__main__":
    print(as_text(json.loads(Path(sys.argv[1]).read_text())))
