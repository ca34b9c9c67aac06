"""Whether a repeat's launches may all be taken for its last period, which is what tiles run again and again.

They differ from that in three ways: each period has its own temporaries, it may make a new array for the next period,
and some pointers move along a series. They also show which bytes exist for a tile to load.
"""

from collections.abc import Sequence

from kfuse.fusion.accesses import accesses_of, lies_within
from kfuse.fusion.bounds import reach_in_guessed
from kfuse.fusion.launch import Address, Batch, Buffer, Launch
from kfuse.fusion.liveness import Liveness, reads_from_before
from kfuse.fusion.refusal import Objection, Reason
from kfuse.fusion.search.periods import Repeat
from kfuse.fusion.time_loop import TimeLoop

Lives = dict[Buffer, tuple[int, Buffer] | None]
"""For a buffer that gives way to others: its number among them, and the one that stands for all."""


def check_repeat(loop: TimeLoop, repeat: Repeat, launches: Sequence[Launch], liveness: Liveness) -> Objection | None:
    """Refuse unless every period does what the last does. `loop` is that period, and must be legal."""
    if (lives := _lives(repeat, launches)) is None or not _hands_on_whole_arrays(loop, repeat, launches, lives):
        return Objection(Reason.NO_PLACEMENT, "its steps hand each other new arrays that they do not use whole")
    for sweep, access, field in loop.uses:
        if access.buffer in repeat.temporaries and (field is None or not loop.live_in[field].is_empty()):
            return Objection(Reason.NO_PLACEMENT, f"{sweep.turn.member.name} uses a new array that fits no grid")
    for position in repeat.positions[: -len(repeat.period)]:
        writes = (
            each for each in accesses_of(launches[position]) if each.writes and each.buffer and lives[each.buffer]
        )
        if not all(liveness.is_dead(position, each, repeat.positions) for each in writes):
            return Objection(Reason.NO_PLACEMENT, f"each step's result of {launches[position].kernel.name} is kept")
    return _check_moving(loop) or _check_speculation(loop, [launches[each] for each in repeat.positions])


def _lives(repeat: Repeat, launches: Sequence[Launch]) -> Lives | None:
    """Return None unless each such buffer has one name, and is used only after the one before it."""
    lives: Lives = {}
    entering, length, latest = dict(repeat.entering), len(repeat.period), dict[Buffer, tuple[int, int]]()
    for position in repeat.positions:
        period, stage = divmod(position - repeat.start, length)
        in_the_last = launches[repeat.positions[stage - length]].inputs
        for index, (own, common) in enumerate(zip(launches[position].inputs, repeat.period[stage].inputs, strict=True)):
            if not (isinstance(own, Address) and isinstance(common, Address)):
                continue
            life, name = None, common.buffer
            if name in repeat.temporaries or name in entering:
                life = period + (name in entering and in_the_last[index] == common), name
                number, since = latest.get(name, (life[0], -1))
                if life[0] < number or (life[0] > number and position == since):
                    return None
                latest[name] = life[0], position
            is_in_place = own.offset == common.offset or (stage, index) in repeat.moving
            if lives.setdefault(own.buffer, life) != life or not is_in_place or (life is None and own.buffer != name):
                return None
    numbered = list(filter(None, lives.values()))
    is_entered = all(lives.get(first) == (0, name) for name, first in repeat.entering)
    return lives if is_entered and len(set(numbered)) == len(numbered) else None


def _hands_on_whole_arrays(loop: TimeLoop, repeat: Repeat, launches: Sequence[Launch], lives: Lives) -> bool:
    """Whether each array that a period makes for the next is written before it is read, and then read whole.

    The first pass loads the oldest as it would any other, so that must certainly be as large.
    """
    if not (entering := dict(repeat.entering)):
        return True
    for _, access, field in loop.uses:
        is_whole = field and field not in loop.masked and loop.live_in[field].is_equal(loop.written[field])
        if access.buffer in entering and not is_whole:
            return False
    own = tuple(launches[position] for position in repeat.positions)
    for field in (each for each in loop.fields if each.buffer in entering):
        first = [each for launch in own for each in accesses_of(launch) if each.buffer == entering[field.buffer]]
        start, last = field.span(loop.live_in[field])
        if any(each.writes for each in first) or not lies_within((start, last + field.type.size - 1), first):
            return False
    unwritten = (lives[each.buffer] for each in reads_from_before(Batch(own)) if each.buffer)
    return not any(life and life[0] and life[1] in entering for life in unwritten)


def _check_moving(loop: TimeLoop) -> Objection | None:
    """The proof has seen such a pointer at one place only. So nothing may write there, and no read be speculated."""
    written = {access.buffer for member in loop.members for access in member.accesses if access.writes}
    for stage, index in loop.moving:
        member = loop.stages[stage].member
        for access in member.accesses:
            if access.pattern is None or access.pattern.site.origin != index:
                continue
            is_certain = access.offset is None or access.pattern.may.is_subset(access.pattern.must)
            if access.buffer in written or not is_certain:
                detail = f"{member.name} takes another part of {member.array_of(access)} in each step"
                return Objection(Reason.NO_PLACEMENT, detail)
    return None


def _check_speculation(loop: TimeLoop, launches: Sequence[Launch]) -> Objection | None:
    """A tile loads what may be read or masked in any case, so those bytes must exist.

    They do between two that are certainly touched, and wherever each run of the plan tests its allocations.
    """
    accesses = [access for member in loop.members for access in member.accesses]
    tested = {buffer: range(start, stop) for buffer, start, stop in reach_in_guessed(dict.fromkeys(launches))[0]}
    for sweep, access, field in loop.uses:
        member, same = sweep.turn.member, (each for each in accesses if each.buffer == access.buffer)
        if access.buffer is None or member.offset(access) is None or not (access.reads or field in sweep.masked):
            continue
        is_tested = all(end in tested.get(access.buffer.number, ()) for end in access.span)
        if not is_tested and not lies_within(access.span, same):
            verb = "reads" if access.reads else "writes"
            detail = f"whether {member.name} {verb} {member.array_of(access)} depends on data"
            return Objection(Reason.NO_PLACEMENT, detail)
    return None
