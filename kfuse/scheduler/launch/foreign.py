"""Foreign kernels: those that kfuse cannot take, and that their own library runs in the queue's order."""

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
from kfuse.scheduler.graphs.param import Param, defaults
from kfuse.scheduler.launch.commands import Arguments, Command
from kfuse.scheduler.launch.launcher import launcher_for
from kfuse.scheduler.memory.allocation import Owner
from kfuse.scheduler.memory.foreign_arrays import ForeignArrays
from kfuse.scheduler.scheduler import Scheduler


class ForeignKernel(NamedTuple):
    """A launch that only its library can make."""

    name: str
    grid: Dim3
    block: Dim3
    why: str
    """A sentence that names the kernel and its library."""
    launch: Callable[[int, Sequence[Any]], object]
    """Takes a CUDA stream, and the arguments with every GPU array as a kfuse array."""
    reason: Reason = Reason.FOREIGN_KERNEL


def run_foreign(
    scheduler: Scheduler, foreign: ForeignKernel, arguments: Sequence[Any], after: Iterable[Event]
) -> Event:
    device, stream, arrays = scheduler.device, scheduler.stream, ForeignArrays(scheduler)
    if not isinstance(device, CudaDevice):
        raise LaunchError(f"{foreign.why}; that needs a GPU, and this queue is on {device.name!r}")
    taken = arrays.take(tuple(defaults(arguments)))
    allocations = [array._view.start.allocation for array in _arrays_in(taken)]
    scheduler.require_device(allocations)
    if recording := scheduler.recording:
        if any(isinstance(each, Param) for each in arguments):
            raise LaunchError(f"{foreign.why}; so a graph freezes its arguments, and it takes no Param")
        for allocation in allocations:
            allocation.expose()
            allocation.address()
        graph = capture.capture(device.context, lambda on: foreign.launch(on, taken))
        recording.keepers.append((foreign, taken))
        recording.finders |= arrays.finders
        commands = as_captured(scheduler, graph, foreign.name, foreign.why, foreign.grid, foreign.block)
        return scheduler.submit(lambda *_: commands, list(_arrays_in(taken)), after)

    sort_events(after, scheduler, None)
    with scheduler.lock:
        scheduler.adopt([*allocations, *scheduler.addresses.exposed])
        scheduler.flush("a kernel that runs through its own library")
        foreign.launch(stream.handle or 0, taken)
        COUNTERS.device_launches += 1
        kernel = KernelReport(foreign.name, (0,), (foreign.name,), foreign.grid, foreign.block, None)
        scheduler.dispatcher.report(_submission(kernel, foreign.reason, foreign.why))
        arrays.hand_back()
        return scheduler.count_one()


def as_captured(scheduler: Owner, graph: capture.Graph, name: str, why: str, grid: Any, block: Any) -> list[Command]:
    """Return the opaque command that stands in a recording for work that another library has put in a CUDA graph."""
    return Arguments(launcher_for(capture.as_kernel(graph, name, why), scheduler)).commands(grid, block)


@functools.lru_cache(maxsize=256)
def _submission(kernel: KernelReport, reason: Reason, why: str) -> Submission:
    return Submission(1, (kernel,), refusals=(Refusal(0, 0, reason, why),))


def _arrays_in(arguments: Sequence[Any]) -> Iterable[Array]:
    for each in arguments:
        yield from [each] if isinstance(each, Array) else _arrays_in(each) if isinstance(each, tuple) else ()
