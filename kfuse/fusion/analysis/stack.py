"""Whether a loop hands values on through a thread's own arrays, which no footprint and no phi shows."""

from collections.abc import Iterator
from typing import NamedTuple

from kfuse.fusion.analysis.effects import Effect, effect_of
from kfuse.fusion.analysis.origins import ANYWHERE, Origins
from kfuse.fusion.analysis.summary import Code
from kfuse.ir.cfg import Loop
from kfuse.ir.model import MEMORY, Instruction
from kfuse.ir.types import I8
from kfuse.ir.values import Integer, Value


class _Access(NamedTuple):
    instruction: Instruction
    slot: Instruction
    span: range
    is_exact: bool


def carries_on_stack(code: Code, loop: Loop) -> bool:
    """Whether a read may see what an earlier iteration wrote. An array that each iteration fills anew hands on nothing,
    and `sinf` has one."""
    flow, place = code.flow, {instruction: index for index, instruction in enumerate(code.flow.home)}
    writes = [each for each in _accesses(code, writing=True) if flow.home[each.instruction] in loop.blocks]

    def precedes(write: _Access, read: _Access) -> bool:
        first, second = flow.home[write.instruction], flow.home[read.instruction]
        return (
            place[write.instruction] < place[read.instruction] if first == second else first in flow.dominators(second)
        )

    for read in _accesses(code, writing=False) if writes else ():
        own = [write for write in writes if write.slot is read.slot]
        fresh = (write.span for write in own if write.is_exact and precedes(write, read))
        stale = set[int]().union(*{write.span for write in own}).difference(*fresh)
        if not stale.isdisjoint(read.span):
            return True
    return False


def _accesses(code: Code, *, writing: bool) -> Iterator[_Access]:
    origins = Origins(code.module, code.function)
    slots = [each for each in code.flow.home if each.opcode == "alloca"]
    for instruction in code.flow.home if slots else ():
        if (pointer := _pointer(instruction, writing=writing)) is None:
            continue
        roots, is_wild = origins.roots(pointer), ANYWHERE in origins.of(pointer)
        for slot in (slot for slot in slots if is_wild or slot.result in roots):
            if instruction.opcode in MEMORY and (start := _distance(code, pointer, slot)) is not None:
                yield _Access(instruction, slot, range(start, start + instruction.accessed_type.size), is_exact=True)
            else:
                yield _Access(instruction, slot, range(_size(slot)), is_exact=False)


def _pointer(instruction: Instruction, *, writing: bool) -> Value | None:
    if instruction.opcode in MEMORY:
        return None if instruction.opcode == ("load" if writing else "store") else instruction.address
    if effect_of(instruction) is Effect.BULK and (writing or "memset" not in instruction.callee_name):
        return instruction.operands[0 if writing else 1]
    return None


def _distance(code: Code, pointer: Value, slot: Instruction) -> int | None:
    if slot.operands:  # its size is not known, so neither is when all of it has been written
        return None
    if pointer == slot.result:
        return 0
    source = code.integers.source(pointer)
    if source is None or source.opcode != "getelementptr" or source.element != I8 or source.operands[0] != slot.result:
        return None
    return source.operands[1].value if isinstance(source.operands[1], Integer) else None


def _size(slot: Instruction) -> int:
    assert slot.element is not None
    return max(slot.element.size, 1)
