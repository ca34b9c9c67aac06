"""Chooses where a block kernel needs barriers between its members, and so which of them can share memory."""

import itertools
from dataclasses import dataclass, field

from kfuse.fusion import legality
from kfuse.fusion.cell_space import Order
from kfuse.fusion.emission.shared_memory import lay_out_variables
from kfuse.fusion.group import Group
from kfuse.fusion.launch import Buffer
from kfuse.fusion.placement import PlacedAccess, Placement

_WORTH_A_BARRIER = 8 * 1024  # of shared memory: beyond this it starts to limit how many blocks are resident


@dataclass
class Phases:
    """The parts of a block kernel between the barriers that fusion adds."""

    barriers: set[int] = field(default_factory=set)
    """The members in front of which the block waits."""
    variables: dict[int, dict[str, int]] = field(default_factory=dict)
    """Where each member's shared variables lie."""
    shared_bytes: int = 0


def plan_phases(group: Group) -> Phases:
    """Put a barrier only where legality objects to its absence, or where it lets a member reuse much shared memory."""
    phases, used = Phases(), 0
    since_barrier: list[Placement] = []
    for index, placement in enumerate(group.placements):
        if placement.inside is not None:
            continue
        stage = [each for each in group.placements if group.stage(each) == index]
        end = lay_out_variables(placement.member, used)[1]
        if (0 < used < end and end > _WORTH_A_BARRIER) or not _can_follow(group, since_barrier, stage):
            phases.barriers.add(index)
            since_barrier, used = [], 0
        since_barrier += stage
        phases.variables[index], used = lay_out_variables(placement.member, used)
        phases.shared_bytes = max(phases.shared_bytes, used)
    return phases


def _can_follow(group: Group, earlier: list[Placement], later: list[Placement]) -> bool:
    """Whether members keep their order behind others with no barrier in between."""
    pairs = itertools.product(earlier, later)
    in_program_order = (pair for pair in pairs if group.placements.index(pair[0]) < group.placements.index(pair[1]))
    return not any(legality.lost_conflict(*pair, group.order(*pair, barrier=False)) for pair in in_program_order)


def crossing_buffers(group: Group) -> set[Buffer | None]:
    """Return the buffers on which two threads, or two steps of a loop, may conflict; within one member too."""
    accesses = [each for placement in group.placements for each in placement.accesses]
    crossing: set[Buffer | None] = set()
    for first, second in itertools.combinations_with_replacement(accesses, 2):
        is_open = (
            first.access.may_conflict(second.access) and not {first.access.buffer, second.access.buffer} <= crossing
        )
        if is_open and not legality.is_ordered(first, second, _register_scope(group, first, second)):
            crossing |= {first.access.buffer, second.access.buffer}
    return crossing


def _register_scope(group: Group, first: PlacedAccess, second: PlacedAccess) -> Order:
    """Return the pairs of cells between which a register can hand a value on. In a loop, it lasts for one step."""
    loop = first.placement.inside
    is_looping = second.placement.inside is loop or (second.placement is loop and second.in_iteration is not None)
    return group.space.same_cell if loop is not None and is_looping else group.space.same_thread
