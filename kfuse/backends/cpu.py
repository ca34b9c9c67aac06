"""The cpu device: kernels compiled for the host, with their blocks spread over its cores."""

import functools
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from kfuse.backends.device import Device, Executable, Stream
from kfuse.backends.host.executable import HostExecutable
from kfuse.backends.host.memory import Pool
from kfuse.backends.host.records import Launch
from kfuse.backends.host.stream import HostStream
from kfuse.errors import DeviceError
from kfuse.frontends.listing import Listing
from kfuse.fusion.target import CPU
from kfuse.ir import jit

_SECONDS_PER_CORE = 100e-6
"""The least work that is worth waking another thread for."""
_CHUNKS_PER_CORE = 16
"""Enough to even out the load, and few enough that each core streams through long runs of memory."""


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "kfuse-cpu")


os.register_at_fork(after_in_child=_helpers.cache_clear)  # the child has none of the parent's threads


class _CpuExecutable(HostExecutable):
    seconds_per_thread = 1.0
    """What the last launch took on one core, which decides how many cores the next one gets.

    The grid's size alone cannot tell, since a thread may loop for long. The first launch is taken to be slow.
    """


class CpuStream(HostStream):
    """Runs each launch on as many cores as it can keep busy."""

    def __init__(self) -> None:
        self._pool = Pool()

    def allocate(self, nbytes: int) -> int:
        return self._pool.take(nbytes)

    def free(self, address: int) -> None:
        self._pool.give(address)

    def work(self, executable: HostExecutable, launch: Launch) -> None:
        assert isinstance(executable, _CpuExecutable)
        threads = launch.blocks * launch.ntid_x * launch.ntid_y * launch.ntid_z
        cores = min(launch.blocks, int(threads * executable.seconds_per_thread / _SECONDS_PER_CORE))
        cores = min(cores, _count_cores()) if cores > 1 else 1  # a short launch is spared the system call
        seconds = (
            _work_together(executable, launch, cores)
            if cores > 1 or launch.helpers
            else _timed_work(executable, launch)
        )
        executable.seconds_per_thread = seconds * cores / threads


def _timed_work(executable: HostExecutable, launch: Launch) -> float:
    start = time.thread_time()  # the wall clock would count the wait for the GIL
    executable.work(launch)
    return time.thread_time() - start


def _work_together(executable: HostExecutable, launch: Launch, cores: int) -> float:
    """Run a launch on several threads, this one included, and return how long this one's share took."""
    launch.chunk = max(1, launch.blocks // (cores * _CHUNKS_PER_CORE))
    busy = [threading.Lock() for _ in range(cores - 1)]
    launch.helpers += tuple(busy)  # those of a call that was interrupted may still be at work
    helping: list[Future[None]] = []
    with suppress(RuntimeError):  # no thread can start, as at exit: this one then does it all
        helping.extend(_helpers().submit(_help, executable, launch, lock) for lock in busy)
    try:
        seconds = _timed_work(executable, launch)
    finally:
        for lock in launch.helpers:
            with lock:  # one that starts later finds no block left
                pass
    for future in helping:
        if not future.cancel():
            future.result()
    return seconds


def _help(executable: HostExecutable, launch: Launch, busy: threading.Lock) -> None:
    with busy:
        executable.work(launch)


class CpuDevice(Device):
    """The host's processor."""

    name = "cpu"
    target = CPU

    def __init__(self) -> None:
        self.description = f"{jit.processor_name()}, {_count_cores()} cores"
        self._stream = CpuStream()

    def stream(self, handle: int | None = None) -> Stream:
        if handle is not None:
            raise DeviceError("the cpu device cannot use a CUDA stream")
        return self._stream

    def compile(self, listing: Listing) -> Executable:
        return _CpuExecutable(listing.name, listing.digest, lambda: listing.module)
