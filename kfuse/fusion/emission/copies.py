"""A copy of a member's code, fitted to the points that it runs.

What the code gets from outside (inputs, ids, counters, addresses) becomes a free name, and is built only if it is still
used once the guards with a known outcome are gone.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable

import islpy as isl

from kfuse.fusion.analysis.effects import thread_id
from kfuse.fusion.members import Member
from kfuse.ir import edit
from kfuse.ir.builder import Builder
from kfuse.ir.model import Block, Function, Instruction
from kfuse.ir.types import Type
from kfuse.ir.values import Local, Value
from kfuse.memos import memoized


class MemberCopy(ABC):
    """A subclass says where the copy runs, and sends its accesses somewhere."""

    def __init__(self, member: Member, code: Function) -> None:
        self._member, self._code, self._editor = member, code, Builder(code)
        self._blocks = {block.label: block for block in code.blocks}
        self._twin = dict(zip(member.footprint.code.function.instructions(), code.instructions(), strict=True))
        self._free: dict[str, Callable[[], Value]] = {
            parameter.name: functools.partial(self._input, index, parameter.type)
            for index, parameter in enumerate(code.parameters)
        }
        for access in self._twin.values():
            access.invariant = False  # it was true of one kernel only

    @abstractmethod
    def _input(self, index: int, of: Type) -> Value: ...

    @abstractmethod
    def _evaluate(self, of_points: isl.PwAff, of: Type) -> Value: ...

    @abstractmethod
    def _runs_any(self, points: isl.Set) -> bool: ...

    def _splice(self, builder: Builder, hint: str) -> dict[str, Block]:
        """Write the copy at the builder's position, once, and return where each of its blocks went."""
        self._replace_ids_and_counters()
        self._fold_branches()
        self._cut_split_loops()
        edit.remove_unreachable_blocks(self._code)
        edit.remove_dead_code(self._code)
        return edit.splice(builder, self._code, lambda value: self._free[value.name](), hint)

    def _late(self, of: Type, build: Callable[[], Value]) -> Value:
        """Return a free name for a value that `build` makes, in front of the body, if it is still used then."""
        name = self._editor.fresh("outer")
        self._free[name] = build
        return Local(of, name)

    def _terminator(self, label: str) -> Instruction:
        """Return the branch that ends one of the member's blocks, which the copy may have split."""
        return self._twin[self._member.footprint.code.flow.blocks[label].terminator]

    def _replace_ids_and_counters(self) -> None:
        known = _ids_and_counters(self._member)
        for original, function in known.items():
            self._free[original.result.name] = functools.partial(self._evaluate, function, original.type)
        replaced = {self._twin[original] for original in known}
        for block in self._code.blocks:
            block.instructions = [each for each in block.instructions if each not in replaced]

    def _fold_branches(self) -> None:
        """Take out the guards whose outcome is known in all threads that run this copy."""
        for label, sides in _branch_sides(self._member).items():
            branch = self._terminator(label)
            for other, points in zip(branch.labels[::-1], sides, strict=True):
                if points is None or not self._runs_any(points):
                    branch.operands, branch.labels = [], [other]
                    break

    def _cut_split_loops(self) -> None:
        """Make the body stop after one iteration, since the next is another point."""
        if self._member.split:
            self._editor.block = done = self._editor.new_block("iteration.done")
            self._editor.ret()
            for loop in self._member.split:
                latch = self._terminator(loop.latches[0])
                latch.labels = [done.label if label == loop.header else label for label in latch.labels]
                if not self._member.footprint.summary.fatal:  # nothing after the loop has an effect
                    latch.operands, latch.labels = [], [done.label]


@memoized(1024)
def _ids_and_counters(member: Member) -> dict[Instruction, isl.PwAff]:
    """Return the instructions whose values depend on where a point runs, as functions of the point."""
    grid, instructions = member.footprint.evaluation.grid, member.footprint.code.function.instructions()
    ids = {each: grid.register(*read, member.rank) for each in instructions if (read := thread_id(each))}
    return member.counters | ids


@memoized(1024)
def _branch_sides(member: Member) -> dict[str, list[isl.Set | None]]:
    """Return, for each branch on indices, the points that may take each of its targets, or None if there are none."""
    footprint, sides = member.footprint, {}
    for label, block in footprint.code.flow.blocks.items():
        branch = block.terminator
        if branch.opcode == "br" and branch.operands and footprint.code.integers.is_knowable(branch.operands[0]):
            truth, may = footprint.evaluation.truth(branch.operands[0], label), footprint.evaluation.reach[label].may
            taking = (member.restrict(may.subtract(ruled_out)) for ruled_out in truth.negated())
            sides[label] = [None if points.is_empty() else points for points in taking]
    return sides
