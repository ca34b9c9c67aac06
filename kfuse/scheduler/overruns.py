"""Finds the launches that are proved to write outside an allocation, before anything of their batch has run.

A plan serves allocations of any size, so it only keeps the extents that it writes, and each run compares them.
"""

from collections.abc import Iterable

from kfuse.errors import DeviceError, LaunchError
from kfuse.fusion.bounds import explain_overrun
from kfuse.fusion.isl import sets
from kfuse.scheduler.memory import Allocation
from kfuse.scheduler.prepared import ReadyPlan
from kfuse.scheduler.snapshots import Part


class OverrunError(LaunchError, DeviceError):
    """A launch was refused. A whole program gets it as the fault of the device that it stands for."""


def find_overruns(parts: Iterable[Part], plans: Iterable[ReadyPlan | None]) -> dict[int, OverrunError]:
    """Return the error of each such launch, by its position."""
    errors: dict[int, OverrunError] = {}
    for part, plan in zip(parts, plans, strict=True):
        if plan is not None:
            _, _, allocations, bases = part
            for buffer, start, stop in plan.written:
                if not -start <= bases[buffer] <= allocations[buffer].nbytes - stop and _is_own(allocations[buffer]):
                    errors |= _explain(part, plan)
                    break
    return errors


def _is_own(allocation: Allocation) -> bool:
    """Another library's array may be a view of more memory."""
    return type(allocation) is Allocation


def _explain(part: Part, plan: ReadyPlan) -> dict[int, OverrunError]:
    _, start, allocations, bases = part
    pairs = enumerate(zip(allocations, bases, strict=True))
    room = {buffer: range(-base, each.nbytes - base) for buffer, (each, base) in pairs if _is_own(each)}
    with sets.LOCK:
        found = [explain_overrun(launch, room) for launch in plan.batch.launches + plan.batch.following]
    advice = "It was not run: check its grid, its guard and the size of the array"
    return {start + k: OverrunError(f"{problem}. {advice}") for k, problem in enumerate(found) if problem}
