"""Exact arithmetic in PTX's rounding modes, on a host that rounds to nearest.

Narrow formats are computed in double precision and *rounded to odd*: an inexact result gets its last bit set. A second
rounding, in any mode, to a format at least two bits shorter then gives what one rounding of the exact result would.
"""

import inspect
from collections.abc import Callable

from kfuse.backends.host.code import Code, Term
from kfuse.ir.model import Instruction, Module
from kfuse.ir.types import BF16, F16, F32, F64, I32, I64, VOID, Type
from kfuse.ir.values import integer

MODES = ("rn", "rz", "rm", "rp")
_LLVM_MODES = {"rz": 0, "rn": 1, "rp": 2, "rm": 3}
_DIRECTED = "kfuse.directed."
_FRACTION_BITS: dict[Type, int] = {F16: 10, BF16: 7, F32: 23, F64: 52}


def sign_bit(of: Type) -> int:
    return 1 << (8 * of.size - 1)


def flush(value: Term) -> Term:
    """Return a zero of the same sign in place of a subnormal number."""
    bits, sign = value.bits, sign_bit(value.type)
    is_tiny = (bits & (sign - 1)) < 1 << _FRACTION_BITS[value.type]
    return bits.unless(is_tiny, bits & sign).cast("bitcast", value.type)


def flush_if_tiny(result: Term, doubled: Term) -> Term:
    """Flush the result of an `.ftz` operation as a GPU does. `doubled` is the same operation, scaled by two.

    A GPU rounds to full precision, and then flushes what is below the smallest normal number. `result` cannot tell,
    since the host rounds such a value on the coarser grid of the subnormal numbers, and may reach a normal one.
    `doubled` is still normal there, and so has full precision.
    """
    sign = sign_bit(result.type)
    is_tiny = (doubled.bits & (sign - 1)) < 2 << _FRACTION_BITS[result.type]
    return result.bits.unless(is_tiny, result.bits & sign).cast("bitcast", result.type)


def _redirect(nearest: Term, too_high: Term, too_low: Term, mode: str) -> Term:
    """Return the result in `mode`, given the nearest one and on which side of the exact value that lies."""
    bits = nearest.bits
    negative = bits.compare("slt", 0)
    toward_zero = bits - too_low.where(negative, too_high).to(bits.type)
    inexact = too_high | too_low
    match mode:
        case "rz":
            bits = toward_zero
        case "odd":
            bits = toward_zero | inexact.to(bits.type)
        case _:
            bits = toward_zero + (inexact & (negative if mode == "rm" else ~negative)).to(bits.type)
    return bits.cast("bitcast", nearest.type)


def convert(value: Term, to: Type, mode: str) -> Term:
    """Return a float in another format. `mode` may also be "odd"."""
    if value.type != to and value.type.size == to.size:
        value = value.to(F32)
    nearest = value.to(to)
    if mode == "rn" or to.size >= value.type.size:
        return nearest
    back = nearest.to(value.type)
    return _redirect(nearest, back > value, back < value, mode)


def from_integer(value: Term, to: Type, mode: str, *, signed: bool) -> Term:
    """Return an integer as a float, rounded once."""
    value = value.to(I64, signed=signed)
    nearest = value.cast("sitofp" if signed else "uitofp", F64)
    if to == F64 and mode == "rn":
        return nearest
    # Each half converts exactly, so the error of their rounded sum is known.
    high = (value & ~0xFFFF_FFFF).cast("sitofp" if signed else "uitofp", F64)
    error = (value & 0xFFFF_FFFF).cast("sitofp", F64) - (nearest - high)
    return convert(_redirect(nearest, error < 0, error > 0, mode if to == F64 else "odd"), to, mode)


def to_integer(value: Term, to: Type, *, signed: bool) -> Term:
    """Round towards zero and saturate, with zero for a NaN. `llvm.fptosi.sat` does the same, but a lane at a time."""
    end = 1 << (8 * to.size - signed)
    lowest = -end if signed else 0
    whole = value.cast("fptosi" if signed else "fptoui", to)
    return whole.where(value > lowest, lowest).unless(value >= end, end - 1).unless(value.is_nan, 0)


_OPERATIONS: dict[str, Callable[..., Term]] = {
    "add": Term.__add__,
    "sub": Term.__sub__,
    "mul": Term.__mul__,
    "div": Term.__truediv__,
    "fma": lambda a, b, c: a.apply("fma", b, c),
    "sqrt": lambda a: a.apply("sqrt"),
    "rcp": lambda a: a.like(1) / a,
}
ROUNDED_OPERATIONS = frozenset(_OPERATIONS)


def compute(operation: str, mode: str, *operands: Term) -> Term:
    """Return the result of one of `ROUNDED_OPERATIONS`, rounded once in `mode`."""
    of = operands[0].type
    if mode == "rn" and of in (F32, F64):
        return _OPERATIONS[operation](*operands)
    if of == F64:
        return operands[0].code.run(F64, _DIRECTED + operation, integer(I32, _LLVM_MODES[mode]), *operands)
    wide = [operand.to(F64) for operand in operands]
    match operation:
        case "add":
            return _sum(wide[0], wide[1], of, mode)
        case "sub":
            return _sum(wide[0], -wide[1], of, mode)
        case "fma":
            return _sum(wide[0] * wide[1], wide[2], of, mode)
    # The product is exact. An inexact quotient or root is never so close to a narrow number that it rounds to it.
    return convert(_OPERATIONS[operation](*wide), of, mode)


def _sum(a: Term, b: Term, to: Type, mode: str) -> Term:
    if mode == "rm":  # mirrored, because an exact zero is negative in this mode alone
        return -_sum(-a, -b, to, "rp")
    total = a + b
    from_b = total - a
    error = (a - (total - from_b)) + (b - from_b)  # Knuth's two-sum
    return convert(_redirect(total, error < 0, error > 0, "odd"), to, mode)


def build_directed_doubles(module: Module) -> None:
    """Define `kfuse.directed.add` and the like, which switch the processor's mode for one operation.

    They must stay out of line: LLVM would move a kernel's other arithmetic between the switches.
    """
    for name, operation in _OPERATIONS.items():
        operands = dict.fromkeys("abc"[: len(inspect.signature(operation).parameters)], F64)
        code = Code.define(module, _DIRECTED + name, F64, mode=I32, **operands)
        mode, *arguments = code.arguments
        code.call(VOID, "llvm.set.rounding", mode)
        result = _through_memory(operation(*map(_through_memory, arguments)))
        code.call(VOID, "llvm.set.rounding", integer(I32, _LLVM_MODES["rn"]))
        code.ret(result)


def _through_memory(value: Term) -> Term:
    """Volatile accesses hold an operation between the switches."""
    code = value.code
    slot = code.alloca(F64)
    code.emit(Instruction("store", operands=[value, slot], flags=("volatile",), align=8))
    return code.term(code.emit(Instruction("load", F64, operands=[slot], flags=("volatile",), align=8)))
