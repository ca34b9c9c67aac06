"""Calls the CUDA driver, and keeps beside it what every allocation must hold.

It adds a wait only where CUDA's order needs one, and picks its kind at random. So a trace has no race, and yet most of
its work is in order only by the rules that the forwarder must keep.
"""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fuzz import trace_kernels

LENGTH = 1024
"""Of an allocation, in words."""
LEGACY, PER_THREAD, NON_BLOCKING = 1, 2, 1
KINDS = {
    "device": "cuMemAlloc_v2",
    "pool": "cuMemAllocAsync",
    "pinned": "cuMemAllocHost_v2",
    "managed": "cuMemAllocManaged",
}
WAITS = ("stream", "context", "event", "stream query", "event query")
_NOT_READY, _BLOCK = 600, 128


class Driver:
    """Each call runs on one of two threads, which take turns."""

    def __init__(self, ptx):
        self._library, self.thread, self.log = ctypes.CDLL("libcuda.so.1"), 0, []
        self._helper = ThreadPoolExecutor(1)
        self.call("cuInit", 0)
        self.is_emulated = "libemulator" in Path("/proc/self/maps").read_text()
        context = self.make("cuDevicePrimaryCtxRetain", 0)
        for self.thread in (1, 0):
            self.call("cuCtxSetCurrent", context)
        module = self.make("cuModuleLoadData", ptx)
        self.kernels = {name: self.make("cuModuleGetFunction", module, name.encode()) for name in trace_kernels.KERNELS}
        self.bias = self.make("cuModuleGetGlobal_v2", 0, module, b"bias")

    def call(self, name, *arguments, may_say=0):
        words = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
        function = getattr(self._library, name)
        status = self._helper.submit(function, *words).result() if self.thread else function(*words)
        self.log.append((self.thread, name, *(hex(each) for each in arguments if isinstance(each, int))))
        assert status in (0, may_say), f"{name} gives {status}"
        return status

    def make(self, name, *arguments):
        self.call(name, ctypes.byref(made := ctypes.c_uint64()), *arguments)
        return made.value


@dataclass(eq=False)
class Party:
    """A stream or the host. Its clock has, for each party, the last of its work that is certainly behind this one."""

    handle: int = 0
    is_blocking: bool = False
    thread: int | None = None
    """The only one in which its handle means it."""
    clock: dict = field(default_factory=dict)

    def learn(self, other):
        for party, tick in list(other.clock.items()):
            self.clock[party] = max(self.clock.get(party, 0), tick)


@dataclass(eq=False)
class Memory:
    kind: str
    address: int
    words: np.ndarray
    uses: dict = field(default_factory=dict)
    """The last tick at which each party read it, or wrote it."""

    def on_the_host(self):
        return np.ctypeslib.as_array((ctypes.c_uint32 * len(self.words)).from_address(self.address))


class View(NamedTuple):
    memory: Memory
    start: int

    @property
    def address(self):
        return self.memory.address + 4 * self.start


class Work(NamedTuple):
    name: str
    y: View
    x: View
    k: int
    n: int

    def is_valid(self):
        overlaps = self.y.memory is self.x.memory and abs(self.y.start - self.x.start) < self.n
        return not overlaps or self.name == "fill" or (self.y == self.x and self.name in trace_kernels.IN_PLACE)


class Machine:
    def __init__(self, driver, chance):
        self.driver, self.chance, self.host = driver, chance, Party()
        own = [Party(driver.make("cuStreamCreate", flags), not flags) for flags in (0, NON_BLOCKING, NON_BLOCKING)]
        self.legacy, self.own = Party(LEGACY), own
        self.streams = [self.legacy, *own, *(Party(PER_THREAD, True, thread) for thread in (0, 1))]
        self._event, self._values = driver.make("cuEventCreate", 0), np.random.default_rng(chance.getrandbits(32))
        self._habit = chance.choice(WAITS[:2] * 2 + WAITS)  # only a run of like waits is ever skipped
        self.bias = Memory("device", driver.bias, np.zeros(1, np.uint32))
        self.write(self.bias)

    def close(self):
        self.driver.call("cuCtxSynchronize")
        self.driver.call("cuEventDestroy_v2", self._event)
        for each in self.own:
            self.driver.call("cuStreamDestroy_v2", each.handle)

    # Order

    def on(self, stream):
        """Return its handle, in a thread that can use it."""
        if stream.thread is not None:
            self.driver.thread = stream.thread
        return stream.handle

    def wait_for(self, stream, waiter=None):
        waiter, call = waiter or self.host, self.driver.call
        way = self.chance.choice([*WAITS, *[self._habit] * 12, *["stream event"] * 8 * (waiter is not self.host)])
        if "event" in way:
            self._submit(stream)
            call("cuEventRecord", self._event, self.on(stream))
        match way:
            case "stream event":
                call("cuStreamWaitEvent", self.on(waiter), self._event, 0)
                return waiter.learn(stream)
            case "context":
                call("cuCtxSynchronize")
            case "stream":
                call("cuStreamSynchronize", self.on(stream))
            case "event":
                call("cuEventSynchronize", self._event)
            case _:
                query = ("cuEventQuery", self._event) if "event" in way else ("cuStreamQuery", self.on(stream))
                while call(*query, may_say=_NOT_READY):
                    time.sleep(1e-4)
        for each in self.streams if way == "context" else [stream]:
            self.host.learn(each)
        return waiter.learn(self.host)

    def _submit(self, party):
        """Work starts after all that the host has seen end, and after what the legacy stream puts in order."""
        blocking = [each for each in self.streams if each.is_blocking]
        for each in (self.host, *(blocking if party is self.legacy else [self.legacy] * party.is_blocking)):
            party.learn(each)
        party.clock[party] = party.clock.get(party, 0) + 1

    def use(self, party, written, read=()):
        """Wait for whatever would race with a party's next work."""
        accesses = [*((each, False) for each in read), *((each, True) for each in written)]
        self._submit(party)
        for memory, writes in accesses:
            for (other, has_written), tick in list(memory.uses.items()):
                if (writes or has_written) and party.clock.get(other, 0) < tick:
                    self.wait_for(other, party)
        self._submit(party)
        for memory, writes in accesses:
            memory.uses[party, writes] = party.clock[party]

    # Memory

    def allocate(self, kind, stream):
        more = {"pool": [self.on(stream)], "managed": [1]}.get(kind, [])
        memory = Memory(kind, self.driver.make(KINDS[kind], 4 * LENGTH, *more), np.zeros(LENGTH, np.uint32))
        if kind == "pool":
            self.use(stream, [memory])
        self.write(memory)
        return memory

    def free(self, memory, stream):
        """Programs count on the other two calls to wait for the device."""
        if memory.kind == "pool":
            self.use(stream, [memory])
            self.driver.call("cuMemFreeAsync", memory.address, self.on(stream))
        else:
            self.driver.call("cuMemFreeHost" if memory.kind == "pinned" else "cuMemFree_v2", memory.address)

    def write(self, memory):
        """The driver has taken pageable memory's words when its call returns."""
        words = self._values.integers(0, 2**32, len(memory.words), np.uint32)
        if memory.kind in ("pinned", "managed"):
            self.use(self.host, [memory])
            memory.on_the_host()[:] = words
        else:
            self.use(stream := self.chance.choice(self.streams), [memory])
            self.driver.call("cuMemcpyHtoDAsync_v2", memory.address, words.ctypes.data, words.nbytes, self.on(stream))
        memory.words[:] = words

    def check(self, memory):
        if memory.kind in ("pinned", "managed"):
            self.use(self.host, [], [memory])
            found = memory.on_the_host().copy()
        else:
            self.use(self.legacy, [], [memory])
            found = np.empty_like(memory.words)
            self.driver.call("cuMemcpyDtoH_v2", found.ctypes.data, memory.address, found.nbytes)
            self.host.learn(self.legacy)
        wrong = np.flatnonzero(found != memory.words)
        assert not wrong.size, (
            f"{wrong.size} words of {memory.kind} memory differ, from {wrong[0]} of {memory.address:#x}"
        )

    # Work

    def run(self, work, stream):
        """Even without kfuse, an H100 can lose the order around transfers of pinned memory on the default streams."""
        self.expect([work], stream)
        is_pinned = "pinned" in (work.y.memory.kind, work.x.memory.kind)
        stands_alone = is_pinned and work.name in trace_kernels.TRANSFERS and not self.driver.is_emulated
        if stands_alone:
            self.driver.call("cuCtxSynchronize")
        self._send(work, stream)
        if stands_alone:
            self.driver.call("cuCtxSynchronize")

    def expect(self, works, stream):
        read = [each.x.memory for each in works if each.name != "fill"]
        read += [self.bias for each in works if each.name == "biased"]
        self.use(stream, [each.y.memory for each in works], read)
        for name, y, x, k, n in works:
            trace_kernels.apply(name, y.memory.words[y.start :][:n], x.memory.words[x.start :][:n], k, self.bias.words)

    def capture(self, works):
        stream = self.own[-1]
        self.driver.call("cuStreamBeginCapture_v2", stream.handle, 0)
        for work in works:
            self._send(work, stream)
        self.driver.call("cuStreamEndCapture", stream.handle, ctypes.byref(graph := ctypes.c_uint64()))
        return graph.value

    def _send(self, work, stream):
        (name, y, x, k, n), call = work, self.driver.call
        if name == "fill":
            call("cuMemsetD32Async", y.address, k, n, self.on(stream))
        elif name == "copy":
            call("cuMemcpyAsync", y.address, x.address, 4 * n, self.on(stream))
        else:
            values = (ctypes.c_uint64 * 4)(y.address, x.address, k, n)
            places = (ctypes.c_uint64 * 4)(*(ctypes.addressof(values) + 8 * each for each in range(4)))
            shape = -(-n // _BLOCK), 1, 1, _BLOCK, 1, 1, 0
            call("cuLaunchKernel", self.driver.kernels[name], *shape, self.on(stream), places, 0)
        self.driver.log[-1] += (name, hex(y.address), hex(x.address), k, n)
