"""The sim device: the GPU's own PTX, lifted again and run on the host so that a mistake cannot pass by luck.

Blocks and threads run in a shuffled order, memory that holds nothing is poisoned, and every access is checked.
"""

import contextlib
import ctypes
import functools
import math
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from kfuse.backends.device import Bytes, Call, Device, Executable, Original, OwnParametersError, Stream
from kfuse.backends.host.allocations import Allocations, poison
from kfuse.backends.host.executable import HostExecutable
from kfuse.backends.host.faults import KernelFault
from kfuse.backends.host.memory import Pool
from kfuse.backends.host.out_of_bounds import describe_out_of_bounds
from kfuse.backends.host.records import Launch, TracedAccess
from kfuse.backends.host.stream import HostStream
from kfuse.backends.nvptx import codegen, originals
from kfuse.backends.nvptx.resources import Resources
from kfuse.errors import CompileError, DeviceError
from kfuse.frontends.architectures import ARCHITECTURES, DEFAULT
from kfuse.frontends.kernel import Dim3, Kernel
from kfuse.frontends.listing import Listing
from kfuse.frontends.ptx import lift_kernel, parse_ptx
from kfuse.fusion.target import GPU
from kfuse.ir.model import Module


class _SimExecutable(HostExecutable):
    """A kernel's PTX, as host code with checks."""

    def __init__(self, name: str, resources: Resources) -> None:
        ptx = resources.ptx
        self.lift: Callable[[], Module] = lambda: lift_kernel(parse_ptx(ptx), name)
        super().__init__(name, ptx, self.lift, resources, checked=True)
        self._most, self._required = map(_parse_shape, self.bounds)

    def prepare(self, grid: Dim3, block: Dim3, shared_bytes: int, arguments: bytes) -> Launch:
        """A GPU refuses a launch that breaks the kernel's bounds."""
        if self._most and math.prod(block) > math.prod(self._most):
            raise DeviceError(f"{self.name} allows {math.prod(self._most)} threads in a block, not {block}")
        if self._required and block != self._required:
            raise DeviceError(f"{self.name} needs blocks of {self._required} threads, not {block}")
        return super().prepare(grid, block, shared_bytes, arguments)


@functools.lru_cache(maxsize=64)
def _checked_as_it_stands(listing: Listing) -> HostExecutable:
    return HostExecutable(listing.name, listing.digest, lambda: listing.module, checked=True)


def _parse_shape(bound: str | None) -> tuple[int, ...] | None:
    """Return the three extents of an attribute such as `"nvvm.reqntid"="32,4"`."""
    return (*map(int, bound.split(",")), 1, 1)[:3] if bound else None


class SimStream(HostStream):
    """Runs one block at a time, and checks copies as kernels check their accesses."""

    heeds_discards = True

    def __init__(self) -> None:
        self._pool, self._allocations = Pool(), Allocations()
        self._random, self._launches = random.Random(0), 0
        self._lock = threading.Lock()
        self._freed: deque[int] = deque()  # a finaliser may run while its own thread holds the lock

    def _reclaim(self) -> None:
        """Finish what `free` has begun. The caller holds the lock."""
        while self._freed:
            address = self._freed.popleft()
            self._allocations.remove(address)
            self._pool.give(address)

    def _require(self, action: str, address: int, nbytes: int) -> None:
        with self._lock:
            self._reclaim()
            self._allocations.require(action, address, nbytes)

    def allocate(self, nbytes: int) -> int:
        nbytes = max(nbytes, 1)
        with self._lock:
            self._reclaim()
            address = self._pool.take(self.room_for(nbytes))
            self._allocations.add(address, nbytes)
        poison(address, nbytes)
        return address

    def free(self, address: int) -> None:
        self._freed.append(address)

    def room_for(self, nbytes: int) -> int:
        return 2 * nbytes  # the second half is for marks (see `checker`), and a margin

    @contextlib.contextmanager
    def using(self, address: int, nbytes: int) -> Iterator[None]:
        with self._lock:
            self._allocations.add(address, nbytes)
        poison(address, nbytes)
        try:
            yield
        finally:
            with self._lock:
                self._allocations.remove(address)

    def upload(self, address: int, source: Bytes) -> None:
        self._require("upload", address, source.nbytes)
        super().upload(address, source)

    def download(self, target: Bytes, address: int) -> None:
        self._require("download", address, target.nbytes)
        super().download(target, address)

    def clear(self, address: int, nbytes: int) -> None:
        self._require("clearing", address, nbytes)
        super().clear(address, nbytes)

    def discard(self, address: int, nbytes: int) -> None:
        self._require("discarding", address, nbytes)
        poison(address, nbytes)

    def trace(
        self, listing: Listing, grid: Dim3, block: Dim3, shared_bytes: int, arguments: bytes, most: int
    ) -> list[TracedAccess] | None:
        """Run a kernel, and return its accesses to allocations, or None if there are more than `most`.

        The IR runs as it stands, since on the way to PTX accesses are merged and removed.
        """
        executable = _checked_as_it_stands(listing)
        launch, trace = executable.prepare(grid, block, shared_bytes, arguments), (TracedAccess * most)()
        launch.trace, launch.trace_capacity = ctypes.addressof(trace), most
        self.work(executable, launch)
        return trace[: launch.trace_length] if launch.trace_length <= most else None

    def explain(self, fault: KernelFault, call: Call, arguments: bytes) -> str:
        if fault.out_of_bounds is None or not isinstance(call.executable, _SimExecutable):
            return fault.problem
        array = describe_out_of_bounds(fault.out_of_bounds, call.executable.lift(), call, arguments, self._locate)
        return f"{fault.problem}. {array}" if array else fault.problem

    def _locate(self, address: int) -> range | None:
        with self._lock:
            return self._allocations.around(address)

    def work(self, executable: HostExecutable, launch: Launch) -> None:
        with self._lock:
            self._reclaim()
            self._launches += 1
            launch.number = self._launches
            self._allocations.show_to(launch)
            self._shuffle(launch)
            executable.work(launch)

    def _shuffle(self, launch: Launch) -> None:
        """Any stride that shares no factor with the number of blocks visits each of them once."""
        launch.seed, launch.block_shift = self._random.getrandbits(64), self._random.randrange(launch.blocks)
        longest = max(1, min(launch.blocks, 2**63 // launch.blocks))  # its product with a turn must fit 64 bits
        while math.gcd(stride := self._random.randint(1, longest), launch.blocks) != 1:
            pass
        launch.block_stride = stride


class SimDevice(Device):
    """Plans, emits and assembles as a GPU of the given architecture does."""

    architecture: str

    def __init__(self, architecture: str = DEFAULT.name) -> None:
        if architecture not in ARCHITECTURES:
            raise DeviceError(f"sim knows no architecture {architecture!r}; choose from {', '.join(ARCHITECTURES)}")
        self.architecture, self.target = architecture, replace(GPU, architecture=ARCHITECTURES[architecture])
        self.name = f"sim:{architecture}"
        self.description = f"an {architecture} GPU, simulated on the host"
        self._stream = SimStream()

    def stream(self, handle: int | None = None) -> Stream:
        if handle is not None:
            raise DeviceError("the sim device cannot use a CUDA stream")
        return self._stream

    def compile(self, listing: Listing) -> Executable:
        return _SimExecutable(listing.name, codegen.build(listing, self.architecture).resources)

    def load_original(self, kernel: Kernel, reason: CompileError) -> Original:
        if not isinstance(reason, OwnParametersError):  # running it would mean lifting it
            raise reason
        cubin = codegen.build_ptx(originals.ptx_of(kernel, reason), kernel.symbol, self.architecture)
        return Original(_SimExecutable(kernel.symbol, cubin.resources))
