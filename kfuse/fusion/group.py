"""Groups of launches that are proved to run as one kernel, and how they grow."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

from kfuse.fusion import cost, legality, sets
from kfuse.fusion.analysis.footprint import footprint_of
from kfuse.fusion.analysis.summary import Freedom, summary_of
from kfuse.fusion.launch import Launch
from kfuse.fusion.members import members_of
from kfuse.fusion.placement import Placement
from kfuse.fusion.proposals import propose
from kfuse.fusion.refusal import Objection, Reason
from kfuse.fusion.target import Target


@dataclass(frozen=True, eq=False)
class Group:
    """Placements in program order. A group does not know its positions, so a repeated step is proved once."""

    placements: tuple[Placement, ...] = ()


EMPTY = Group()


class Rejection(NamedTuple):
    objection: Objection
    rival: int | None = None
    """The member of the group that stands in the way, if it is one."""


def why_unplaceable(launch: Launch) -> Objection | None:
    summary, name = summary_of(launch.kernel), launch.kernel.name
    if summary.freedom is not Freedom.MAP:
        reason = Reason.BLOCK_KERNEL if summary.freedom is Freedom.BLOCK else Reason.OPAQUE_KERNEL
        return Objection(reason, f"{name} has {summary.constraint}")
    if footprint_of(launch) is None:
        return Objection(Reason.BUDGET, f"the indices of {name} are too intricate to analyse")
    return None


@functools.lru_cache(maxsize=4096)
def extend(group: Group, launch: Launch, index: int, target: Target) -> Group | Rejection:
    """Return the group with a placeable launch as its member `index`, or the first proposal's rejection."""
    rejections = []
    try:
        with sets.budget():
            for member in members_of(launch):
                for placement in propose(member, group.placements):
                    grown = (*group.placements[:index], placement, *group.placements[index:])
                    rejection = _check(group, placement, index)
                    if rejection is None and (objection := cost.check(grown, target)):
                        rejection = Rejection(objection)
                    if rejection is None:
                        return Group(grown)
                    rejections.append(rejection)
    except sets.OverBudgetError:
        rejections.append(Rejection(Objection(Reason.BUDGET, f"placing {launch.kernel.name} took too many steps")))
    return next((each for each in rejections if each.objection.reason is not Reason.NO_PLACEMENT), rejections[0])


def _check(group: Group, placement: Placement, index: int) -> Rejection | None:
    if objection := legality.check_member(placement):
        return Rejection(objection)
    for rival, other in reversed(list(enumerate(group.placements))):
        pair = (other, placement) if rival < index else (placement, other)
        if objection := legality.check_pair(*pair):
            return Rejection(objection, rival)
    return None
