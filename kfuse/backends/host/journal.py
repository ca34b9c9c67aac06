"""The bytes of global memory that a block has overwritten, by which sim takes the block back to run it again.

An entry is a byte's address, with its old value below that.
"""

from kfuse.backends.host.code import Code, Slot, Term
from kfuse.backends.host.records import Record
from kfuse.backends.host.watch import JOURNAL_CAPACITY, Watch
from kfuse.ir.model import Module
from kfuse.ir.types import I8, I64, PTR

UNDO = "kfuse.undo"


def note_write(watch: Record, address: Term, size: Term) -> None:
    code, length = watch.code, watch["journal_length"]
    watch["journal_length"] = length + size
    with code.when(length + size <= JOURNAL_CAPACITY), code.count(size) as index:
        watch["journal", length + index] = _entry(address + index)


def build_undo(module: Module) -> None:
    """Define `UNDO`, which empties a journal that has not overflowed, and returns a digest of what it undoes.

    The terms of the sum cancel but for each byte's first and last value, so only the net effect counts.
    """
    code = Code.define(module, UNDO, I64, watch=PTR)
    watch, digest = Record(Watch, code.arguments[0]), code.variable(I64, 0)
    with code.repeat(lambda: watch["journal_length"].differs(0)):
        watch["journal_length"] -= 1
        old = watch["journal", watch["journal_length"]]
        digest.value += _mixed(_entry(old >> 8)) - _mixed(old)
        _byte_at(old >> 8).value = old.to(I8)
    code.ret(digest.value)


def _byte_at(address: Term) -> Slot:
    return Slot(address.cast("inttoptr", PTR), I8)


def _entry(address: Term) -> Term:
    return address << 8 | _byte_at(address).value.to(I64)


def _mixed(word: Term) -> Term:
    """SplitMix64's finaliser."""
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9
    word = (word ^ word >> 27) * 0x94D049BB133111EB
    return word ^ word >> 31
