"""Times a long loop inside one `kfuse.fuse()`, planning and compiling included, and the same loop with fusion off.

Each trial is a new process with empty caches, which times fusion off and then on. Trials get ready side by side, and
then run one at a time while the others sleep. The host's speed drifts, so a case that it bounds has several.

As a script, this is that process: `long_loops.py CASE DEVICE SIZE SECONDS` prints a line when it is ready, reads the
number of steps, or 0 to find how many take that long, and prints its figures as JSON.
"""

import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import kfuse
from first_result import caches_in
from loop_cases import CASES, Loop

Figures = dict[str, Any]


class Settings(NamedTuple):
    device: str
    size: int
    seconds: float
    """How long a loop should take with fusion off."""
    trials: int
    """Of a case that the host bounds."""


def timed(loop: Loop, queue: kfuse.Queue, steps: int, *, fuse: bool) -> tuple[float, int]:
    """Return the seconds, and how many kernels ran."""
    run = loop.start(steps)
    gc.collect()  # or one side would pay for the garbage of the other
    queue.wait()
    before, start = kfuse.stats().device_launches, time.perf_counter()
    with kfuse.fuse(fuse):
        run()
    queue.wait()
    return time.perf_counter() - start, kfuse.stats().device_launches - before


def calibrated(loop: Loop, queue: kfuse.Queue, seconds: float) -> int:
    """Return how many steps take about that long with fusion off."""
    steps = 2
    while (taken := timed(loop, queue, steps, fuse=False)[0]) < seconds / 10:
        steps = max(2 * steps, round(steps * seconds / 8 / taken))
    return max(2, round(steps * seconds / taken))


def trial(loop: Loop, queue: kfuse.Queue, steps: int, seconds: float) -> Figures:
    loop.load(queue)
    loop.start(1)()  # compiles the kernels as written
    steps = steps or calibrated(loop, queue, seconds)
    (off, launches), plain = timed(loop, queue, steps, fuse=False), loop.results()
    (on, kernels), fused = timed(loop, queue, steps, fuse=True), loop.results()  # last, as its planner may run on
    faults = [f"fusion changes {name}" for name in sorted(plain) if plain[name].tobytes() != fused[name].tobytes()]
    return {"steps": steps, "launches": launches, "kernels": kernels, "off": off, "on": on, "faults": faults}


@contextmanager
def started(name: str, settings: Settings) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, __file__, name, settings.device, str(settings.size), str(settings.seconds)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=os.environ | caches_in(folder), text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()


def take_turn(process: subprocess.Popen[str], steps: int) -> Figures:
    with suppress(json.JSONDecodeError):
        return json.loads(process.communicate(f"{steps}\n")[0])
    return {"faults": [f"its process ended with status {process.returncode}"]}


def summary(trials: list[Figures]) -> Figures:
    """Return the medians, and each trial's times to show their spread. A case whose process failed has only faults."""
    faults = {"faults": sorted({fault for each in trials for fault in each["faults"]})}
    if not all("steps" in each for each in trials):
        return faults
    figures = ("steps", "launches", "kernels", "off", "on")
    medians = {figure: statistics.median_low(each[figure] for each in trials) for figure in figures}
    return medians | {"trials": [[each["off"], each["on"]] for each in trials]} | faults


def measure(names: list[str], settings: Settings) -> Iterator[tuple[str, Figures]]:
    """Yield the figures of each case, and again whenever another trial changes them."""
    turns = [name for name in names for _ in range(settings.trials if CASES[name].is_bound_by_host else 1)]
    done: dict[str, list[Figures]] = {name: [] for name in names}
    at_once = len(os.sched_getaffinity(0))
    for first in range(0, len(turns), at_once):
        with ExitStack() as stack:
            group = [(name, stack.enter_context(started(name, settings))) for name in turns[first : first + at_once]]
            for _, process in group:
                process.stdout.readline()
            for name, process in group:
                print(f"timing a long loop: {name}", file=sys.stderr)
                done[name].append(take_turn(process, done[name][0].get("steps", 0) if done[name] else 0))
                yield name, summary(done[name])


def main(name: str, device: str, size: str, seconds: str) -> None:
    os.environ["KFUSE_DEVICE"] = device
    with kfuse.fuse(False) as region:
        queue = region.queue
    loop = CASES[name].make(int(size))
    print("ready", flush=True)
    print(json.dumps(trial(loop, queue, int(input()), float(seconds))), flush=True)
    os._exit(0)  # a normal exit leaves the planner at work, beside the next trial


if __name__ == "__main__":
    main(*sys.argv[1:])
