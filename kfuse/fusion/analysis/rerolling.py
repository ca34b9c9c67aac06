"""Rolls a loop that a compiler has unrolled, and its remainder, back into one loop that does the same in one launch.

The runs of all the copies are numbered in each thread's own order (`iterations`). The new body is then built from all
copies at once: an operand is accepted only if in every copy it is the same value from outside, the same linear function
of the number, the same access of that copy, the state of the same accumulator (`accumulators`), or the same operation
on accepted operands. So iteration n makes the accesses of run n, in the same order and with the same values.

Each copy must lie in one block. Bodies that branch, or whose accesses were reordered between copies, are left alone.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from kfuse.fusion.analysis.accumulators import Accumulator
from kfuse.fusion.analysis.copies import Region, find_regions, is_event
from kfuse.fusion.analysis.evaluation import Evaluation
from kfuse.fusion.analysis.footprint import Footprint
from kfuse.fusion.analysis.integers import operation
from kfuse.fusion.analysis.iterations import Iterations, UnprovedError, require
from kfuse.fusion.analysis.summary import Code
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.budgets import OverBudgetError, budget
from kfuse.fusion.isl.sets import Form
from kfuse.ir.builder import Builder
from kfuse.ir.edit import remove_dead_code
from kfuse.ir.model import Block, Instruction, Module
from kfuse.ir.types import I32, I64, Int
from kfuse.ir.values import TRUE, Local, Value, integer

_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "smin", "smax", "umin", "umax", "fadd", "fmul", "fma"})

Counterparts = tuple[Value, ...]
"""What stands in the same place in each copy."""


def reroll(footprint: Footprint) -> Footprint:
    """Return the footprint of code that does the same in this launch. It is the same object if nothing was rolled.

    Its grid is split if only that makes its offsets linear, as for a kernel that was never unrolled.
    """
    code, evaluation = footprint.code, footprint.evaluation
    for region in find_regions(code):
        with suppress(UnprovedError, OverBudgetError, RecursionError):
            with budget():
                if not evaluation.grid.split:  # with `tid` and `ctaid` apart, indices are linear in them
                    grid = replace(evaluation.grid, split=True)
                    evaluation = Evaluation(code, footprint.summary.fatal, grid, evaluation.inputs)
                module = _Roller(code, region, evaluation).roll()
            rolled = footprint.of_variant(module)
            if not _is_linear(rolled):
                apart = replace(footprint, evaluation=evaluation).of_variant(module)
                rolled = apart if _is_linear(apart) else rolled
            if rolled is not None:
                return reroll(rolled)
    return footprint


def _is_linear(footprint: Footprint | None) -> bool:
    if footprint is None:
        return False
    return all(sets.as_linear(access.offset) for access in footprint.accesses if access.offset is not None)


class _Roller:
    """Builds the rolled loop in a copy of the module, and raises `UnprovedError` at the first thing that differs."""

    def __init__(self, code: Code, region: Region, evaluation: Evaluation) -> None:
        self._code, self._region, self._evaluation = code, region, evaluation
        self._iterations = Iterations(region, code.flow, evaluation)
        self._module = code.module.copy()
        self._builder = Builder(self._module.entry)
        self._blocks = {block.label: block for block in self._module.entry.blocks}
        self._number = Instruction("phi", I64, self._builder.fresh("iteration"))
        self._states = {
            phi.result: Instruction("phi", phi.type, self._builder.fresh("state"))
            for phi in code.flow.blocks[region.main.header].phis
            if not code.integers.is_knowable(phi.result)
        }
        """The new phi for each accumulator of the main loop."""
        self._leader = next(n for n, copy in enumerate(region.copies) if copy.label in region.main.blocks)
        self._inputs: dict[Value, Counterparts] = {}
        self._merged: dict[Counterparts, Value] = {}
        self._forms: list[Form] = []
        self._coordinates: dict[int, Value] = {}

    def roll(self) -> Module:
        builder, region = self._builder, self._region
        start = self._blocks[region.start]
        start.instructions.pop()
        before, body, leave, after = map(builder.new_block, ("rolled.enter", "rolled", "rolled.exit", "rolled.done"))
        builder.block = body
        body.instructions += [self._number, *self._states.values()]
        for accesses in zip(*(copy.accesses for copy in region.copies), strict=True):
            results = tuple(each.result for each in accesses if each.name)
            self._merged[results] = self._repeat(accesses)
        outputs = {phi: self._outputs(phi) for phi in self._states}
        updated = {phi: self._merge(outputs[phi]) for phi in self._states}
        accumulators = {phi: self._prove_accumulator(phi, outputs[phi]) for phi in self._states}

        guards, following = self._iterations.guards(self._forms), builder.binary("add", self._number.result, 1)
        builder.branch(self._exists(guards, following), body, leave)
        self._number.operands, self._number.labels = [integer(I64, 0), following], [before.label, body.label]
        builder.block = start
        builder.branch(self._exists(guards, integer(I64, 0)), before, after)

        finals = {}
        for phi, state in self._states.items():
            initial = accumulators[phi].initial
            state.operands, state.labels = [initial, updated[phi]], [before.label, body.label]
            builder.block = leave
            last = builder.phi([(updated[phi], body)])
            builder.block = after
            finals[accumulators[phi]] = builder.phi([(initial, start), (last, leave)])
        for source, target in ((before, body), (leave, after), (after, self._blocks[region.end])):
            builder.block = source
            builder.jump(target)
        self._replace_region(after, finals)
        return self._module

    def _replace_region(self, after: Block, finals: dict[Accumulator, Value]) -> None:
        region, function = self._region, self._module.entry
        for phi in self._blocks[region.end].phis:
            incoming = dict(zip(phi.labels, phi.operands, strict=True))
            ours = {label: incoming.pop(label) for label in (region.start, *region.blocks) if label in incoming}
            choices = [
                final
                for accumulator, final in finals.items()
                if all(accumulator.is_latest(value, source, region.end) for source, value in ours.items())
            ]
            choices = choices or list(set(ours.values()))
            require(len(choices) == 1)
            kept = [pair for pair in zip(phi.operands, phi.labels, strict=True) if pair[1] in incoming]
            phi.operands = [*(value for value, _ in kept), choices[0]]
            phi.labels = [*(label for _, label in kept), after.label]
        function.blocks = [block for block in function.blocks if block.label not in region.blocks]
        require(not any(self._is_inside(value) for each in function.instructions() for value in each.uses()))
        remove_dead_code(function)

    # The body

    def _merge(self, values: Counterparts) -> Value:
        if values not in self._merged:
            self._merged[values] = self._build(values)
        return self._merged[values]

    def _build(self, values: Counterparts) -> Value:
        leader = values[self._leader]
        require(all(value.type == leader.type for value in values))
        if len(set(values)) == 1 and not self._is_inside(leader):
            return leader
        if isinstance(leader, Local) and leader in self._states:
            require(self._inputs.setdefault(leader, values) == values)
            return self._states[leader].result
        is_index = isinstance(leader.type, Int) and 1 < leader.type.bits <= 64
        if is_index and all(map(self._code.integers.is_knowable, values)) and (form := self._iterations.form(values)):
            self._forms.append(form)
            return self._builder.resize(self._compute(form, self._number.result), leader.type)
        sources = [source for value in values if (source := self._code.integers.source(value))]
        require(len(sources) == len(values) and not any(each.opcode == "phi" or is_event(each) for each in sources))
        return self._repeat(sources)

    def _repeat(self, instructions: Sequence[Instruction]) -> Value:
        """Build the one instruction that stands for one in each copy."""
        model = instructions[self._leader]
        require(all(_operator(each) == _operator(model) for each in instructions))
        rows = [list(each.operands) for each in instructions]
        if operation(model) in _COMMUTATIVE:  # compilers order these operands by where they are defined
            shapes = [list(map(copy.shape, row[:2])) for copy, row in zip(self._region.copies, rows, strict=True)]
            for row, shape in zip(rows, shapes, strict=True):
                if shape != shapes[self._leader]:
                    row[0], row[1] = row[1], row[0]
        operands = [self._merge(column) for column in zip(*rows, strict=True)]
        align = min((each.align for each in instructions if each.align), default=None)
        flags = tuple(flag for flag in model.flags if all(flag in each.flags for each in instructions))
        return self._builder.emit(replace(model.copy(), name=None, operands=operands, align=align, flags=flags))

    def _outputs(self, phi: Local) -> Counterparts:
        """Guess what each copy leaves in an accumulator: the value that is shaped like the main loop's last."""
        flow, main = self._code.flow, self._region.main
        source = self._code.integers.definitions[phi.name]
        last = [copy for copy in self._region.copies if copy.label in main.blocks][-1]
        shape = last.shape(source.operands[source.labels.index(main.latches[0])])
        outputs: list[Value] = []
        for copy in self._region.copies:
            results = (each.result for each in flow.blocks[copy.label].instructions if each.name)
            outputs += [result for result in results if copy.shape(result) == shape][:1]
        require(shape is not None and len(outputs) == len(self._region.copies))
        return tuple(outputs)

    def _prove_accumulator(self, phi: Value, outputs: Counterparts) -> Accumulator:
        require(phi in self._inputs)
        return Accumulator(self._region, self._code.flow, self._evaluation, self._inputs[phi], outputs)

    def _is_inside(self, value: Value) -> bool:
        source = self._code.integers.source(value)
        return source is not None and self._code.flow.home[source] in self._region.blocks

    # Indices

    def _exists(self, guards: list[Form], number: Value) -> Value:
        holds = TRUE
        for guard in guards:
            test = self._builder.compare("sge", self._compute(guard, number), 0)
            holds = test if holds == TRUE else self._builder.binary("and", holds, test)
        return holds

    def _compute(self, form: Form, number: Value) -> Value:
        total = integer(I64, form.constant)
        for axis, factor in enumerate(form.coefficients):
            if factor:
                coordinate = number if axis == self._iterations.rank - 1 else self._coordinate(axis)
                total = self._builder.binary("add", total, self._builder.binary("mul", coordinate, factor))
        return total

    def _coordinate(self, axis: int) -> Value:
        """Return a coordinate of the thread, or the counter of a loop around the region."""
        if axis not in self._coordinates:
            resume, self._builder.block = self._builder.block, self._blocks[self._region.start]
            depth = axis - self._evaluation.grid.rank
            self._coordinates[axis] = self._read_id(axis) if depth < 0 else self._count(depth)
            self._builder.block = resume
        return self._coordinates[axis]

    def _read_id(self, axis: int) -> Value:
        grid = self._evaluation.grid
        for name, index in ((name, index) for name in ("tid", "ctaid") for index in range(3)):
            if grid.register(name, index, grid.rank).is_equal(sets.coordinate(grid.rank, axis)):
                register = self._builder.call(I32, f"llvm.nvvm.read.ptx.sreg.{name}.{'xyz'[index]}")
                return self._builder.resize(register, I64)
        return integer(I64, 0)  # the launch has one thread

    def _count(self, depth: int) -> Value:
        flow = self._code.flow
        loop = flow.nest(self._region.start)[depth]
        counter = Instruction("phi", I64, self._builder.fresh("count"), labels=[*flow.graph.predecessors(loop.header)])
        following = Instruction("add", I64, self._builder.fresh("count"), [counter.result, integer(I64, 1)])
        counter.operands = [following.result if label in loop.blocks else integer(I64, 0) for label in counter.labels]
        header = self._blocks[loop.header]
        header.instructions[len(header.phis) : len(header.phis)] = [counter, following]
        return counter.result


def _operator(instruction: Instruction) -> tuple[object, ...]:
    """Return all that gives an instruction its meaning, but for its operands and for what it merely promises."""
    each = instruction
    access = each.ordering, each.invariant
    return each.opcode, each.type, each.predicate, each.element, each.indices, each.callee, len(each.operands), access
