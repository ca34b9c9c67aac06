"""Finds the launches that are proved to write outside an allocation, before their stretch has run.

A plan serves allocations of any size, so it only keeps the extents that it writes, and each run compares them.
"""

from collections.abc import Iterable

from kfuse.errors import DeviceError, LaunchError
from kfuse.fusion.bounds import Written
from kfuse.fusion.refusal import Objection, Reason
from kfuse.planner import client, work
from kfuse.scheduler.plans.keys import Part
from kfuse.scheduler.plans.ready import ReadyPlan

WRONG_GUESS = Objection(
    Reason.UNKNOWN_POINTER, "an address among their bytes leads outside the array that it points into"
)


class OverrunError(LaunchError, DeviceError):
    """A launch was refused. A whole program gets it as the fault of the device that it stands for."""


def fits(part: Part, plan: ReadyPlan) -> bool:
    """Whether a plan keeps within its allocations. Another library's array may be a view of more memory."""
    own = (each for each in plan.answer.plan.written if not part.allocations[each.buffer].is_imported)
    return _are_inside(part, own) and _are_inside(part, plan.answer.reached)


def _are_inside(part: Part, extents: Iterable[Written]) -> bool:
    return all(-start <= part.bases[k] <= part.allocations[k].size - stop for k, start, stop in extents)


def find_overruns(part: Part, plan: ReadyPlan) -> dict[int, OverrunError]:
    """Return the error of each launch that does not fit, by its position. A guess at its memory refuses none."""
    job, guessed = plan.key.to_request(plan.loader.device).job, plan.key.guessed_buffers()
    room = {
        buffer: range(-base, each.size - base)
        for buffer, (each, base) in enumerate(zip(part.allocations, part.bases, strict=True))
        if not each.is_imported and buffer not in guessed
    }
    found = enumerate(client.ask(work.explain_overruns, job, room), part.stretch.start)
    advice = "It was not run: check its grid, its guard and the size of the array"
    return {position: OverrunError(f"{problem}. {advice}") for position, problem in found if problem}
