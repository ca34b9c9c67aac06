"""The speed targets. Most are ratios within one run, and each is judged only if the run measured it."""

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

Results = dict[str, Any]

OVER_THE_FLOOR = {
    "chain": 1.02,
    "adam": 1.02,
    "options": 1.15,
    "particles": 1.07,
    "cg": 1.06,
    "layernorm": 1.05,
    "lbm": 1.35,
}
FASTER_THAN = {"harris": ("torch.compile", 1.25), "fdtd": ("graph", 2.7), "tensors": ("graph", 15)}
MEAN_FASTER_THAN = {"graph": 4.6, "torch.compile": 1.5}
LOOPS_OVER_THE_GRAPH = {
    "heat2d": 5.5,
    "heat3d": 1.55,
    "yee": 9.5,
    "grayscott": 6.5,
    "shallow": 3,
    "solver": 1.6,
    "heat2d_small": 3,
    "yee_small": 6.5,
    "solver_small": 2.3,
}
MEAN_OF_LOOPS = 3.6
KEPT_WHEN_UNALIGNED = 2 / 3
SECONDS_TO_PLAN_A_LOOP = 5
TITLES = {
    "replay": "kfuse",
    "region": "kfuse, in a region",
    "unfused": "Unfused",
    "graph": "CUDA graph",
    "torch.compile": "torch.compile",
    "xla": "XLA",
    "numpy": "NumPy",
    "cupy": "CuPy",
    "cupy.fuse": "cupy.fuse",
    "numba": "Numba, fused by hand",
    "numba.cuda": "Numba",
}
"""The contenders that tables and charts compare, in their order."""


class Verdict(NamedTuple):
    what: str
    ratio: float
    bound: float
    is_upper: bool = True

    @property
    def holds(self) -> bool:
        return self.ratio <= self.bound if self.is_upper else self.ratio >= self.bound


def times_of(results: Results, contender: str, figure: str = "seconds", part: str = "steps") -> dict[str, float]:
    """Return the time of a step, or another figure, for each workload that the contender ran."""
    ran = {name: each["contenders"].get(contender) for name, each in results.get(part, {}).items()}
    return {name: figures[figure] for name, figures in ran.items() if figures and figure in figures}


def speedups_over(results: Results, peer: str, ours: str = "replay", part: str = "steps") -> dict[str, float]:
    own = times_of(results, ours, part=part)
    return {name: seconds / own[name] for name, seconds in times_of(results, peer, part=part).items()}


def timed_loops(results: Results) -> dict[str, Results]:
    return {name: each for name, each in results.get("loops", {}).items() if "on" in each}


def verdicts(results: Results) -> list[Verdict]:
    if results["device"].startswith("cuda"):
        found = [*_on_a_gpu(results), *_host_cost(results["host"]), *_first_results(results), *_long_loops(results)]
        return [*found, *_time_loops(results)]
    return list(_on_a_cpu(results)) if results["device"] == "cpu" else []


def _on_a_gpu(results: Results) -> Iterator[Verdict]:
    for name, seconds in times_of(results, "replay").items():
        if name in OVER_THE_FLOOR:
            yield Verdict(
                f"{name}: time over the floor", seconds / results["steps"][name]["floor"], OVER_THE_FLOOR[name]
            )
    for name, (peer, bound) in FASTER_THAN.items():
        if speedup := speedups_over(results, peer).get(name):
            yield Verdict(f"{name}: speed-up over {TITLES[peer]}", speedup, bound, is_upper=False)
    for peer, bound in MEAN_FASTER_THAN.items():
        if speedups := speedups_over(results, peer):
            what = f"Speed-up over {TITLES[peer]}, geometric mean of {len(speedups)}"
            yield Verdict(what, statistics.geometric_mean(speedups.values()), bound, is_upper=False)


def _host_cost(host: Results) -> Iterator[Verdict]:
    if "raw_kernel" in (block := host.get("block", {})):
        slower = max(block["discarded"], block["new"])
        yield Verdict("A launch in a repeated region, over a `RawKernel`'s", slower / block["raw_kernel"], 0.75)
    if replay := host.get("replay"):
        yield Verdict("A replay, over a bare launch", replay["plain"] / replay["bare"], 2)
    for case, what in (("planning", "time"), ("planning_memory", "memory")):
        if figures := host.get(case):
            yield Verdict(f"Planning ten times as many launches: {what}", figures["1000"] / figures["100"], 12)
    if planning := host.get("planning"):
        yield Verdict("Planning 1,000 launches that never repeat, in s", planning["1000"], 5)


def _first_results(results: Results) -> Iterator[Verdict]:
    first = results["first_result"]
    ours, torch = (times_of(results, each, "first_seconds") for each in ("region", "torch.compile"))
    cold = {name: each["cold"] / each["torch.compile"] for name, each in first.items() if "torch.compile" in each}
    yield from _worst("First result in a new process, over torch.compile's", cold, 0.5)
    yield from _worst("The same in a running process", {name: ours[name] / each for name, each in torch.items()}, 0.5)
    warm = {name: each["warm"] / each["cold"] for name, each in first.items()}
    yield from _worst("First result with a warm cache, over the cold one", warm, 0.1)


def _long_loops(results: Results) -> Iterator[Verdict]:
    for name, each in timed_loops(results).items():
        yield Verdict(f"{name}: a long loop's speed-up over fusion off", each["off"] / each["on"], 0.95, is_upper=False)


def _time_loops(results: Results) -> Iterator[Verdict]:
    speedups = speedups_over(results, "graph", part="time_loops")
    judged = {name: speedups[name] for name in LOOPS_OVER_THE_GRAPH if name in speedups}
    for name, speedup in judged.items():
        yield Verdict(f"{name}: speed-up over CUDA graph", speedup, LOOPS_OVER_THE_GRAPH[name], is_upper=False)
    if len(judged) == len(LOOPS_OVER_THE_GRAPH):  # their targets differ too much for the bound to suit a part of them
        what = f"Time loops over CUDA graph, geometric mean of {len(judged)}"
        yield Verdict(what, statistics.geometric_mean(judged.values()), MEAN_OF_LOOPS, is_upper=False)
    for name, speedup in judged.items():
        if unaligned := speedups.get(f"{name}_unaligned"):
            what = f"{name}: share of its speed-up that unaligned rows keep"
            yield Verdict(what, unaligned / speedup, KEPT_WHEN_UNALIGNED, is_upper=False)
    planned = results.get("loop_planning", {})
    seconds = {name: max(each["seconds"].values()) for name, each in planned.items() if each["seconds"]}
    yield from _worst("Planning a time loop, in s", seconds, SECONDS_TO_PLAN_A_LOOP)


def _on_a_cpu(results: Results) -> Iterator[Verdict]:
    for name, speedup in speedups_over(results, "numba", "region").items():
        yield Verdict(f"{name}: time over Numba's, fused by hand", 1 / speedup, 1.25)
    fused = {name: 1 / speedup for name, speedup in speedups_over(results, "unfused", "region").items()}
    yield from _worst("Fused time over unfused", fused, 1)


def _worst(what: str, ratios: dict[str, float], bound: float) -> Iterator[Verdict]:
    if ratios:
        name = max(ratios, key=ratios.__getitem__)
        yield Verdict(f"{what}, at worst ({name})", ratios[name], bound)
