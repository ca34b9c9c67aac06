"""Places a stencil's members on tiles of its last member, each of which recomputes what it reads."""

from collections.abc import Iterator

from kfuse.fusion import cost, legality
from kfuse.fusion.cell_space import CellSpace
from kfuse.fusion.group import Group
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.budgets import OverBudgetError, budget
from kfuse.fusion.launch import Buffer
from kfuse.fusion.members import Member
from kfuse.fusion.placement import Placement, Turn
from kfuse.fusion.refusal import PROOF_OVER_BUDGET, Objection, Reason
from kfuse.fusion.schedule.growth import EMPTY, Rejection, first_legal
from kfuse.fusion.schedule.work import WorkBudget, steps_to_place, steps_to_recompute
from kfuse.fusion.search.following import follow, recompute
from kfuse.fusion.search.tiles import propose_tiling
from kfuse.fusion.target import Target
from kfuse.memos import memoized

_PLACEMENT_BUDGET = 4  # a recomputed member has many turns


def arrange(
    members: tuple[Member, ...], private: frozenset[Buffer], target: Target, work: WorkBudget
) -> Group | Objection:
    """Return the members as one group in which each cell has its own copy of the `private` buffers, or why not."""
    proof = tuple(member.launch for member in members), private, target.vector_bytes
    if not work.afford(proof, sum(steps_to_place(member.launch, EMPTY) for member in members)):
        return work.objection("proving more fusions")
    group = _arrange(members, private, target)
    if isinstance(group, Group):
        work.charge(("recomputed", proof), steps_to_recompute(group))
    else:
        work.charge_failure(proof, group)
    return group


@memoized(64)
def _arrange(members: tuple[Member, ...], private: frozenset[Buffer], target: Target) -> Group | Objection:
    """Place members, the last first: on a tile, beside what is placed, or wherever their results are read."""
    group = EMPTY
    in_memory = [access for member in members for access in member.accesses if access.buffer not in private]
    try:
        for member in reversed(members):
            with budget(_PLACEMENT_BUDGET):
                if group is EMPTY:
                    group = Group(CellSpace(member.rank), (), private)
                    proposals = iter([propose_tiling(member, in_memory, target.vector_bytes)])
                else:
                    proposals = _proposals(member, group)
                grown = first_legal(group, proposals, 0)
            if not isinstance(grown, Group):
                missing = Objection(Reason.NO_PLACEMENT, f"no tile suits {member.name}")
                return grown.objection if isinstance(grown, Rejection) else missing
            if objection := cost.check_size(group := grown, target):
                return objection
    except OverBudgetError:
        return PROOF_OVER_BUDGET
    return group


def _proposals(member: Member, group: Group) -> Iterator[Placement]:
    cells = sets.box(group.bounds)
    if legality.is_recomputable(member, group.private):
        reads = [each for placement in group.placements for each in placement.accesses if each.access.reads]
        writes = [access for access in member.accesses if access.writes]
        readers = [
            (write, each)
            for write in writes
            for read in reads
            if write.may_overlap(read.access)
            for each in read.in_turns
        ]
        yield recompute(member, readers, sets.centre(group.bounds), cells)
        return
    anchor = group.placements[-1]
    if member.rank == anchor.member.rank:
        yield Placement(member, tuple(Turn.on(member, turn.point, group.space.cells) for turn in anchor.turns))
    yield from follow(member, group.placements, cells)
