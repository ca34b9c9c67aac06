"""Makes each iteration of a grid-stride loop a thread of its own, where the kernel divides its index into coordinates.

Such an offset is linear in the digits of the index, but in no way in the thread and the iteration.
"""

from dataclasses import replace

from kfuse.fusion.analysis.effects import ITERATION
from kfuse.fusion.analysis.footprint import Footprint, analyze, divisors_of, divisors_of_pieces
from kfuse.fusion.analysis.stack import carries_on_stack
from kfuse.fusion.analysis.summary import Freedom, summarize
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.budgets import bounded
from kfuse.ir import edit
from kfuse.ir.builder import Builder
from kfuse.ir.cfg import Loop
from kfuse.ir.model import Instruction, Module
from kfuse.ir.types import I64


def flatten_grid_stride_loop(footprint: Footprint) -> Footprint:
    """Return a footprint with the same accesses, and fewer divisions. It is the same object if there is none.

    Whether the iterations of one thread depend on each other is for legality to say.
    """
    return _flattened(footprint) or footprint


@bounded(otherwise=None)
def _flattened(footprint: Footprint) -> Footprint | None:
    if not (loop := _only_loop(footprint)) or not (obscurity := _obscurity(footprint)):
        return None
    iterations, steps = _count_iterations(footprint, loop), _steps_of_counters(footprint, loop)
    if not iterations or steps is None:
        return None
    grid = replace(footprint.evaluation.grid, split=False, radices=(), iterations=iterations)
    flat = analyze(summarize(_one_iteration(footprint, loop, steps)), grid, footprint.evaluation.inputs)
    return replace(flat, looping=footprint) if flat and _obscurity(flat) < obscurity else None


def _obscurity(footprint: Footprint) -> int:
    divisors = divisors_of(footprint) | divisors_of_pieces(footprint)
    return len(divisors) + sum(each.offset is None for each in footprint.accesses)


def _only_loop(footprint: Footprint) -> Loop | None:
    """Return the loop that has all of a map's effects, if any iteration of it can run by itself."""
    summary, flow = footprint.summary, footprint.code.flow
    nests = {tuple(flow.nest(flow.home[site.instruction])[:1]) for site in summary.sites if site.writes}
    if summary.freedom is not Freedom.MAP or summary.outputs or len(nests) != 1:
        return None
    loop = next(iter(nests.pop()), None)
    return loop if loop in footprint.evaluation.countable and not carries_on_stack(footprint.code, loop) else None


def _count_iterations(footprint: Footprint, loop: Loop) -> int:
    """Return how many there are along x, if they are the first so many, and more than the threads. Otherwise 0."""
    evaluation, grid = footprint.evaluation, footprint.evaluation.grid
    points, threads = evaluation.reach[loop.header].may, grid.blocks[0] * grid.block[0]
    counter = sets.coordinate(evaluation.rank, grid.rank)
    index = grid.position(0, evaluation.rank).add(counter.scale_val(sets.val(threads)))
    _, last = sets.extent(points.apply(index.as_map())) or (0, 0)
    entering = points.intersect(counter.zero_set()).eliminate(sets.SET, grid.rank, 1)
    expected = entering.intersect(counter.nonneg_set()).intersect(sets.between(index, 0, last))
    return last + 1 if last >= threads and points.is_equal(expected) else 0


def _steps_of_counters(footprint: Footprint, loop: Loop) -> list[int] | None:
    """Return what each iteration adds to each phi of the header, or None if one of them is no counter."""
    evaluation, axis, steps = footprint.evaluation, footprint.evaluation.grid.rank, []
    points = evaluation.reach[loop.header].may
    for phi in footprint.code.flow.blocks[loop.header].phis:
        value = evaluation.value(phi.result, loop.header)
        start = sets.keep_arguments(value, axis).add_dims(sets.IN, evaluation.rank - axis)
        advance = value.sub(start)
        form = sets.linear_hull(advance.as_map().intersect_domain(points))
        step = form.coefficients[axis] if form else 0
        if not points.is_subset(advance.eq_set(sets.coordinate(evaluation.rank, axis).scale_val(sets.val(step)))):
            return None
        steps.append(step)
    return steps


def _one_iteration(footprint: Footprint, loop: Loop, steps: list[int]) -> Module:
    """Return code that starts its loop at the iteration that the grid gives, and returns where it would go round."""
    module = footprint.code.module.copy()
    builder, blocks = Builder(module.entry), {block.label: block for block in module.entry.blocks}
    header, latch = blocks[loop.header], blocks[loop.latches[0]]
    counters = list(header.phis)
    with edit.before(builder, header, header.instructions[len(counters)]):
        iteration = builder.call(I64, ITERATION)
        for phi, step in zip(counters, steps, strict=True):
            name, phi.name, back = phi.name, builder.fresh("start"), phi.labels.index(latch.label)
            del phi.operands[back], phi.labels[back]
            advance = builder.resize(builder.binary("mul", iteration, step), phi.type)
            builder.block.instructions.append(Instruction("add", phi.type, name, [phi.result, advance]))
    latch.instructions[-1] = Instruction("ret")
    edit.remove_unreachable_blocks(module.entry)
    edit.remove_dead_code(module.entry)
    return module
