"""half, bfloat and 8-bit floats, where the host has no instruction for them."""

import functools
import math
from collections.abc import Callable

from kfuse.backends.host import rounding
from kfuse.backends.host.code import Code, Term
from kfuse.ir.model import Instruction, Module
from kfuse.ir.types import BF16, F16, F32, F64, I8, I16, I32, Type, Vector, scalar_type
from kfuse.ir.values import Value, undefined

_FLOAT8 = {"e4m3": (3, 7, 448), "e5m2": (2, 15, 57344)}  # the bits of the fraction, the bias, the largest number


def emulate_narrow_float(code: Code, instruction: Instruction) -> Value | None:
    """Emit an operation that LLVM would round twice, by way of `float`, or call a function for. Else return None."""
    if instruction.predicate == "fadd" and scalar_type(instruction.type) == BF16:
        return _add_atomically(code, instruction)
    compute = _emulation(instruction)
    if compute is None:
        return None
    return _lane_by_lane(code, compute, instruction.type, instruction.operands)


def _lane_by_lane(code: Code, compute: Callable[..., Term], returns: Type, operands: list[Value]) -> Value:
    if not isinstance(returns, Vector):
        return compute(*map(code.term, operands))
    result: Value = undefined(returns)
    for lane in range(returns.count):
        result = code.insert(result, compute(*(code.term(code.extract(each, lane)) for each in operands)), lane)
    return result


def _add_atomically(code: Code, update: Instruction) -> Value:
    """LLVM's own loop keeps the old value as a `float`. That changes some, and then its swap never succeeds."""
    add, addend = functools.partial(rounding.compute, "add", "rn"), update.operands[1]
    return code.update_atomically(update, lambda old: _lane_by_lane(code, add, update.type, [old, addend]))


def _emulation(instruction: Instruction) -> Callable[..., Term] | None:
    of, opcode = scalar_type(instruction.type), instruction.opcode
    if of not in (F16, BF16):
        return None
    if instruction.callee_name.startswith(("llvm.fma.", "llvm.fmuladd.")):
        return lambda *operands: rounding.compute("fma", "rn", *operands)
    if opcode in ("sitofp", "uitofp") and scalar_type(instruction.operands[0].type).size <= 8:
        return lambda whole: rounding.from_integer(whole, of, "rn", signed=opcode == "sitofp")
    if opcode == "fptrunc" and of == BF16:
        return lambda wide: _bfloat_bits(wide).cast("bitcast", BF16)
    return None


def build_conversions(module: Module) -> None:
    """Define the functions that LLVM expects of a C compiler's runtime library."""

    def define(name: str, source: Type, convert: Callable[[Term], Term], target: Type) -> None:
        code = Code.define(module, name, target, value=source)
        code.ret(convert(code.arguments[0]).cast("bitcast", target))

    define("__truncsfbf2", F32, _bfloat_bits, BF16)
    define("__truncdfbf2", F64, _bfloat_bits, BF16)
    define("__truncsfhf2", F32, _half_bits, F16)
    define("__truncdfhf2", F64, _half_bits, F16)
    define("__extendhfsf2", F16, _from_half, F32)


def _drop_bits(bits: Term, count: int) -> Term:
    """Shift right, rounding to nearest with ties to even."""
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


def _bfloat_bits(value: Term) -> Term:
    value = rounding.convert(value, F32, "odd")
    return _drop_bits(value.bits, 16).unless(value.is_nan, 0x7FFF).to(I16)


def _half_bits(value: Term) -> Term:
    value = rounding.convert(value, F32, "odd")
    size = abs(value)
    normal = _drop_bits(size.bits - ((127 - 15) << 23), 13).apply("umin", 0x7C00)
    subnormal = (size + 0.5).bits & 0x7FF  # the last bit of 0.5 is worth that of a subnormal half
    bits = subnormal.where(size < 2.0**-14, normal) | value.bits >> 16 & 0x8000
    return bits.unless(value.is_nan, 0x7FFF).to(I16)


def to_float8(value: Term, name: str) -> Term:
    """Return the bits of the nearest finite number in the format `e4m3` or `e5m2`."""
    fraction_bits, bias, largest = _FLOAT8[name]
    size = abs(value).apply("minimumnum", largest)
    normal = _drop_bits(size.bits - ((127 - bias) << 23), 23 - fraction_bits)
    subnormal = (size + 2.0 ** (24 - bias - fraction_bits)).bits & 0xFF  # as in `_half_bits`
    bits = subnormal.where(size < 2.0 ** (1 - bias), normal) | value.bits >> 24 & 0x80
    return bits.unless(value.is_nan, 0x7F).to(I8)


def from_float8(byte: Term, name: str) -> Term:
    """Return a half. `e5m2` is the upper byte of one; `e4m3` has no infinity, and one NaN of each sign."""
    bits = byte.to(I16)
    if name == "e5m2":
        return (bits << 8).cast("bitcast", F16)
    scaled = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).cast("bitcast", F16).to(F32) * 2.0 ** (15 - 7)
    return scaled.unless((bits & 0x7F).equals(0x7F), math.nan).to(F16)


def _from_half(value: Term) -> Term:
    bits = value.bits.to(I32)
    moved = (bits & 0x7FFF) << 13
    size = (moved.cast("bitcast", F32) * 2.0 ** (127 - 15)).bits.where(moved < 0x7C00 << 13, moved | 0x7F80_0000)
    return size | (bits & 0x8000) << 16
