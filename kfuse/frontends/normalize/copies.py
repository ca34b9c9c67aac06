"""Small `memcpy`, `memmove` and `memset` calls become the loads and stores that the analyses understand."""

import math

from kfuse.frontends.normalize.unit import Unit
from kfuse.ir.builder import Builder
from kfuse.ir.model import Instruction, stated_alignment
from kfuse.ir.rewriting import DELETE, rewrite
from kfuse.ir.types import Int
from kfuse.ir.values import FALSE, Integer, Value, integer

_COPIES, _FILL = ("llvm.memcpy.", "llvm.memmove."), "llvm.memset."
_MOST_PIECES = 64


def expand_small_copies(unit: Unit) -> None:
    """Expand each copy or fill that has a constant size, is not volatile, and takes few enough aligned pieces."""
    if any(call.callee_name.startswith((*_COPIES, _FILL)) for call in unit.entry.instructions()):
        rewrite(unit.entry, _expand)


def _expand(builder: Builder, call: Instruction) -> Value | None:
    if not call.callee_name.startswith((*_COPIES, _FILL)):
        return None
    target, source, size, volatile = call.operands
    is_fill = call.callee_name.startswith(_FILL)
    target_align = _alignment(call, 0)
    source_align = target_align if is_fill else _alignment(call, 1)
    width = min(target_align, source_align, 8)
    if not isinstance(size, Integer) or volatile != FALSE or not 0 <= size.value <= width * _MOST_PIECES:
        return None

    def read(start: int, of: Int) -> Value:
        if is_fill:
            return builder.binary("mul", builder.resize(source, of), integer(of, 0x0101010101010101))
        return builder.load(of, builder.offset(source, start), _alignment_at(source_align, start))

    pieces = [(start, read(start, of)) for start, of in cut(0, size.value, width)]  # all loads first, for memmove
    for start, value in pieces:
        builder.store(value, builder.offset(target, start), _alignment_at(target_align, start))
    return DELETE


def cut(start: int, stop: int, width: int) -> list[tuple[int, Int]]:
    """Cover a range of bytes with aligned integers of at most `width` bytes."""
    pieces = []
    while start < stop:
        largest_that_fits = 1 << ((stop - start).bit_length() - 1)
        size = min(_alignment_at(width, start), largest_that_fits)
        pieces.append((start, Int(8 * size)))
        start += size
    return pieces


def _alignment(call: Instruction, argument: int) -> int:
    return stated_alignment(call.argument_attributes[argument] if call.argument_attributes else ()) or 1


def _alignment_at(base: int, offset: int) -> int:
    """Return the alignment of an address that lies `offset` bytes after a multiple of `base`, a power of two."""
    return math.gcd(base, offset)
