"""Runs several steps of each time loop in one kernel, on tiles that overlap."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kfuse.fusion import cost, loop_legality
from kfuse.fusion.accesses import BufferAccess, accesses_of
from kfuse.fusion.emission.scalars import columns_of
from kfuse.fusion.emission.tiles.kernel import Tiling, emit_tiles
from kfuse.fusion.emission.tiles.shape import TileShape
from kfuse.fusion.emission.writer import Draft
from kfuse.fusion.halos import halos_of
from kfuse.fusion.isl.budgets import OverBudgetError, budget
from kfuse.fusion.launch import Launch
from kfuse.fusion.members import Member, members_of
from kfuse.fusion.refusal import PROOF_OVER_BUDGET, Objection, Reason
from kfuse.fusion.repeat_legality import check_repeat
from kfuse.fusion.schedule.growth import why_unplaceable
from kfuse.fusion.schedule.passes import Pass, depths, passes_of, scratch_bytes_of
from kfuse.fusion.schedule.recurrences import loop_in_threads
from kfuse.fusion.schedule.unit import Node, Remark, Unit
from kfuse.fusion.schedule.work import WorkBudget, steps_to_compile_tile, steps_to_place_on_a_lattice
from kfuse.fusion.search.fields import propose_fields
from kfuse.fusion.search.periods import Repeat, by_colours, find_repeats
from kfuse.fusion.search.sweeps import propose_loop
from kfuse.fusion.search.temporaries import with_temporaries
from kfuse.fusion.target import Target
from kfuse.fusion.tile_cost import TileCost, shapes_for
from kfuse.fusion.time_loop import MOST_PERIODS, Field, TimeLoop
from kfuse.fusion.tolerance import check_tolerant
from kfuse.memos import memoized

_PROOF_BUDGET = _EMISSION_BUDGET = 20
_MOST_TABLE_BYTES = 4000
_MOST_SHAPES, _DEPTHS_OF_THE_BEST, _DEPTHS_OF_A_RIVAL = 3, 3, 2
_CLOSE = 1.2  # the estimates are no better than this
_SHARE_FOR_RIVALS = 0.3
_LEAST_GAIN = 1.2  # over the launches as written
_GAIN_WITHIN_A_STEP = 1.25  # what the later stages would get from a step of several launches
_HARMLESS_SPILLS, _HARMLESS_IN_A_STREAM = 640, 128  # in bytes; they are in the body for the edges


class _Option(NamedTuple):
    seconds: float
    tile: TileCost
    counts: list[int]
    """Numbers of passes, the best first."""


def tile_loops(unit: Unit) -> None:
    """On a GPU, make a node of each recurrence and of each loop that gains from tiles. Note why any other gets none."""
    work = unit.work.apart()
    for repeat in find_repeats(unit.launches, unit.liveness.dying) if unit.target.is_gpu else ():
        try:
            if not isinstance(outcome := loop_in_threads(repeat, unit), Node):
                outcome = _tile(repeat, unit, work) or outcome
            if isinstance(outcome, Objection) and (longer := by_colours(repeat, unit.launches)):
                outcome = _tile(longer, unit, work) or outcome
        except OverBudgetError:
            outcome = PROOF_OVER_BUDGET
        if isinstance(outcome, Node):
            unit.loops |= dict.fromkeys(outcome.positions, outcome)
        elif outcome is not None:
            unit.remarks.append(Remark(repeat.positions, f"the loop is not tiled: {outcome.detail}"))


def _tile(repeat: Repeat, unit: Unit, work: WorkBudget) -> Node | Objection | None:
    """Return a loop's passes, or why it has none. Return None if no thread needs another's result."""
    for launch in repeat.period:
        if objection := why_unplaceable(launch, unit.target):
            return objection
    if not work.afford(repeat.period, steps_to_place_on_a_lattice(repeat.period)):
        return work.objection("proving that tiles can run it")
    loop = _on_a_lattice(repeat._replace(start=0, periods=1, entering=frozenset()))
    if not isinstance(loop, TimeLoop) or not loop.renamed or not any(map(any, halos_of(loop)[1])):
        return loop if isinstance(loop, Objection) else None
    if objection := check_repeat(loop, repeat, unit.launches, unit.liveness):
        return objection
    if not (options := _options(loop, repeat, unit.target, work)):
        if any(_times(tile, repeat) for tile in shapes_for(loop, unit.target)):
            return work.objection("compiling its tiles")
        return Objection(Reason.TOO_LARGE, "no tile has room for its arrays and their halo")
    target = cost.in_a_graph(unit.target) if unit.is_recorded else unit.target
    phases = (list(dict.fromkeys(sweep.turn.member for sweep in phase)) for phase in loop.phases)
    apart = repeat.periods * sum(cost.seconds_on_its_threads(each, repeat.temporaries, target) for each in phases)
    least_gain = _LEAST_GAIN * (_GAIN_WITHIN_A_STEP if len(loop.phases) > repeat.steps_in_a_period else 1)
    if options[0].seconds * least_gain > apart:
        times = f"about {1e6 * options[0].seconds:.0f} us, against {1e6 * apart:.0f} us as written"
        return Objection(Reason.SLOWER, f"tiles would gain too little: {times}")
    return _with_rivals(options, repeat, unit, work)


def _options(loop: TimeLoop, repeat: Repeat, target: Target, work: WorkBudget) -> list[_Option]:
    """Return the best block for each thread's share of a tile, the quickest first."""
    options: dict[tuple[TileShape, int], _Option] = {}
    tiles = (
        tile for tile in shapes_for(loop, target) if steps_to_compile_tile(tile.code_size) <= work.steps_per_kernel
    )
    timed = (
        _Option(times[0][0], tile, [count for _, count in times]) for tile in tiles if (times := _times(tile, repeat))
    )
    for option in sorted(timed, key=lambda option: option.seconds):
        options.setdefault((option.tile.shape._replace(threads=()), option.tile.unrolled), option)
    return list(options.values())


def _times(tile: TileCost, repeat: Repeat) -> list[tuple[float, int]]:
    """Return the time that each even number of passes takes, with that number, the quickest first."""
    deepest = min(MOST_PERIODS, _MOST_TABLE_BYTES // max(8 * len(columns_of(tile.loop.members, tile.loop.moving)), 1))
    by_depth = {-(-repeat.periods // count): count for count in reversed(range(2, repeat.periods + 1, 2))}
    counts = (count for depth, count in by_depth.items() if tile.unrolled <= depth <= deepest)
    times = ((sum(map(tile.seconds, depths(repeat.periods, count))), count) for count in counts)
    return sorted(each for each in times if each[0] < math.inf)


def _with_rivals(options: list[_Option], repeat: Repeat, unit: Unit, work: WorkBudget) -> Node | Objection:
    """Write the best tiles that do not spill, a few at a time and as far as the budget goes."""
    loop, objection = options[0].tile.loop, work.objection("compiling its tiles")
    kept, options = _kept(loop, repeat, unit), options[:_MOST_SHAPES]
    at_once = _shapes_at_once(options, unit)
    while written := list(_close_to_the_best(options[:at_once], repeat, kept, work)):
        unit.compile_ahead([draft for _, draft, _ in written])
        rivals, options = list[tuple[Pass, ...]](), options[len(written) :]
        for tiling, draft, counts in written:
            kernel = draft.finish()
            harmless = _HARMLESS_IN_A_STREAM if tiling.shape.planes else _HARMLESS_SPILLS
            if (assembled := unit.assemble(kernel.module)) and assembled.spilled_bytes > harmless:
                objection = Objection(Reason.SPILLS, f"its tiles would spill {assembled.spilled_bytes} bytes")
            else:
                rivals += (tuple(passes_of(repeat, unit.launches, tiling, kernel, count)) for count in counts)
        if rivals:
            return Node(tuple(repeat.positions), passes=tuple(rivals), scratch_bytes=scratch_bytes_of(loop))
    return objection


def _shapes_at_once(options: list[_Option], unit: Unit) -> int:
    """Return how many shapes to compile side by side. The plan waits for the one with the most code.

    Only a recorded graph can afford to wait for the least promising. Otherwise that is kept in case the others fail.
    """
    *better, last = (each.tile.code_size for each in options)
    last_delays_the_plan = len(options) == _MOST_SHAPES and last > max(better, default=last)
    return len(better) if last_delays_the_plan and not unit.is_recorded else _MOST_SHAPES


def _close_to_the_best(
    options: list[_Option], repeat: Repeat, kept: tuple[Field, ...], work: WorkBudget
) -> Iterator[tuple[Tiling, Draft, list[int]]]:
    """Yield the kernels of the first options, each with the numbers of passes that are worth timing."""
    for rank, (seconds, tile, counts) in enumerate(options):
        work.share = _SHARE_FOR_RIVALS if rank else 1.0
        what, steps = (repeat.period, tile.shape, tile.unrolled), steps_to_compile_tile(tile.code_size)
        if seconds > _CLOSE * options[0].seconds or not work.afford(what, steps):
            break
        counts = counts[: _DEPTHS_OF_A_RIVAL if rank else _DEPTHS_OF_THE_BEST]
        tiling = Tiling(tile.loop, tile.shape, -(-repeat.periods // min(counts)), kept, tile.resident_blocks)
        yield tiling, _emit(tiling), counts
    work.share = 1.0


@memoized(256)
def _on_a_lattice(repeat: Repeat) -> TimeLoop | Objection | None:
    """Return the first proposal that is legal, or what is wrong with the first. Return None if there is none."""
    with budget(_PROOF_BUDGET):
        members, writes = [], [access for launch in repeat.period for access in accesses_of(launch) if access.writes]
        for launch in repeat.period:
            if not isinstance(member := _tolerant_member(launch, writes), Member):
                return member
            members.append(member)
        objections = []
        for fields in propose_fields(members, repeat.temporaries):
            loop = propose_loop(members, with_temporaries(members, fields, repeat.temporaries), repeat)
            if not (objection := loop_legality.check_loop(loop) if isinstance(loop, TimeLoop) else loop):
                return loop
            objections.append(objection)
        return next(iter(objections), None)


def _tolerant_member(launch: Launch, writes: Sequence[BufferAccess]) -> Member | Objection:
    objections = []
    for member in members_of(launch):
        if (objection := check_tolerant(member, writes)) is None:
            return member
        objections.append(objection)
    return objections[0]


def _kept(loop: TimeLoop, repeat: Repeat, unit: Unit) -> tuple[Field, ...]:
    """Return the fields that are not renamed, and that somebody may read after the loop."""
    last_period = repeat.positions[-len(loop.stages) :]
    writes = ((last_period[stage], access, field) for stage, access, field in loop.writes if field not in loop.renamed)
    live = (field for at, access, field in writes if not unit.liveness.is_dead(at, access, repeat.positions))
    return tuple(dict.fromkeys(live))


@memoized(64)
def _emit(tiling: Tiling) -> Draft:
    with budget(_EMISSION_BUDGET):
        return emit_tiles(tiling)
