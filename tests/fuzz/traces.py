"""A program of random traces through the driver API, to run with or without kfuse. It imports none of it.

python -m fuzz.traces PTX_FILE SEED COUNT     plays so many traces, and prints what they covered

They share a few steps, so that the plans of one arrive in the midst of another.
"""

import ctypes
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from fuzz.trace_kernels import KERNELS, TRANSFERS
from fuzz.trace_machine import LENGTH, Driver, Machine, View, Work

SLOTS, SIZES, LINES_SHOWN = 4, (LENGTH // 2, LENGTH // 2 - 3, 100), 60
STARTS = (0, 0, 0, 0, LENGTH // 2, 1)


def draw_steps(chance):
    """Each launch of a step has a name and two slots. The first step is a time loop's."""
    names = [*KERNELS, *TRANSFERS, *KERNELS[:3] * 3]
    launches = ([(chance.choice(names), *chance.choices(range(3), k=2)) for _ in range(n)] for n in (2, 3, 5))
    return [[("smooth", 0, 1), ("smooth", 1, 0)], *launches]


class Trace:
    def __init__(self, driver, steps, chance):
        self.chance, self.steps = chance, steps
        self.machine, self.features = Machine(driver, self.chance), set()
        self.stream = self.chance.choice(self.machine.streams)
        self.kinds = self.chance.choice([["device"], ["device", "pool"], ["device", "device", "pinned", "managed"]])
        self.memories = [self._allocate() for _ in range(SLOTS)]
        self.views, self.n = [View(each, 0) for each in self.memories], SIZES[0]

    def play(self, between_loops):
        for _ in range(self.chance.randint(2, 4)):
            step, turns = self.chance.choice(self.steps), self.chance.choice([1, 3, 12, 30, 60])
            self.chance.choice([self.loop, self.loop, self.loop, self.graph])(step, turns)
            between_loops()
            self.chance.choice(self._interruptions())()
        for each in self.memories:
            self.machine.check(each)
            self.machine.free(each, self.stream)
        self.machine.close()

    def loop(self, step, turns):
        rate, after_each = (
            self.chance.choice([0, 0.02, 0.1]),
            self.chance.choice([None, None, self.wait, self.read, self.wait_and_go_aside]),
        )
        counts, rotates = self.chance.random() < 0.5, self.chance.random() < 0.3
        for turn in range(turns):
            for launch in step:
                if work := self._bind(launch, turn * counts):
                    self.machine.run(work, self.stream)
                if self.chance.random() < rate:
                    self.chance.choice(self._interruptions())()
            if rotates:
                self.views[:3] = [*self.views[1:3], self.views[0]]
            if after_each:
                after_each()

    def graph(self, step, turns):
        """Only its scalars are updated, which is always allowed. It goes before any of its memory does."""
        machine, driver = self.machine, self.machine.driver
        if not (works := list(filter(None, (self._bind(launch, 1) for launch in step * 2)))):
            return
        self.features.add("graph")
        executable = driver.make("cuGraphInstantiateWithFlags", graph := machine.capture(works), 0)
        for _ in range(turns):
            machine.expect(works, self.stream)
            driver.call("cuGraphLaunch", executable, machine.on(self.stream))
            if self.chance.random() < 0.2:
                self.chance.choice([self.read, self.write, self.wait, self.pause, self.aside, self.set_variable])()
            elif self.chance.random() < 0.03:
                self.other_stream()
            elif self.chance.random() < 0.05:
                self.features.add("updated graph")
                works = [each._replace(k=each.k + 1) for each in works]
                driver.call("cuGraphDestroy", graph)
                driver.call(
                    "cuGraphExecUpdate_v2", executable, graph := machine.capture(works), (ctypes.c_uint64 * 4)()
                )
        driver.call("cuGraphDestroy", graph)
        driver.call("cuGraphExecDestroy", executable)

    def _bind(self, launch, k):
        name, y, x = launch
        work = Work(name, self.views[y], self.views[x], k, self.n)
        return work if work.is_valid() else None

    def _allocate(self):
        self.features.add(kind := self.chance.choice(self.kinds))
        return self.machine.allocate(kind, self.stream)

    def _interruptions(self):
        changes = self.other_size, self.other_view, self.other_stream, self.other_thread, self.reallocate
        return [self.read, self.write, self.wait, self.pause, self.aside, self.set_variable, *changes]

    def read(self):
        self.machine.check(self.chance.choice(self.memories))

    def write(self):
        self.machine.write(self.chance.choice(self.memories))

    def wait(self):
        self.machine.wait_for(self.stream)

    def wait_and_go_aside(self):
        self.wait()
        if self.chance.random() < 0.3:
            self.chance.choice([self.aside, self.aside, self.write])()

    def pause(self):
        time.sleep(self.chance.choice([1e-4, 1e-3, 1e-2]))

    def aside(self):
        """One launch on any stream."""
        launch = self.chance.choice([*KERNELS[:3], *TRANSFERS]), *self.chance.choices(range(SLOTS), k=2)
        if work := self._bind(launch, 7):
            self.machine.run(work, self.chance.choice(self.machine.streams))

    def set_variable(self):
        self.machine.write(self.machine.bias)

    def other_size(self):
        self.features.add("new size")
        self.n = self.chance.choice(SIZES)

    def other_view(self):
        """Two slots may then be one array, or overlap."""
        self.features.add("new view")
        self.views[self.chance.randrange(3)] = View(self.chance.choice(self.memories), self.chance.choice(STARTS))

    def other_stream(self):
        self.features.add("new stream")
        self.stream = self.chance.choice(self.machine.streams)

    def other_thread(self):
        self.features.add("new thread")
        self.machine.driver.thread ^= 1

    def reallocate(self):
        old = self.memories[place := self.chance.randrange(SLOTS)]
        self.machine.free(old, self.stream)
        self.memories[place] = new = self._allocate()
        self.features.add("reused address" if new.address == old.address else "new address")
        self.views = [View(new, each.start) if each.memory is old else each for each in self.views]


def fork(driver):
    """The child runs C's exit handlers, and must neither repeat nor lose what its parent holds.

    NVIDIA's driver has one that crashes there, with or without kfuse.
    """
    if not (child := os.fork()):
        (ctypes.CDLL(None).exit if driver.is_emulated else os._exit)(0)
    assert (status := os.waitpid(child, 0)[1]) == 0, f"a forked child ends with {os.waitstatus_to_exitcode(status)}"


def main():
    driver, seed, count = Driver(Path(sys.argv[1]).read_bytes()), *map(int, sys.argv[2:])
    chance, features = random.Random(seed), set()
    steps, is_harassed = draw_steps(chance), seed % 3 == 2
    if is_harassed:  # Python's handlers restart no system call
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        features.add("signals and forks")
    for number in range(count):
        driver.log.clear()
        try:
            (trace := Trace(driver, steps, chance)).play(lambda: is_harassed and fork(driver))
        except AssertionError as error:
            calls = "\n".join(" ".join(map(str, each)) for each in driver.log[-LINES_SHOWN:])
            signal.setitimer(signal.ITIMER_REAL, 0)
            sys.exit(f"{calls}\ntrace {number} fails: {error}")
        features |= trace.features
    signal.setitimer(signal.ITIMER_REAL, 0)
    print(json.dumps(sorted(features)))


if __name__ == "__main__":
    main()
