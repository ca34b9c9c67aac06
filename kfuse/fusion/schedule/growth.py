"""Adds one launch to a group: the search proposes, legality and cost dispose."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from kfuse.fusion import cost, legality
from kfuse.fusion.analysis.launches import footprint_of
from kfuse.fusion.analysis.summary import Freedom, summary_of
from kfuse.fusion.cell_space import ROW
from kfuse.fusion.group import Group
from kfuse.fusion.isl.budgets import OverBudgetError, bounded, budget
from kfuse.fusion.launch import Launch
from kfuse.fusion.members import Member, in_one_row, members_of
from kfuse.fusion.placement import Placement
from kfuse.fusion.refusal import Objection, Reason
from kfuse.fusion.schedule.work import WorkBudget, launches_in, steps_to_place
from kfuse.fusion.search.blocks import propose_on_blocks, space_of, whole_blocks
from kfuse.fusion.search.corners import gather, is_beyond_gathering, ties_cells
from kfuse.fusion.search.rows import propose_on_row
from kfuse.fusion.target import Target
from kfuse.memos import memoized

EMPTY = Group()
_MOST_PROPOSALS = 8
_MOST_GATHERED = 6  # members, each of which is checked again
_CONFLICTS_PER_BUDGET = 128
_MOST_BUDGETS = 8


class Rejection(NamedTuple):
    """Why a launch cannot join a group."""

    objection: Objection
    rival: int | None = None
    """The member of the group that stands in the way, if it is one."""


def why_unplaceable(launch: Launch, target: Target) -> Objection | None:
    """Return why a launch can be in no group at all, if that is so."""
    summary, name = summary_of(launch.kernel), launch.kernel.name
    if summary.freedom is Freedom.OPAQUE:
        return Objection(Reason.OPAQUE_KERNEL, f"{name} has {summary.constraint}")
    if summary.freedom is Freedom.BLOCK and not target.is_gpu:
        return Objection(
            Reason.SLOWER, f"{name} has {summary.constraint}, and on a CPU nothing inside it is vectorised"
        )
    if footprint_of(launch) is None:
        return Objection(Reason.BUDGET, f"the indices of {name} are too intricate to analyse")
    return None


def extend(group: Group, launch: Launch, index: int, target: Target, work: WorkBudget) -> Group | Rejection:
    """Return the group with a placeable launch as its member `index`, or why the best proposal fails."""
    proof = launches_in(group), launch, index
    if not work.afford(proof, steps_to_place(launch, group)):
        return Rejection(work.objection("proving more fusions"))
    grown = _extend(group, launch, index, target)
    if isinstance(grown, Rejection):
        work.charge_failure(proof, grown.objection)
    return grown


def extend_gathering(group: Group, launch: Launch, index: int, target: Target, work: WorkBudget) -> Group | Rejection:
    """As `extend`, but a few cells that conflict may become one."""
    if _is_hopeless(group, launch):
        return Rejection(Objection(Reason.NO_PLACEMENT, f"{launch.kernel.name} conflicts across too many threads"))
    grown = extend(group, launch, index, target, work)
    if isinstance(grown, Group) or grown.rival is None or group.space.threads:
        return grown
    if not work.afford(("gathering", launches_in(group), launch, index), steps_to_place(launch, group)):
        return grown
    return next(filter(None, (_with_corners(member, group, index, target) for member in members_of(launch))), grown)


@memoized(1024)
@bounded(otherwise=None)
def on_its_blocks(launch: Launch) -> Group | None:
    """Return a map as the structure of a group, if each of its threads takes several parts of its block's tile.

    Another pattern within the tile then needs a barrier, but no second kernel.
    """
    member = next(each for each in reversed(members_of(launch)) if not each.split)
    writes = [each for each in member.accesses if each.writes and member.offset(each) is not None]
    if member.is_block or len({each.buffer for each in writes}) == len(writes):
        return None
    group = Group(space_of(member))
    grown = first_legal(group, whole_blocks(member, (), group.space), 0)
    return grown if isinstance(grown, Group) else None


@memoized(4096)
def _extend(group: Group, launch: Launch, index: int, target: Target) -> Group | Rejection:
    rejections = []
    try:
        with budget():
            for member in _views(launch, group):
                space = space_of(member) if member.is_block and not group.placements else group.space
                grown = first_legal(replace(group, space=space), _proposals(member, replace(group, space=space)), index)
                if isinstance(grown, Group) and (objection := cost.check(grown, group, member, target)):
                    grown = Rejection(objection)
                if isinstance(grown, Group):
                    return grown
                rejections.append(grown or _no_proposal(member))
    except OverBudgetError:
        rejections.append(Rejection(Objection(Reason.BUDGET, f"placing {launch.kernel.name} took too many steps")))
    return _most_telling(rejections)


def _views(launch: Launch, group: Group) -> Iterator[Member]:
    is_flat = group.space.threads and all(each.member.launch.grid[1:] == (1, 1) for each in group.placements[:1])
    for member in members_of(launch):
        yield from filter(None, (is_flat and in_one_row(member), member))


def first_legal(group: Group, proposals: Iterable[Placement | None], index: int) -> Group | Rejection | None:
    """Return the group with the first legal proposal as its member `index`, or None if there is no proposal."""
    rejections: list[Rejection] = []
    for placement in itertools.islice(filter(None, proposals), _MOST_PROPOSALS):
        if placement.inside is not None and group.placements.index(placement.inside) < index:
            continue
        grown = replace(group, placements=(*group.placements[:index], placement, *group.placements[index:]))
        if (rejection := _check(grown, index)) is None:
            return grown
        is_first_conflict = rejection.rival is not None and all(each.rival is None for each in rejections)
        rejections.append(rejection)
        if is_first_conflict and _is_a_row(group) and ties_cells(placement.member, group.placements):
            break  # the other proposals would fail too, and this one says why
    return _most_telling(rejections) if rejections else None


def _is_a_row(group: Group) -> bool:
    return group.space == ROW and not group.private


@memoized(4096)
@bounded(otherwise=False)
def _is_hopeless(group: Group, launch: Launch) -> bool:
    """Whether not even gathering can place a launch. That is far quicker to see than to try every proposal."""
    views = members_of(launch)
    return _is_a_row(group) and all(not each.is_block and is_beyond_gathering(each, group.placements) for each in views)


@bounded(otherwise=None)
def _with_corners(member: Member, group: Group, index: int, target: Target) -> Group | None:
    if member.is_block or group.private or len(group.placements) > _MOST_GATHERED:
        return None
    proposals = itertools.islice(filter(None, propose_on_row(member, group.placements)), _MOST_PROPOSALS)
    placement = next((each for each in proposals if not legality.check_member(each, group.space)), None)
    if placement is None:
        return None
    placements = (*group.placements[:index], placement, *group.placements[index:])
    # Gathering breaks a row's regular shape, so it is for kernels whose time is mostly that of their launch.
    is_short = cost.is_short(replace(group, placements=placements), target)
    if not is_short or not (gathered := gather(placements, placement)):
        return None
    *beginnings, grown = (replace(group, placements=tuple(gathered[: count + 1])) for count in range(len(gathered)))
    if any(_check(each, len(each.placements) - 1) for each in (*beginnings, grown)):
        return None
    return None if cost.check(grown, group, member, target) else grown


def _proposals(member: Member, group: Group) -> Iterator[Placement | None]:
    if group.space.threads:
        yield from propose_on_blocks(member, group.placements, group.space)
    elif not member.is_block:
        yield from propose_on_row(member, group.placements)


def _check(group: Group, index: int) -> Rejection | None:
    placement = group.placements[index]
    if objection := legality.check_member(placement, group.space, group.private):
        return Rejection(objection)
    others = [other for other in group.placements if other is not placement]
    for rival, other in reversed(list(enumerate(others))):
        pair = (other, placement) if rival < index else (placement, other)
        with _pair_budget(*pair):
            if objection := legality.check_pair(*pair, group.order(*pair), group.private):
                return Rejection(objection, rival)
    return None


def _pair_budget(earlier: Placement, later: Placement) -> AbstractContextManager[None]:
    """Return a budget that grows with the conflicts, since an unrolled loop asks many easy questions."""
    pairs = itertools.product(earlier.member.accesses, later.member.accesses)
    conflicts = sum(first.may_conflict(second) for first, second in pairs)
    return budget(min(1 + conflicts // _CONFLICTS_PER_BUDGET, _MOST_BUDGETS)) if conflicts else nullcontext()


def _no_proposal(member: Member) -> Rejection:
    if member.is_block:
        needs = f"needs its own blocks of {'x'.join(map(str, member.launch.block))} threads"
        detail = f"{member.name} has {member.footprint.summary.constraint}, and {needs}"
        return Rejection(Objection(Reason.BLOCK_KERNEL, detail))
    return Rejection(Objection(Reason.NO_PLACEMENT, f"no thread of the fused kernel suits those of {member.name}"))


def _most_telling(rejections: list[Rejection]) -> Rejection:
    return next((each for each in rejections if each.objection.reason is not Reason.NO_PLACEMENT), rejections[0])
