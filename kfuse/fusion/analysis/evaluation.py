"""Runs a kernel symbolically for one launch: which threads reach each block, and what its integers are there.

The space is the thread's coordinates, then one iteration counter for each depth of loop. The counters of loops that a
block is not in are free.
"""

from collections.abc import Sequence
from typing import NamedTuple

import islpy as isl

from kfuse.fusion.analysis.arithmetic import BIT_COUNTS, Arithmetic, Truth
from kfuse.fusion.analysis.effects import thread_id
from kfuse.fusion.analysis.grid import Grid
from kfuse.fusion.analysis.integers import is_null, operation
from kfuse.fusion.analysis.summary import Code
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.coalescing import coalesce
from kfuse.ir.cfg import Loop
from kfuse.ir.model import Instruction
from kfuse.ir.types import I1, Int, Pointer
from kfuse.ir.values import Integer, Local, Value

_MOST_NESTED_GUESSES = 2
_BITWISE_TESTS = {
    ("eq", "or"): "and",
    ("ult", "or"): "and",
    ("slt", "and"): "and",
    ("slt", "or"): "or",
    ("slt", "xor"): "xor",
}
"""How a test of the bits of an operation's result follows from the same test of its operands."""


class Reach(NamedTuple):
    """Where something may run, and where it certainly does."""

    may: isl.Set
    must: isl.Set


class Evaluation:
    """`inputs` are the known values of the kernel's inputs; a pointer is 0 if it is null and 1 if it is not."""

    def __init__(self, code: Code, fatal: frozenset[str], grid: Grid, inputs: Sequence[int | None]) -> None:
        self._flow, self._integers, self._fatal = code.flow, code.integers, fatal
        self.grid, self.inputs = grid, tuple(inputs)
        self.rank = grid.rank + max((loop.depth for loop in code.flow.loops.values()), default=0)
        self.reach: dict[str, Reach] = {}
        self.countable: set[Loop] = set()
        """The loops whose number of iterations is known exactly whenever they are entered."""
        self._edges: dict[tuple[str, str], Reach] = {}
        self._values: dict[Instruction, isl.PwAff] = {}
        self._truths: dict[Instruction | tuple[str, int, Instruction, str], Truth] = {}
        self._guesses = 0
        self._nothing = sets.empty(self.rank)
        self._unknown = Arithmetic(1, self._nothing).unknown
        self._visit_region(None)

    # Control flow

    def most_trips(self, loop: Loop) -> int | None:
        """Return the most iterations that a loop may run each time it is entered, if that is bounded."""
        iterations = self.reach[loop.header].may
        extent = (0, 0) if iterations.is_empty() else sets.extent(iterations, self.grid.rank + loop.depth - 1)
        return extent and extent[1] + 1

    def edge(self, source: str, target: str) -> Reach:
        """Return where a branch goes to `target`, with the counters of the loops around `source`."""
        return self._edges[source, target]

    def _visit_region(self, region: Loop | None) -> None:
        for label in self._flow.order:
            loop = self._flow.loop_of(label)
            if loop is region:
                self._visit_block(label)
            elif loop is not None and loop.header == label and loop.parent is region:
                self._visit_loop(loop)

    def _visit_block(self, label: str) -> None:
        if label not in self.reach:
            self.reach[label] = self._entering(label)
        may, must = self.reach[label]
        branch = self._flow.blocks[label].terminator
        if len(set(branch.labels)) == 2 and branch.opcode == "br":
            truth = self.truth(branch.operands[0], label)
            for target, (holds, fails) in zip(branch.labels, (truth, truth.negated()), strict=True):
                self._edges[label, target] = Reach(*map(coalesce, (may.subtract(fails), must.intersect(holds))))
        else:
            for target in branch.labels:
                self._edges[label, target] = Reach(may, must if len(set(branch.labels)) == 1 else self._nothing)

    def _entering(self, label: str) -> Reach:
        flow = self._flow
        if label == flow.entry:
            return Reach(self.grid.threads(self.rank), self.grid.threads(self.rank))
        region = flow.loops[label].parent if label in flow.loops else flow.loop_of(label)
        above = next((each for each in flow.dominators(label) if flow.loop_of(each) is region), None)
        if above is not None and label not in self._fatal and flow.always_reaches(above, {label}, self._fatal):
            return self.reach[above]  # exact again, even after branches on data
        edges = [self._arriving(each, label) for each in flow.graph.predecessors(label)]
        return Reach(*(sets.union((edge[side] for edge in edges), self.rank) for side in (0, 1)))

    def _arriving(self, source: str, target: str) -> Reach:
        """Return where an edge is taken, without the counters of the loops that it leaves."""
        if self._flow.is_back_edge(source, target):
            return Reach(self._nothing, self._nothing)
        first = self.grid.rank + sum(target in loop.blocks for loop in self._flow.nest(source))
        return Reach(*(side.eliminate(sets.SET, first, self.rank - first) for side in self._edges[source, target]))

    def _visit_loop(self, loop: Loop) -> None:
        """Visit the body as if the loop never ended, then keep the iterations that no earlier one cuts off."""
        counter = self.grid.rank + loop.depth - 1
        entry = self._entering(loop.header)
        endless = entry.may.lower_bound_val(sets.SET, counter, sets.val(0))
        self.reach[loop.header] = Reach(endless, endless)
        self._visit_region(loop)

        again = self._edges[loop.latches[0], loop.header]
        may, must = (coalesce(endless.subtract(self._after(endless.subtract(side), counter))) for side in again)
        if may.is_subset(must):
            self.countable.add(loop)
        bounds = Reach(may, must.intersect(entry.must))

        def cut(reach: Reach) -> Reach:
            return Reach(*(coalesce(side.intersect(bound)) for side, bound in zip(reach, bounds, strict=True)))

        self.reach |= {label: cut(self.reach[label]) for label in loop.blocks}
        self._edges |= {edge: cut(reach) for edge, reach in self._edges.items() if edge[0] in loop.blocks}

    def _after(self, iterations: isl.Set, counter: int) -> isl.Set:
        """Return the iterations of the same loop that come after any of these."""
        later = isl.Map.universe(iterations.get_space().map_from_set()).order_lt(sets.IN, counter, sets.OUT, counter)
        for axis in range(counter):
            later = later.equate(sets.IN, axis, sets.OUT, axis)
        return iterations.apply(later)

    # Values

    def value(self, value: Value, user: str) -> isl.PwAff:
        """Return an integer as the block `user` sees it."""
        if isinstance(value, Integer) or is_null(value):
            return sets.constant(self.rank, value.value if isinstance(value, Integer) else 0)
        if isinstance(value, Local) and value.name in self._integers.inputs:
            if (known := self.inputs[index := self._integers.inputs[value.name]]) is not None:
                return sets.constant(self.rank, known)
            return self._unknown if (counter := self.grid.counter(index, self.rank)) is None else counter
        if (source := self._source(value, user)) is None:
            return self._unknown
        if value.type == I1:
            return self.truth(value, user).choose(sets.constant(self.rank, 1), sets.constant(self.rank, 0))
        if source not in self._values:
            self._values[source] = self._compute(source, self._flow.home[source])
        return self._values[source]

    def truth(self, value: Value, user: str) -> Truth:
        """Return a condition as the block `user` sees it."""
        if (source := self._source(value, user)) is None:
            return self._is_odd(self.value(value, user))
        if source not in self._truths:
            self._truths[source] = self._decide(source, self._flow.home[source])
        return self._truths[source]

    def _is_odd(self, value: isl.PwAff) -> Truth:
        bit = value.mod_val(sets.val(2))
        return Truth(bit.pos_set(), bit.zero_set())

    def _source(self, value: Value, user: str) -> Instruction | None:
        source = self._integers.source(value)
        if source is None or not self._integers.is_knowable(value):
            return None
        loop = self._flow.loop_of(self._flow.home[source])
        return source if loop is None or user in loop.blocks else None  # a counter means nothing outside its loop

    def _arithmetic(self, operand: Value, label: str) -> Arithmetic:
        # A loop's step may be computed in a block that has not been visited yet.
        context = self.reach[label].may if label in self.reach else self.grid.threads(self.rank)
        return Arithmetic(operand.type.bits if isinstance(operand.type, Int) else 64, context)

    def _compute(self, instruction: Instruction, label: str) -> isl.PwAff:
        if register := thread_id(instruction):
            return self.grid.register(*register, self.rank)
        if instruction.opcode == "phi":
            return self._induction(instruction, label) if label in self._flow.loops else self._join(instruction, label)
        first, *others = instruction.operands
        if instruction.opcode == "select":
            return self.truth(first, label).choose(self.value(others[0], label), self.value(others[1], label))
        value, arithmetic = self.value(first, label), self._arithmetic(first, label)
        match instruction.opcode:
            case "trunc" | "freeze":
                return value
            case "zext":
                return arithmetic.unsigned(value)
            case "sext":
                return value.neg() if first.type == I1 else arithmetic.signed(value)
        if operation(instruction) in BIT_COUNTS:
            return arithmetic.count_bits(operation(instruction), value)
        return arithmetic.apply(operation(instruction), value, self.value(others[0], label))

    def _decide(self, instruction: Instruction, label: str) -> Truth:
        operands, undecided = instruction.operands, Truth(self._nothing, self._nothing)
        match instruction.opcode:
            case "icmp":
                if isinstance(operands[0].type, Pointer) and not any(map(is_null, operands)):
                    return undecided
                constant = operands[1].value if isinstance(operands[1], Integer) else None
                if constant is not None and (test := _test_of_bits(instruction.predicate, constant)):
                    truth = self._through_logic(*test, operands[0], label)
                    return truth if test[0] == instruction.predicate else truth.negated()
                left, right = (self.value(operand, label) for operand in operands)
                return self._arithmetic(operands[0], label).compare(instruction.predicate, left, right)
            case "trunc" | "freeze":
                return self._is_odd(self.value(operands[0], label))
            case "phi":
                return undecided if label in self._flow.loops else self._is_odd(self._join(instruction, label))
            case "and" | "or" | "xor" | "select":
                return _logic(instruction.opcode, *(self.truth(operand, label) for operand in operands))
        return undecided

    def _through_logic(self, predicate: str, bound: int, value: Value, user: str) -> Truth:
        """Compare through bitwise operations, each of them once however often it is used.

        Compilers spell `a == 0 && b == 0` as `(a | b) == 0`, and `a < 256 && b < 256` as `(a | b) < 256`. Python asks
        if two signs differ as `(a ^ b) < 0`.
        """
        source = self._source(value, user)
        if source is None or (predicate, source.opcode) not in _BITWISE_TESTS:
            other = sets.constant(self.rank, bound)
            return self._arithmetic(value, user).compare(predicate, self.value(value, user), other)
        if (key := (predicate, bound, source, user)) not in self._truths:
            parts = (self._through_logic(predicate, bound, operand, user) for operand in source.operands)
            self._truths[key] = _logic(_BITWISE_TESTS[predicate, source.opcode], *parts)
        return self._truths[key]

    def _induction(self, phi: Instruction, header: str) -> isl.PwAff:
        loop = self._flow.loops[header]
        if (induction := self._integers.induction(phi, loop)) is None:
            return self._guessed_induction(phi, loop)
        step = sets.constant(self.rank, 0)
        for sign, amount in induction[1]:
            step = step.add(self.value(amount, header).scale_val(sets.val(sign)))
        counter = sets.coordinate(self.rank, self.grid.rank + loop.depth - 1)
        return self.value(induction[0], header).add(self._arithmetic(phi.result, header).apply("mul", counter, step))

    def _guessed_induction(self, phi: Instruction, loop: Loop) -> isl.PwAff:
        """Guess that the first step repeats, and keep the iterations up to which induction proves it.

        This finds counters that are narrowed and widened again on their way round the loop, and those whose last step
        is cut short so that they stop at their bound.
        """
        incoming = dict(zip(phi.labels, phi.operands, strict=True))
        following, axis = incoming.pop(loop.latches[0]), self.grid.rank + loop.depth - 1
        if len(incoming) != 1 or self._guesses >= _MOST_NESTED_GUESSES:
            return self._unknown
        start, context = self.value(incoming.popitem()[1], loop.header), self.reach[loop.header].may
        first_step = self._assuming(phi, start, following, loop.latches[0]).sub(start)
        steps = sets.extent(context.fix_val(sets.SET, axis, sets.val(0)).apply(first_step.as_map()))
        if steps is None:
            return self._unknown
        guess = start.add(sets.coordinate(self.rank, axis).scale_val(sets.val(step := max(steps, key=abs))))
        holds = self._assuming(phi, guess, following, loop.latches[0]).eq_set(sets.plus(guess, step))
        return guess.intersect_domain(coalesce(context.subtract(self._after(context.subtract(holds), axis))))

    def _assuming(self, phi: Instruction, assumed: isl.PwAff, value: Value, user: str) -> isl.PwAff:
        known = self._values, self._truths
        self._values, self._truths, self._guesses = self._values | {phi: assumed}, dict(self._truths), self._guesses + 1
        result = self.value(value, user)
        (self._values, self._truths), self._guesses = known, self._guesses - 1
        return result

    def _join(self, phi: Instruction, label: str) -> isl.PwAff:
        """Return each incoming value where no other edge may have been taken."""
        incoming = dict(zip(phi.labels, phi.operands, strict=True))
        if self._guesses and label not in self.reach:
            return self._unknown
        arrivals = {source: self._arriving(source, label).may for source in incoming if source in self._flow.blocks}
        joined = self._unknown
        for source, taken in arrivals.items():
            others = sets.union((where for other, where in arrivals.items() if other != source), self.rank)
            value = self._on_leaving(self.value(incoming[source], source), source, label)
            joined = joined.union_add(value.intersect_domain(taken.subtract(others)))
        return coalesce(joined)

    def _on_leaving(self, value: isl.PwAff, source: str, target: str) -> isl.PwAff:
        """Return a value of the last iteration of the loops that an edge leaves."""
        left = [loop for loop in self._flow.nest(source) if target not in loop.blocks]
        if not left:
            return value
        kept, edge = self.grid.rank + left[0].depth - 1, self._edges[source, target].may
        if not edge.is_subset(value.domain()):
            return self._unknown
        # Solve for the counters, then substitute. Projecting them out of the value's graph can cost isl minutes.
        counters = sets.keep_dims(edge, self.grid.rank + left[-1].depth)
        leaving = sets.lexmin(isl.Map.from_range(counters).move_dims(sets.IN, 0, sets.OUT, 0, kept))
        point = sets.stack(sets.identity(kept)).flat_range_product(leaving)
        last = sets.keep_arguments(value, sets.rank_of(counters)).pullback_pw_multi_aff(point)
        last = last.add_dims(sets.IN, self.rank - kept)
        return last if edge.is_subset(value.eq_set(last)) else self._unknown


def _test_of_bits(predicate: str, constant: int) -> tuple[str, int] | None:
    """Return a comparison or its opposite, if that only asks whether any bit, the sign or any high bit is set."""
    opposites = {"ne": ("eq", constant), "sgt": ("slt", constant + 1), "ugt": ("ult", constant + 1)}
    predicate, bound = opposites.get(predicate, (predicate, constant))
    is_a_test = bound > 0 and bound.bit_count() == 1 if predicate == "ult" else predicate in ("eq", "slt") and not bound
    return (predicate, bound) if is_a_test else None


def _logic(opcode: str, first: Truth, second: Truth, third: Truth | None = None) -> Truth:
    """Combine conditions. `a ^ b` is taken as the choice `a ? !b : b`."""
    if opcode in ("and", "or"):
        return first.both(second) if opcode == "and" else first.either(second)
    if_true, if_false = (second.negated(), second) if third is None else (second, third)
    return Truth(
        *(
            coalesce(first.true.intersect(one).union(first.false.intersect(other)).union(one.intersect(other)))
            for one, other in zip(if_true, if_false, strict=True)
        )
    )
