"""Runs the whole benchmark: kfuse beside each installed peer, with every result checked.

It prints tables and which targets hold, and writes results.json and chart.svg. It fails if a result is wrong.
"""

import argparse
import gc
import importlib.metadata
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

import first_result
import host
import kfuse
import long_loops
import merge
import steps
import tables
from contenders import PEERS, Bench, installed
from kfuse.backends.registry import find_device
from loop_cases import CASES
from time_loops import LOOPS, TIMED_LOOPS
from timing import call, cpu_bandwidth, gpu_bandwidth
from workloads import CPU_SIZE, GPU_SIZE, WORKLOADS

PARTS = ("steps", "host", "first_result", "loops", "time_loops")
PACKAGES = ("llvmlite", "islpy", "numpy", "cuda-bindings", "torch", "jax", "cupy-cuda13x", "numba", "numba-cuda")


def versions() -> dict[str, str]:
    found = {each.name.replace("_", "-").lower(): each.version for each in importlib.metadata.distributions()}
    return {name: found[name] for name in PACKAGES if name in found}


def new_stream(device: str) -> int | None:
    return int(call(cu.cuStreamCreate, 0)) if device.startswith("cuda") else None


def bench_for(name: str, options: argparse.Namespace, stream: int | None) -> Bench:
    print(f"timing {name}", file=sys.stderr)
    workload = (WORKLOADS | TIMED_LOOPS)[name](np.random.default_rng(options.size), options.size)
    return Bench(name, workload, kfuse.Queue(options.device, stream=stream), stream)


def time_steps(options: argparse.Namespace, results: dict[str, Any]) -> None:
    stream = new_stream(options.device)
    results["bytes_per_second"] = bandwidth = cpu_bandwidth() if stream is None else gpu_bandwidth(stream)
    for name in options.names:
        results["steps"][name] = steps.measure(bench_for(name, options, stream), options.peers, bandwidth)


def time_loop_steps(options: argparse.Namespace, results: dict[str, Any]) -> None:
    stream = new_stream(options.device)
    for name in options.time_loops:
        gc.collect()  # frees the gigabytes of the one before, which could leave this one's tiles without scratch
        results["time_loops"][name] = steps.measure_loop(bench_for(name, options, stream), options.peers)


def time_all(options: argparse.Namespace, results: dict[str, Any]) -> None:
    if "host" in options.parts:
        for case in host.TIMED_CASES:
            print(f"timing the host: {case}", file=sys.stderr)
            results["host"][case] = host.in_new_process(case, options.device)
    with ThreadPoolExecutor(1) as pool:  # counting memory is slow, and first results are timed side by side anyway
        memory = "host" in options.parts and pool.submit(host.in_new_process, "planning_memory", options.device)
        if "first_result" in options.parts:
            print("timing first results", file=sys.stderr)
            with_torch = "torch.compile" in options.peers and installed("torch")
            results["first_result"] = first_result.measure(options.names, options.device, with_torch=with_torch)
        if memory:
            results["host"]["planning_memory"] = memory.result()
    if "loops" in options.parts:
        settings = long_loops.Settings(options.device, options.size, options.loop_seconds, options.loop_trials)
        results["loops"].update(long_loops.measure(options.cases, settings))
    if "time_loops" in options.parts and (planned := [name for name in options.time_loops if name in LOOPS]):
        print("timing the planning of time loops", file=sys.stderr)
        results["loop_planning"] = first_result.measure_planning(planned, options.device, options.size)
    if "steps" in options.parts:  # these two last, since the peers' threads and memory stay in this process
        time_steps(options, results)
    if "time_loops" in options.parts:
        time_loop_steps(options, results)


def save(results: dict[str, Any], folder: Path, merge_into: Path | None) -> None:
    own = folder / "results.json"
    if not (merge_into and merge_into.resolve() == own.resolve()):
        merge.write(results, own)
    if merge_into:
        merge.write(merge.merged(merge_into, results), merge_into)
    print(tables.as_text(results))
    if results["steps"] and installed("matplotlib"):
        import chart

        chart.draw(results, folder / "chart.svg")
    elif results["steps"]:
        print("There is no chart, since matplotlib is not installed.", file=sys.stderr)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    only_loops = ", ".join(name for name in CASES if name not in WORKLOADS)
    choices = f"any of {', '.join(WORKLOADS)}; for the part loops also {only_loops}; "
    choices += f"for the part time_loops {', '.join(TIMED_LOOPS)}; by default all"
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=choices)
    parser.add_argument("--device", help="by default the GPU, or else the CPU")
    parser.add_argument("--size", type=int, help="about how many elements an array has")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--loop-seconds", type=float, default=2, help="a long loop's time unfused; by default 2")
    parser.add_argument("--loop-trials", type=int, default=3, help="of a long loop that the host bounds; by default 3")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="by default %(default)s")
    parser.add_argument("--merge", type=Path, metavar="RESULTS.json", help="a saved run to add this one's rows to")
    options = parser.parse_args()
    if unknown := set(options.names) - {*CASES, *TIMED_LOOPS}:
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if not (options.loop_seconds > 0 and options.loop_trials > 0):
        parser.error("--loop-seconds and --loop-trials must be positive")
    chosen = dict.fromkeys(options.names or [*CASES, *TIMED_LOOPS])
    options.cases = [name for name in chosen if name in CASES]
    options.names = [name for name in chosen if name in WORKLOADS]
    options.time_loops = [name for name in chosen if name in TIMED_LOOPS]
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {options.out}: {error.strerror}")
    return options


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        os.environ |= first_result.caches_in(caches)
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        try:
            device = find_device(options.device)
        except kfuse.Error as error:
            sys.exit(str(error))
        options.device = device.name
        options.size = options.size or (GPU_SIZE if device.name.startswith("cuda") else CPU_SIZE)
        results = {"device": device.name, "hardware": device.description, "cores": len(os.sched_getaffinity(0))}
        results |= {"size": options.size, "versions": versions(), **{part: {} for part in PARTS}}
        try:
            if options.merge:
                merge.merged(options.merge, results)  # refuses before the run, and not after it
        except merge.MergeError as error:
            sys.exit(str(error))
        try:
            time_all(options, results)
        finally:  # an interrupted run keeps what it has measured
            save(results, options.out, options.merge)
    sys.exit(any(tables.faults(results)))


if __name__ == "__main__":
    main()
