"""Kernels that kfuse cannot take, and that their own library runs in the queue's order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from kfuse.backends.cuda import capture
from kfuse.backends.cuda.device import CudaDevice
from kfuse.counters import COUNTERS
from kfuse.errors import LaunchError
from kfuse.frontends.kernel import Dim3
from kfuse.fusion.refusal import Reason, Refusal
from kfuse.report import KernelReport, Submission
from kfuse.scheduler.array import Array
from kfuse.scheduler.event import Event, sort_events
from kfuse.scheduler.launcher import launcher_for
from kfuse.scheduler.loans import Loans
from kfuse.scheduler.param import Param, defaults
from kfuse.scheduler.scheduler import Scheduler


class Outsider(NamedTuple):
    name: str
    grid: Dim3
    block: Dim3
    why: str
    """A sentence that names the kernel and its library."""
    launch: Callable[[int, Sequence[Any]], object]
    """Takes a CUDA stream, and the arguments with every GPU array as a kfuse array."""


def run_outside(scheduler: Scheduler, outsider: Outsider, arguments: Sequence[Any], after: Iterable[Event]) -> Event:
    device, stream, loans = scheduler.device, scheduler.stream, Loans(scheduler)
    if not isinstance(device, CudaDevice):
        raise LaunchError(f"{outsider.why}; that needs a GPU, and this queue is on {device.name!r}")
    taken = loans.take(tuple(defaults(arguments)))
    allocations = [array._view.start.allocation for array in _arrays_in(taken)]
    scheduler.require_device(allocations)
    if recording := scheduler.recording:
        if any(isinstance(each, Param) for each in arguments):
            raise LaunchError(f"{outsider.why}; so a graph freezes its arguments, and it takes no Param")
        for allocation in allocations:
            allocation.expose()
            allocation.address()
        work = capture.capture(device.context, outsider.name, outsider.why, lambda on: outsider.launch(on, taken))
        recording.keepers.append((outsider, taken))
        recording.finders |= loans.finders
        shape = launcher_for(work, scheduler).shape(outsider.grid, outsider.block, 0)
        return scheduler.submit(lambda *_: shape.commands([]), list(_arrays_in(taken)), after)

    sort_events(after, scheduler, None)
    with scheduler.lock:
        scheduler.adopt([*allocations, *scheduler.peers.exposed])
        scheduler.flush("a kernel that runs through its own library")
        outsider.launch(stream.handle or 0, taken)
        COUNTERS.device_launches += 1
        kernel = KernelReport(outsider.name, (0,), (outsider.name,), outsider.grid, outsider.block, None)
        scheduler.report(_submission(kernel, outsider.why))
        loans.give_back()
        return scheduler.count_one()


@functools.lru_cache(maxsize=256)
def _submission(kernel: KernelReport, why: str) -> Submission:
    return Submission(1, (kernel,), refusals=(Refusal(0, 0, Reason.FOREIGN_KERNEL, why),))


def _arrays_in(arguments: Sequence[Any]) -> Iterable[Array]:
    for each in arguments:
        yield from [each] if isinstance(each, Array) else _arrays_in(each) if isinstance(each, tuple) else ()
