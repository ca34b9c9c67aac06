"""Writes the instances of a region one after another, each a copy of its member's body that is fitted to its place."""

import functools
import itertools
from collections.abc import Callable, Sequence

import islpy as isl

from kfuse.fusion import sets
from kfuse.fusion.analysis.effects import thread_id
from kfuse.fusion.emission.indexing import Indexer
from kfuse.fusion.emission.instances import Instance, Use
from kfuse.fusion.emission.transfers import Registers
from kfuse.fusion.emission.windows import Window
from kfuse.fusion.placement import Placement
from kfuse.ir import edit
from kfuse.ir.builder import Builder
from kfuse.ir.model import Instruction
from kfuse.ir.types import PTR, Type
from kfuse.ir.values import Local, Value


def emit_region(indexer: Indexer, instances: Sequence[Instance], windows: Sequence[Window]) -> None:
    registers = [Registers(window, indexer) for window in windows]
    home = {use: each for each in registers for use in each.window.positions}
    for each in registers:
        each.load()
    for _, run in itertools.groupby(instances, key=lambda instance: str(instance.active)):
        first, *others = run
        with indexer.writer.builder.when(indexer.holds(first.active), "active"):
            for instance in (first, *others):
                _Copy(instance, indexer.within(instance.active), home).emit()
    for each in registers:
        each.store()


class _Copy:
    """What the body gets from outside (inputs, ids, counters, addresses) becomes a free name, built only if it is used."""

    def __init__(self, instance: Instance, indexer: Indexer, home: dict[Use, Registers]) -> None:
        self._instance, self._indexer, self._home = instance, indexer, home
        self._member, self._writer = instance.placement.member, indexer.writer
        self._body = self._writer.body(self._member)
        self._editor = Builder(self._body)
        self._blocks = {block.label: block for block in self._body.blocks}
        originals = self._member.footprint.code.function.instructions()
        self._twin = dict(zip(originals, self._body.instructions(), strict=True))
        self._free: dict[str, Callable[[], Value]] = {
            parameter.name: functools.partial(self._writer.input, instance.index, index, parameter.type)
            for index, parameter in enumerate(self._body.parameters)
        }

    def emit(self) -> None:
        self._redirect_accesses()
        self._replace_ids_and_counters()
        self._fold_branches()
        self._cut_split_loops()
        edit.remove_unreachable_blocks(self._body)
        edit.remove_dead_code(self._body)
        hint = f"m{self._instance.index}"
        edit.splice(self._writer.builder, self._body, lambda value: self._free[value.name](), hint)

    def _redirect_accesses(self) -> None:
        flow = self._member.footprint.code.flow
        for access in self._twin.values():
            access.invariant = False  # it was true of one kernel only
        for use in self._instance.uses:
            access, buffer = self._twin[use.site.instruction], use.placed.touch.buffer
            if registers := self._home.get(use):
                if use in registers.window.written_through:
                    block = self._blocks[flow.home[use.site.instruction]].instructions
                    block.insert(block.index(access), through := access.copy())
                    self._point_at_memory(through, use)
                access.address = self._pointer(functools.partial(registers.at, registers.window.positions[use]))
                access.align = 1
            elif use.offset is not None:
                self._point_at_memory(access, use)
            if not registers and access.opcode == "load" and use.site.offset is not None:
                access.invariant = self._writer.is_read_only(buffer)

    def _point_at_memory(self, access: Instruction, use: Use) -> None:
        buffer, offset = use.placed.touch.buffer, use.offset
        assert buffer is not None and offset is not None
        access.address = self._pointer(lambda: self._indexer.within(use.may).address(buffer, offset))

    def _pointer(self, build: Callable[[], Value]) -> Value:
        name = self._editor.fresh("address")
        self._free[name] = build
        return Local(PTR, name)

    def _replace_ids_and_counters(self) -> None:
        member = self._member
        grid, known = member.footprint.evaluation.grid, dict(member.counters)
        known |= {each: grid.register(*read, member.rank) for each in self._twin if (read := thread_id(each))}
        for original, function in known.items():
            self._free[original.result.name] = functools.partial(self._evaluate, function, original.type)
        replaced = {self._twin[original] for original in known}
        for block in self._body.blocks:
            block.instructions = [each for each in block.instructions if each not in replaced]

    def _evaluate(self, of_points: isl.PwAff, of: Type) -> Value:
        placement = self._instance.placement
        function = self._instance.function(placement.place_function(of_points, placement.slots))
        return self._writer.builder.resize(self._indexer.value(sets.simplify(function, self._instance.active)), of)

    def _fold_branches(self) -> None:
        """Take out the guards whose outcome is known in all threads that run this copy."""
        for label, sides in _branch_sides(self._instance.placement).items():
            branch = self._blocks[label].terminator
            for other, slots in zip(branch.labels[::-1], sides, strict=True):
                if self._instance.threads(slots).is_empty():
                    branch.operands, branch.labels = [], [other]
                    break

    def _cut_split_loops(self) -> None:
        if self._member.split:
            self._editor.block = done = self._editor.new_block("iteration.done")
            self._editor.ret()
            for loop in self._member.split:
                latch = self._blocks[loop.latches[0]].terminator
                latch.labels = [done.label if label == loop.header else label for label in latch.labels]


@functools.lru_cache(maxsize=1024)
def _branch_sides(placement: Placement) -> dict[str, tuple[isl.Set, isl.Set]]:
    """Return, for each branch on indices, the slots that may take its first target and those that may take its second."""
    footprint, sides = placement.member.footprint, {}
    for label, block in footprint.code.flow.blocks.items():
        branch = block.terminator
        if branch.opcode == "br" and branch.operands and footprint.code.integers.is_knowable(branch.operands[0]):
            truth, may = footprint.evaluation.truth(branch.operands[0], label), footprint.evaluation.reach[label].may
            sides[label] = placement.place_set(may.subtract(truth.false)), placement.place_set(may.subtract(truth.true))
    return sides
