"""Says which launches did not run, when a submission fails on its way."""

import itertools
from collections.abc import Iterable, Sequence

from kfuse.errors import DeviceError
from kfuse.scheduler.commands import Command
from kfuse.scheduler.memory import Allocation, AllocationError
from kfuse.scheduler.prepared import ReadyPlan


def not_run(plan: ReadyPlan, allocations: Sequence[Allocation], failure: AllocationError) -> set[int]:
    """Return the positions of a plan's launches that an allocation stopped: it is made before its first segment."""
    kernels = 0
    for segment in plan.segments:
        if any(failure.is_of(allocations[buffer]) for buffer in segment.buffers):
            break
        kernels += len(segment.chain.calls)
    else:  # KFUSE_VERIFY also allocates temporaries
        kernels = 0
    return {position for kernel in plan.submission.kernels[kernels:] for position in kernel.members}


def describe(commands: Sequence[Command], lost: Iterable[int]) -> str:
    """Positions count from the first command of the submission."""
    runs = []
    for _, numbered in itertools.groupby(enumerate(sorted(lost)), lambda pair: pair[1] - pair[0]):
        run = [position for _, position in numbered]
        names = ", ".join(dict.fromkeys(commands[position][0].launcher.kernel.name for position in run))
        runs.append(f"{run[0]}{f' to {run[-1]}' * (len(run) > 1)} ({names})")
    return f"Of the {len(commands)} launches that were pending, counted from 0, these did not run: {', '.join(runs)}"


def error_for(failure: AllocationError, commands: Sequence[Command], lost: Iterable[int]) -> DeviceError:
    return DeviceError(f"{failure}. {describe(commands, lost)}. The queue is still usable")
