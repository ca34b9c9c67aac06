"""A member's body, fitted to one instance."""

import functools
from collections.abc import Callable, Mapping

import islpy as isl

from kfuse.fusion.emission.copies import MemberCopy
from kfuse.fusion.emission.indexing import Indexer
from kfuse.fusion.emission.instances import Instance, Use
from kfuse.fusion.emission.shared_memory import Tile
from kfuse.fusion.isl import sets
from kfuse.ir import edit
from kfuse.ir.model import Block, Instruction
from kfuse.ir.types import I32, I64, PTR, Type
from kfuse.ir.values import Value


class Body(MemberCopy):
    """Each access is first sent to memory, registers or a tile. Then `emit` writes the copy, once."""

    def __init__(self, instance: Instance, indexer: Indexer, shared: Mapping[str, int]) -> None:
        self._instance, self._indexer, self._writer = instance, indexer, indexer.writer
        super().__init__(instance.turn.member, self._writer.body(instance.turn.member, shared))

    def emit(self) -> dict[str, Block]:
        """Write the body at the builder's position, and return where each of its blocks went."""
        self._share_local_memory()
        return self._splice(self._writer.builder, f"m{self._instance.index}")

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
            self._free[slot.result.name] = functools.partial(self._writer.local_memory, slot.element, slot.align, copy)
            entry.instructions.remove(slot)

    def _home(self, use: Use) -> Block:
        return self._blocks[self._member.footprint.code.flow.home[use.site.instruction]]

    # Where it runs

    def _input(self, index: int, of: Type) -> Value:
        return self._writer.input(self._instance.index, index, of)

    def _evaluate(self, of_points: isl.PwAff, of: Type) -> Value:
        instance, turn = self._instance, self._instance.turn
        function = instance.function(turn.function(of_points, turn.cells), instance.active)
        return self._writer.builder.resize(self._indexer.value(function), of)

    def _runs_any(self, points: isl.Set) -> bool:
        return self._instance.runs_any(points)
