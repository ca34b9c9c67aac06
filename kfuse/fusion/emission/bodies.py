"""A copy of a member's body, fitted to one instance.

What the body gets from outside (inputs, ids, counters, addresses) becomes a free name, and is built only if it is still
used once the guards with a known outcome are gone.
"""

import functools
from collections.abc import Callable, Mapping

import islpy as isl

from kfuse.fusion.analysis.effects import thread_id
from kfuse.fusion.emission.indexing import Indexer
from kfuse.fusion.emission.instances import Instance, Use
from kfuse.fusion.emission.shared_memory import Tile
from kfuse.fusion.isl import sets
from kfuse.fusion.members import Member
from kfuse.ir import edit
from kfuse.ir.builder import Builder
from kfuse.ir.model import Block, Instruction
from kfuse.ir.types import I32, I64, PTR, Type
from kfuse.ir.values import Local, Value
from kfuse.memos import memoized


class Body:
    """Each access is first sent to memory, registers or a tile. Then `emit` writes the copy, once."""

    def __init__(self, instance: Instance, indexer: Indexer, shared: Mapping[str, int]) -> None:
        self._instance, self._indexer, self._writer = instance, indexer, indexer.writer
        self._member = instance.turn.member
        self._code = self._writer.body(self._member, shared)
        self._editor = Builder(self._code)
        self._blocks = {block.label: block for block in self._code.blocks}
        originals = self._member.footprint.code.function.instructions()
        self._twin = dict(zip(originals, self._code.instructions(), strict=True))
        self._free: dict[str, Callable[[], Value]] = {
            parameter.name: functools.partial(self._writer.input, instance.index, index, parameter.type)
            for index, parameter in enumerate(self._code.parameters)
        }
        for access in self._twin.values():
            access.invariant = False  # it was true of one kernel only

    def emit(self) -> dict[str, Block]:
        """Write the body at the builder's position, and return where each of its blocks went."""
        self._replace_ids_and_counters()
        self._share_local_memory()
        self._fold_branches()
        self._cut_split_loops()
        edit.remove_unreachable_blocks(self._code)
        edit.remove_dead_code(self._code)
        hint = f"m{self._instance.index}"
        return edit.splice(self._writer.builder, self._code, lambda value: self._free[value.name](), hint)

    # Accesses

    def use_memory(self, use: Use) -> None:
        """Leave an access in global memory."""
        self._point_at_memory(self._twin[use.site.instruction], use)

    def use_registers(self, use: Use, address: Callable[[], Value], *, write_through: bool = False) -> None:
        """Send an access to a window. With `write_through`, a store goes to memory as well."""
        access = self._twin[use.site.instruction]
        if write_through:
            with edit.before(self._editor, self._home(use), access):
                self._editor.emit(through := access.copy())
            self._point_at_memory(through, use)
        access.address, access.align = self._late(PTR, address), 1

    def use_tile(self, use: Use, tile: Tile) -> None:
        """Send an access to shared memory."""
        access, editor, offset = self._twin[use.site.instruction], self._editor, use.offset
        first_byte = sets.keep_arguments(tile.first_byte, len(self._indexer.coordinates))
        with edit.before(editor, self._home(use), access):
            if offset is not None:
                slot = sets.simplify(offset.sub(first_byte), use.may)
                distance = self._late(I64, lambda: self._indexer.within(use.may).value(slot))
            else:
                assert use.site.offset is not None
                start = self._late(I64, lambda: self._indexer.value(sets.plus(first_byte, -use.access.base)))
                distance = editor.binary("sub", use.site.offset, start)
            distance = editor.resize(distance, I32) if tile.pitch < 2**31 // tile.size else distance
            if tile.pitch:
                rows = editor.binary("mul", editor.binary("udiv", distance, tile.pitch), tile.width)
                distance = editor.binary("add", rows, editor.binary("urem", distance, tile.pitch))
            access.address = editor.offset(self._writer.shared(tile.start), distance)
        access.align = min(access.align or 1, use.site.size & -use.site.size)

    def _point_at_memory(self, access: Instruction, use: Use) -> None:
        buffer, offset = use.access.buffer, use.offset
        if buffer is not None and offset is not None:
            access.address = self._late(PTR, lambda: self._indexer.within(use.may).address(buffer, offset))
        if access.opcode == "load" and use.site.offset is not None:
            access.invariant = self._writer.is_read_only(buffer)

    def _share_local_memory(self) -> None:
        if self._member.is_block:  # other members may run inside its loop
            return
        entry = self._code.blocks[0]
        fixed = [each for each in entry.instructions if each.opcode == "alloca" and not each.operands]
        for index, slot in enumerate(fixed):
            assert slot.element is not None
            copy = sum(each.element == slot.element for each in fixed[:index])
            self._free[slot.result.name] = functools.partial(self._writer.scratch, slot.element, slot.align, copy)
            entry.instructions.remove(slot)

    def _home(self, use: Use) -> Block:
        return self._blocks[self._member.footprint.code.flow.home[use.site.instruction]]

    def _late(self, of: Type, build: Callable[[], Value]) -> Value:
        """Return a free name for a value that `build` makes, in front of the body, if it is still used then."""
        name = self._editor.fresh("outer")
        self._free[name] = build
        return Local(of, name)

    # Control

    def _replace_ids_and_counters(self) -> None:
        known = _ids_and_counters(self._member)
        for original, function in known.items():
            self._free[original.result.name] = functools.partial(self._evaluate, function, original.type)
        replaced = {self._twin[original] for original in known}
        for block in self._code.blocks:
            block.instructions = [each for each in block.instructions if each not in replaced]

    def _evaluate(self, of_points: isl.PwAff, of: Type) -> Value:
        instance, turn = self._instance, self._instance.turn
        function = instance.function(turn.function(of_points, turn.cells), instance.active)
        return self._writer.builder.resize(self._indexer.value(function), of)

    def _fold_branches(self) -> None:
        """Take out the guards whose outcome is known in all threads that run this copy."""
        instance = self._instance
        for label, sides in _branch_sides(self._member).items():
            branch = self._blocks[label].terminator
            for other, points in zip(branch.labels[::-1], sides, strict=True):
                if points is None or not instance.runs_any(points):
                    branch.operands, branch.labels = [], [other]
                    break

    def _cut_split_loops(self) -> None:
        """Make the body stop after one iteration, since the next is another point."""
        if self._member.split:
            self._editor.block = done = self._editor.new_block("iteration.done")
            self._editor.ret()
            for loop in self._member.split:
                latch = self._blocks[loop.latches[0]].terminator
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
