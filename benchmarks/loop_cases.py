"""The loops that `long_loops.py` times. Making one fills host arrays, which is slow, and `load` uses the device."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

import kfuse
from check import exact_outputs, kernels_of
from contenders import Bench, Launches
from timing import Action
from workloads import KERNELS, WORKLOADS, normal

TINY = 1 << 16
"""A GPU is done with this many elements before the host has made the next launch."""
BLOCK = 256


class Loop(Protocol):
    def load(self, queue: kfuse.Queue) -> None:
        """Make the arrays on the device."""

    def start(self, steps: int) -> Action:
        """Put the arrays in their first state, and return what makes the launches of that many steps."""

    def results(self) -> dict[str, np.ndarray]:
        """Return the arrays whose bits fusion must keep."""


class Pipeline:
    """A workload, again and again."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.workload = name, WORKLOADS[name](np.random.default_rng(size), size)
        kernels_of(self.workload.file)

    def load(self, queue: kfuse.Queue) -> None:
        self.launches = Launches(Bench(self.name, self.workload, queue, None))

    def start(self, steps: int) -> Action:
        def run() -> None:
            for _ in range(steps):
                self.launches.launch_all()

        self.launches.reset()
        return run

    def results(self) -> dict[str, np.ndarray]:
        results = self.launches.results()
        return {name: results[name] for name in exact_outputs(self.workload)}


class ChangingSizes:
    """The chain's kernels with a new size and grid at every step. Each step adds to `x`, so that all of them show."""

    def __init__(self, size: int) -> None:
        rng, self.size = np.random.default_rng(size), size
        self.data, self.program = (normal(rng, size), normal(rng, size)), kernels_of(KERNELS / "chain.cu")

    def load(self, queue: kfuse.Queue) -> None:
        self.queue, (self.initial, self.y) = queue, map(queue.array, self.data)
        self.x, self.t = queue.empty_like(self.initial), queue.empty_like(self.initial)

    def start(self, steps: int) -> Action:
        queue, launch, x, y, t = self.queue, self.queue.launch, self.x, self.y, self.t
        scale, add, clip, mul = (self.program[name] for name in ("scale", "add", "clip", "mul"))
        span = max(self.size * 3 // 4, 1)
        stride = span * 5 // 13 | 1  # sizes jump about, and any few steps have the same mean
        while np.gcd(stride, span) > 1:
            stride += 2
        sizes = [self.size - step * stride % span for step in range(steps)]

        def run() -> None:
            for n in sizes:
                blocks = -(-n // BLOCK)
                launch(scale, blocks, BLOCK, x, 1.5, t, n)
                launch(add, blocks, BLOCK, t, y, t, n)
                launch(clip, blocks, BLOCK, t, -2.0, 2.0, t, n)
                launch(mul, blocks, BLOCK, t, t, t, n)
                launch(scale, blocks, BLOCK, t, 0.25, t, n)
                launch(add, blocks, BLOCK, t, x, x, n)
                queue.discard(t)

        queue.copy(x, self.initial)
        return run

    def results(self) -> dict[str, np.ndarray]:
        return {"x": self.x.numpy()}


class RandomLaunches:
    """A few kernels on random pairs of arrays, in an order that never repeats. A step may end in a read."""

    ARRAYS, LAUNCHES_IN_A_STEP = 6, 36

    def __init__(self, size: int, *, reads: bool = False) -> None:
        self.size, self.reads = size, reads
        self.data = np.random.default_rng(size).integers(0, 1 << 32, (self.ARRAYS, size), np.uint32)
        self.kernels = list(kernels_of(KERNELS / "mixing.cu").kernels.values())

    def load(self, queue: kfuse.Queue) -> None:
        self.queue, self.initial = queue, list(map(queue.array, self.data))
        self.arrays = list(map(queue.empty_like, self.initial))

    def start(self, steps: int) -> Action:
        launch, arrays, n, blocks = self.queue.launch, self.arrays, self.size, -(-self.size // BLOCK)
        choices = [(kernel, x, y) for kernel in self.kernels for x in arrays for y in arrays if x is not y]
        drawn = np.random.default_rng(0).integers(len(choices), size=(steps, self.LAUNCHES_IN_A_STEP))
        script, watched = [[choices[index] for index in step] for step in drawn.tolist()], arrays[0][:1]
        self.seen: list[int] = []

        def run() -> None:
            for step, launches in enumerate(script):
                for kernel, x, y in launches:
                    launch(kernel, blocks, BLOCK, x, y, n)
                if self.reads and step:  # a read among a region's first 48 launches would wait for their plan
                    self.seen.append(watched.item())

        for array, initial in zip(arrays, self.initial, strict=True):
            self.queue.copy(array, initial)
        return run

    def results(self) -> dict[str, np.ndarray]:
        arrays = {f"array {index}": array.numpy() for index, array in enumerate(self.arrays)}
        return arrays | {"what is read": np.array(self.seen)}


class Case(NamedTuple):
    make: Callable[[int], Loop]
    """Takes the size of a large array."""
    is_bound_by_host: bool = False


CASES = {name: Case(functools.partial(Pipeline, name), name in ("fdtd", "tensors")) for name in WORKLOADS} | {
    "sizes": Case(ChangingSizes),
    "sizes_tiny": Case(lambda size: ChangingSizes(min(size, TINY)), True),
    "random": Case(RandomLaunches),
    "random_tiny": Case(lambda size: RandomLaunches(min(size, TINY)), True),
    "random_reads": Case(lambda size: RandomLaunches(min(size, TINY), reads=True), True),
}
