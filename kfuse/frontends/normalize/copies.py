"""Small `memcpy`, `memmove` and `memset` calls become the loads and stores that the analyses understand."""

from kfuse.frontends.normalize.draft import Draft
from kfuse.ir.builder import Builder
from kfuse.ir.model import Instruction
from kfuse.ir.rewriting import DELETE, rewrite
from kfuse.ir.types import Int
from kfuse.ir.values import FALSE, Integer, Value, integer

_COPIES, _FILL = ("llvm.memcpy.", "llvm.memmove."), "llvm.memset."
_MOST_PIECES = 64


def expand_small_copies(draft: Draft) -> None:
    if any(call.callee_name.startswith((*_COPIES, _FILL)) for call in draft.entry.instructions()):
        rewrite(draft.entry, _expand)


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
        size = min(_alignment_at(width, start), 1 << (stop - start).bit_length() - 1)
        pieces.append((start, Int(8 * size)))
        start += size
    return pieces


def _alignment(call: Instruction, argument: int) -> int:
    words = call.argument_attributes[argument] if call.argument_attributes else ()
    return next((int(word.split()[1]) for word in words if word.startswith("align ")), 1)


def _alignment_at(base: int, offset: int) -> int:
    return min(base, offset & -offset or base)
