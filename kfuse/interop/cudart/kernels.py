"""Launches, and what the program may ask about a kernel."""

import contextlib
import ctypes
import math
import struct

import cachetools
from cuda.bindings.runtime import cudaFuncAttribute, cudaFuncAttributes

from kfuse.errors import CompileError, LaunchError
from kfuse.frontends.kernel import Kernel
from kfuse.frontends.program import Program
from kfuse.interop.cudart.abi import Failure, Int, Status, require, store
from kfuse.interop.cudart.memory import Memory
from kfuse.interop.cudart.queries import Queries
from kfuse.interop.cudart.work import Task, Work
from kfuse.ir import types
from kfuse.scheduler.launch.commands import Arguments
from kfuse.scheduler.launch.launcher import launcher_for

_HEADER = struct.Struct("<Q6IQ")  # the kernel, the grid, the block and the shared bytes, as in shim.cpp
_MOST_REMEMBERED = 4096
_WARP = 32


class _Entry:
    """A kernel that the program has registered."""

    def __init__(self, kernel: Kernel, work: Work) -> None:
        self.kernel = kernel
        sizes = [parameter.size for parameter in kernel.parameters]
        self.signature = (ctypes.c_uint32 * (2 + len(sizes)))(_HEADER.size + sum(sizes), len(sizes), *sizes)
        """The `Signature` of shim.cpp. Its address stands for the kernel in messages."""
        self.unpack = struct.Struct(f"{_HEADER.size}x" + "".join(f"{size}s" for size in sizes)).unpack
        self.requested_shared_bytes: int | None = None
        self.prints, self.static_shared_bytes = True, 0
        with contextlib.suppress(CompileError):  # a GPU may still run it as it is
            listing = kernel.body.listing
            self.prints, self.static_shared_bytes = "@vprintf" in listing.text, listing.static_shared
        self.launcher = launcher_for(kernel, work.scheduler)


class Kernels:
    """Answers the calls about kernels. A launch arrives as a *message*: `_HEADER`, and then the arguments' bytes."""

    def __init__(self, work: Work, memory: Memory, queries: Queries, program: Program) -> None:
        self._work, self._memory, self._queries, self._program = work, memory, queries, program
        self._names: dict[int, str] = {}
        self._entries: dict[int, _Entry] = {}
        """By the address of the kernel's stub on the host, and by that of its signature."""
        self._tasks: cachetools.FIFOCache[bytes, Task] = cachetools.FIFOCache(_MOST_REMEMBERED)
        """A loop sends the same messages again and again."""
        memory.on_change = self._tasks.clear

    def kfuse_register_kernel(self, stub: int, name: int) -> None:
        self._names[stub] = ctypes.string_at(name).decode()

    def kfuse_find_kernel(self, out: int, stub: int) -> None:
        store(out, ctypes.addressof(self._entry(stub).signature))

    def kfuse_launch(self, address: int, nbytes: int) -> None:
        message = ctypes.string_at(address, nbytes)
        if (task := self._tasks.get(message)) is None:
            task = self._tasks[message] = self._task(message)
        self._work.add(task)

    def cudaFuncSetAttribute(self, stub: int, attribute: Int, value: Int) -> None:
        entry = self._entry(stub)
        if attribute == cudaFuncAttribute.cudaFuncAttributeMaxDynamicSharedMemorySize:
            require(0 <= value <= self._work.device.target.shared_bytes - entry.static_shared_bytes)
            entry.requested_shared_bytes = value
            self._tasks.clear()
        else:
            is_a_hint = attribute == cudaFuncAttribute.cudaFuncAttributePreferredSharedMemoryCarveout
            require(is_a_hint, Status.cudaErrorNotSupported)

    def cudaFuncGetAttributes(self, out: int, stub: int) -> None:
        require(out)
        entry, attributes = self._entry(stub), cudaFuncAttributes(out)
        attributes.numRegs, attributes.localSizeBytes = self._registers_and_local_bytes(entry)
        attributes.sharedSizeBytes = entry.static_shared_bytes
        attributes.maxDynamicSharedSizeBytes = self._most_dynamic_shared_bytes(entry)
        attributes.maxThreadsPerBlock = entry.kernel.max_threads or self._work.device.target.max_threads
        attributes.ptxVersion = attributes.binaryVersion = self._queries.capability
        attributes.constSizeBytes = attributes.cacheModeCA = attributes.clusterDimMustBeSet = 0
        attributes.preferredShmemCarveout = -1

    def cudaOccupancyMaxActiveBlocksPerMultiprocessor(self, out: int, stub: int, threads: Int, dynamic: int) -> None:
        require(threads > 0)
        entry, limit, threads = self._entry(stub), self._queries.attribute, types.round_up(threads, _WARP)
        registers = types.round_up(self._registers_and_local_bytes(entry)[0], 8) * threads
        shared_bytes = entry.static_shared_bytes + dynamic + limit("ReservedSharedMemoryPerBlock")
        needs = {"Blocks": 1, "Threads": threads, "Registers": registers, "SharedMemory": shared_bytes}
        blocks = min(limit(f"Max{name}PerMultiprocessor") // need for name, need in needs.items() if need)
        store(out, blocks if threads <= self._work.device.target.max_threads else 0, ctypes.c_int)

    cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags = cudaOccupancyMaxActiveBlocksPerMultiprocessor

    def _entry(self, stub: int) -> _Entry:
        if stub not in self._entries:
            require(stub in self._names, Status.cudaErrorInvalidDeviceFunction)
            with self._work.clock.stopped():
                entry = _Entry(self._program[self._names[stub]], self._work)
            self._entries[stub] = self._entries[ctypes.addressof(entry.signature)] = entry
        return self._entries[stub]

    def _registers_and_local_bytes(self, entry: _Entry) -> tuple[int, int]:
        with self._work.clock.stopped():
            resources = entry.launcher.compiled_for(1).executable.resources
        return (resources.registers, resources.local_bytes) if resources else (0, 0)

    def _most_dynamic_shared_bytes(self, entry: _Entry) -> int:
        if entry.requested_shared_bytes is not None:
            return entry.requested_shared_bytes
        return self._queries.attribute("MaxSharedMemoryPerBlock") - entry.static_shared_bytes

    def _task(self, message: bytes) -> Task:
        """Check a launch as CUDA does, and find the allocation behind each address among its arguments."""
        signature, *extents, shared_bytes = _HEADER.unpack_from(message)
        entry, target = self._entries[signature], self._work.device.target
        grid, block = tuple(extents[:3]), tuple(extents[3:])
        limits = zip(extents, (*target.max_grid, *target.max_block), strict=True)
        # Before CUDA 13, these two gave cudaErrorInvalidConfiguration.
        require(all(0 < extent <= most for extent, most in limits))
        require(math.prod(block) <= target.max_threads)
        require(shared_bytes <= self._most_dynamic_shared_bytes(entry))
        arguments = Arguments.of(entry.launcher, entry.unpack(message))
        arguments.resolve(entry.launcher.pointers, self._memory.pointer_at)  # any other input is a number
        try:
            (command,) = arguments.commands(grid, block, shared_bytes)
        except LaunchError:  # the kernel's own bounds
            raise Failure(Status.cudaErrorInvalidValue) from None
        self._work.prepare(command.config)
        if command.config.signature.may_roam:
            return Task(command, frozenset([None]), entry.prints or self._memory.is_shared_with_host)
        is_visible = entry.prints or any(map(self._memory.is_shared, command.allocations))
        return Task(command, frozenset(command.allocations), is_visible)
