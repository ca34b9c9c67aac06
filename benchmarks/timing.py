"""Clocks, and the bandwidth that sets the floor."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from kfuse.backends.cuda.driver import checked

Action = Callable[[], Any]
Timer = Callable[[], float]
"""Runs a batch of steps, and returns the seconds for each."""
BATCHES = 9
COPY_BYTES = 1 << 30


def call(function: Any, *arguments: Any) -> Any:
    return checked(function(*arguments), f"run {function.__name__}")


def gpu_timer(step: Action, stream: int, reset: Action, steps: int = 20) -> Timer:
    """The steps of a batch run back to back, so that host work overlaps the GPU's."""
    start, stop = (call(cu.cuEventCreate, 0) for _ in range(2))

    def batch() -> float:
        reset()
        step()  # keeps the GPU busy while the host queues the first timed step
        call(cu.cuEventRecord, start, stream)
        for _ in range(steps):
            step()
        call(cu.cuEventRecord, stop, stream)
        call(cu.cuEventSynchronize, stop)
        return call(cu.cuEventElapsedTime, start, stop) / 1e3 / steps

    return batch


def host_timer(step: Action, reset: Action, finish: Action = lambda: None, steps: int = 5) -> Timer:
    def batch() -> float:
        reset()
        step()
        finish()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        finish()
        return (time.perf_counter() - start) / steps

    return batch


def medians(timers: Sequence[Timer], batches: int = BATCHES) -> list[float]:
    """Return the median time of each. They take turns, since the speed of a shared machine drifts."""
    rounds = [[timer() for timer in timers] for _ in range(batches)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def gpu_bandwidth(stream: int) -> float:
    """Return the bytes read and written in a second by a 1 GiB device-to-device copy of random data."""
    source, target = (call(cu.cuMemAlloc, COPY_BYTES) for _ in range(2))
    call(cu.cuMemcpyHtoD, source, np.random.default_rng(0).random(COPY_BYTES // 8), COPY_BYTES)
    copy = gpu_timer(lambda: call(cu.cuMemcpyDtoDAsync, target, source, COPY_BYTES, stream), stream, lambda: None)
    (seconds,) = medians([copy])
    for buffer in (source, target):
        call(cu.cuMemFree, buffer)
    return 2 * COPY_BYTES / seconds


def cpu_bandwidth() -> float:
    """Return the same for a copy in host memory, on all cores."""
    source = np.random.default_rng(0).random(COPY_BYTES // 8)
    cores = len(os.sched_getaffinity(0))
    parts = np.array_split(np.zeros_like(source), cores), np.array_split(source, cores)
    with ThreadPoolExecutor(cores) as pool:
        (seconds,) = medians([host_timer(lambda: list(pool.map(np.copyto, *parts)), lambda: None, steps=1)])
    return 2 * COPY_BYTES / seconds
