"""Measures what kfuse costs on the host: launches, replays, planning, and integers that keep changing.

Each case runs in a process of its own, so that it starts with empty caches. As a script, this is that process:
`host.py CASE DEVICE` prints the figures of one case as JSON. Times are in seconds.
"""

import contextlib
import ctypes
import functools
import itertools
import json
import os
import resource
import subprocess
import sys
import threading
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from cuda.bindings import driver as cu

import kfuse
from contenders import Bench, Launches, installed
from timing import call, host_timer, medians
from workloads import GPU_SIZE, KERNELS, WORKLOADS

Figures = dict[str, float]

SMALL = 1024
SWEEP = """extern "C" __global__ void sweep(float* rows, int row, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) rows[(row + 1) * n + i] = 0.5f * rows[row * n + (i + 1) % n] + 1;
}"""


def seconds(queue: kfuse.Queue, action: Callable[[], object]) -> float:
    queue.wait()
    start = time.perf_counter()
    action()
    queue.wait()
    return time.perf_counter() - start


def in_turns(queue: kfuse.Queue, *contenders: Callable[[], object], steps: int = 200) -> list[float]:
    return medians([host_timer(step, lambda: None, queue.wait, steps) for step in contenders], batches=31)


class Chain:
    """The chain workload as a user would write it, with a new temporary for each step."""

    def __init__(self, queue: kfuse.Queue, size: int) -> None:
        self.queue, program = queue, kfuse.Program.from_file(KERNELS / "chain.cu")
        self.kernels = [program[name] for name in ("scale", "add", "clip", "mul")]
        self.x, self.y, self.z = (queue.array(np.ones(size, np.float32)) for _ in range(3))

    def launch(self, n: int, factor: float, t: kfuse.Array) -> None:
        (scale, add, clip, mul), launch, blocks = self.kernels, self.queue.launch, -(-n // 256)
        launch(scale, blocks, 256, self.x, factor, t, n)
        launch(add, blocks, 256, t, self.y, t, n)
        launch(clip, blocks, 256, t, -2.0, 2.0, t, n)
        launch(mul, blocks, 256, t, t, t, n)
        launch(scale, blocks, 256, t, 0.25, t, n)
        launch(add, blocks, 256, t, self.x, self.z, n)

    def step(self, n: int, factor: float = 1.5, fuse: bool = True) -> None:
        with self.queue.fusion(fuse):
            self.launch(n, factor, self.queue.empty(n, np.float32))


def block(queue: kfuse.Queue) -> Figures:
    """A launch in a repeated region, with temporaries that are discarded or with a new one, and by a `RawKernel`."""
    bench = Bench("chain", WORKLOADS["chain"](np.random.default_rng(0), SMALL), queue, None)
    launches, chain = Launches(bench), Chain(queue, SMALL)
    contenders = [lambda: launches.step(True), lambda: chain.step(SMALL)]
    if queue.device.startswith("cuda") and installed("cupy"):
        import cupy

        scale, x = cupy.RawKernel((KERNELS / "chain.cu").read_text(), "scale"), cupy.ones(SMALL, np.float32)
        contenders.append(lambda: [scale((4,), (256,), (x, np.float32(1), x, np.int32(SMALL))) for _ in launches.calls])
    times = (each / len(launches.calls) for each in in_turns(queue, *contenders))
    return dict(zip(("discarded", "new", "raw_kernel"), times, strict=False))


def replay(queue: kfuse.Queue) -> Figures:
    """A replay of one kernel, one with a new float, and a bare `cuLaunchKernel`."""
    chain = Chain(queue, SMALL)
    with queue.record() as graph:
        chain.launch(SMALL, kfuse.Param("factor", 1.5), queue.empty(SMALL, np.float32))
    factors = itertools.count(0.5)
    contenders = [graph.replay, lambda: graph.replay(factor=next(factors))]
    if queue.device.startswith("cuda"):
        ptx = b".version 8.0\n.target sm_75\n.address_size 64\n.entry idle(.param .b64 unused) { ret; }\0"
        idle = call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, ptx), b"idle")
        packed, size, stream = ctypes.c_size_t(), ctypes.c_size_t(8), cu.CUstream(0)
        extra = (ctypes.c_size_t * 5)(1, ctypes.addressof(packed), 2, ctypes.addressof(size), 0)
        address = ctypes.addressof(extra)
        contenders.append(lambda: cu.cuLaunchKernel(idle, 1, 1, 1, 256, 1, 1, 0, stream, 0, address))
    return dict(zip(("plain", "new_float", "bare"), in_turns(queue, *contenders), strict=False))


def caught(queue: kfuse.Queue) -> Figures:
    """Numba's own spelling, on its own arrays. Its launch is timed before kfuse has hooked into it, and after."""
    if not installed("numba"):
        return {}
    from numba import cuda

    @cuda.jit
    def axpy(x, a, y, out):
        i = cuda.grid(1)
        if i < out.size:
            out[i] = a * x[i] + y[i]

    def launches() -> None:
        axpy[128, 256](x, factor, y, t)
        axpy[128, 256](t, factor, y, t)
        axpy[128, 256](t, factor, x, t)
        axpy[128, 256](t, factor, t, t)
        axpy[128, 256](x, factor, t, t)
        axpy[128, 256](t, factor, y, z)

    def in_region() -> None:
        with queue.fusion():
            launches()

    on_gpu, factor = queue.device.startswith("cuda"), np.float32(0.5)
    x, y, z, t = map(cuda.to_device if on_gpu else queue.array, np.ones((4, SMALL), np.float32))
    if not on_gpu:
        return {"inside": in_turns(queue, in_region)[0] / 6}
    vars(np).setdefault("row_stack", np.vstack)  # Numba asks NumPy 2.5 for it
    unhooked = in_turns(queue, launches, steps=30)[0] / 6
    inside, outside = (each / 6 for each in in_turns(queue, in_region, launches, steps=100))
    return {"inside": inside, "outside": outside, "numba": unhooked}


def irregular_region(queue: kfuse.Queue) -> Callable[[int], None]:
    """Return what makes that many launches in no repeating order, of which no two are the same."""

    def plan(count: int) -> None:
        rng, arrays = np.random.default_rng(count), [queue.zeros(SMALL, np.float32) for _ in range(count + 2)]
        with queue.fusion():
            for k in range(count):
                if rng.random() < 0.3:
                    queue.launch(sweep, 2, 256, arrays[k + 1], 0, SMALL // 2)
                else:
                    queue.launch(add, 4, 256, arrays[k + 1], arrays[k], arrays[k + 2], SMALL)

    sweep, add = kfuse.Program.from_cuda(SWEEP)["sweep"], kfuse.Program.from_file(KERNELS / "chain.cu")["add"]
    plan(40)  # starts the compilers
    return plan


def planning(queue: kfuse.Queue) -> Figures:
    plan = irregular_region(queue)
    return {str(count): seconds(queue, functools.partial(plan, count)) for count in (100, 1000)}


def planning_memory(queue: kfuse.Queue) -> Figures:
    """The most bytes that Python holds for the planning, and the most by which the workers grow."""
    plan, peaks = irregular_region(queue), {}
    at_rest = workers_memory()  # for both counts, since the second reuses the memory that the first has freed
    for count in (100, 1000):
        tracemalloc.start()
        in_workers = peak_of(workers_memory, functools.partial(plan, count))
        peaks[str(count)] = tracemalloc.get_traced_memory()[1] + max(in_workers - at_rest, 0)
        tracemalloc.stop()
    return peaks


def workers_memory() -> int:
    """Return the resident bytes of this process's children."""
    import psutil

    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += child.memory_info().rss
    return total


def peak_of(gauge: Callable[[], int], action: Callable[[], object]) -> int:
    """Return the highest of the readings that are taken while an action runs, and at its end."""
    done = threading.Event()

    def watch() -> int:
        peak = 0
        while not done.wait(0.02):
            peak = max(peak, gauge())
        return max(peak, gauge())

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            action()
        finally:
            done.set()
        return watching.result()


def compiles(queue: kfuse.Queue) -> Figures:
    """How many kernels 1,000 steps of chain with new floats compile, and how many fdtd's 600 launches do."""
    chain = Chain(queue, SMALL)
    for step in range(1000):
        chain.step(SMALL, 1 + step / 1000)
    of_chain = kfuse.stats().compiles
    fdtd = Launches(Bench("fdtd", WORKLOADS["fdtd"](np.random.default_rng(0), GPU_SIZE), queue, None))
    before = kfuse.stats().compiles
    fdtd.step(True)
    return {"chain": of_chain, "fdtd": kfuse.stats().compiles - before}


def sizes(queue: kfuse.Queue) -> Figures:
    """300 steps of new sizes. The fused run is first, so that it pays for every compile."""

    def run(fuse: bool) -> float:
        chain = Chain(queue, 200_000)
        return seconds(queue, lambda: [chain.step(10_000 + 611 * step, fuse=fuse) for step in range(300)])

    return {"fused": run(True), "unfused": run(False)}


def counter(queue: kfuse.Queue) -> Figures:
    """100,000 dependent launches that take their step number, and the KiB that 300,000 more take."""
    steps, width = 100_000, 32
    sweep, rows = kfuse.Program.from_cuda(SWEEP)["sweep"], queue.zeros((steps + 1, width), np.float32)

    def loop() -> None:
        for step in range(steps):
            queue.launch(sweep, 1, width, rows, step, width)

    def in_region() -> None:
        with queue.fusion():
            loop()

    def memory() -> tuple[int, int]:
        free = call(lambda: cu.cuMemGetInfo()[:2]) if queue.device.startswith("cuda") else 0
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, -free // 1024

    queue.launch(sweep, 1, width, rows, 0, width)
    outside, first, before = min(seconds(queue, loop) for _ in range(3)), seconds(queue, in_region), memory()
    inside = min(seconds(queue, in_region) for _ in range(3))
    host, device = (after - start for after, start in zip(memory(), before, strict=True))
    return {"outside": outside, "first": first, "inside": inside, "host_kib": host, "device_kib": device}


TIMED_CASES = {case.__name__: case for case in (block, replay, caught, planning, compiles, sizes, counter)}
CASES = TIMED_CASES | {"planning_memory": planning_memory}


def in_new_process(case: str, device: str) -> Figures:
    return json.loads(subprocess.check_output([sys.executable, __file__, case, device]))


if __name__ == "__main__":
    os.environ["KFUSE_CACHE_MB"] = "0"  # the cases count compiles and time planning
    case, device = sys.argv[1:]
    print(json.dumps(CASES[case](kfuse.Queue(device))))
