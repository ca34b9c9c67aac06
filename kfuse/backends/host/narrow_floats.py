"""half and bfloat where the host has no instruction for them."""

from collections.abc import Callable

from kfuse.backends.host import rounding
from kfuse.backends.host.code import Code, Term
from kfuse.ir.model import Instruction, Module
from kfuse.ir.types import BF16, F16, F32, F64, I16, I32, Type, Vector, scalar_type
from kfuse.ir.values import Value, undefined


def emulate_narrow_float(code: Code, instruction: Instruction) -> Value | None:
    """Emit an operation that LLVM would round twice, by way of `float`; return None for any other."""
    of = scalar_type(instruction.type)
    is_fma = instruction.callee_name.startswith(("llvm.fma.", "llvm.fmuladd."))
    if of not in (F16, BF16) or not (is_fma or instruction.opcode in ("sitofp", "uitofp")):
        return None

    def compute(*operands: Value) -> Term:
        if is_fma:
            return rounding.compute("fma", "rn", *map(code.term, operands))
        return rounding.from_integer(code.term(operands[0]), of, "rn", signed=instruction.opcode == "sitofp")

    if not isinstance(instruction.type, Vector):
        return compute(*instruction.operands)
    result: Value = undefined(instruction.type)
    for lane in range(instruction.type.count):
        result = code.insert(result, compute(*(code.extract(vector, lane) for vector in instruction.operands)), lane)
    return result


def build_conversions(module: Module) -> None:
    """Define the functions that LLVM expects of a C compiler's runtime library."""

    def define(name: str, source: Type, convert: Callable[[Term], Term], target: Type) -> None:
        code = Code.define(module, name, target, value=source)
        code.ret(convert(code.arguments[0]).cast("bitcast", target))

    define("__truncsfbf2", F32, _bfloat_bits, BF16)
    define("__truncdfbf2", F64, lambda value: _bfloat_bits(rounding.convert(value, F32, "odd")), BF16)
    define("__truncsfhf2", F32, _half_bits, F16)
    define("__truncdfhf2", F64, lambda value: _half_bits(rounding.convert(value, F32, "odd")), F16)
    define("__extendhfsf2", F16, _from_half, F32)


def _drop_bits(bits: Term, count: int) -> Term:
    """Shift right, rounding to nearest with ties to even."""
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


def _bfloat_bits(value: Term) -> Term:
    return _drop_bits(value.bits, 16).unless(value.is_nan, 0x7FFF).to(I16)


def _half_bits(value: Term) -> Term:
    size = abs(value)
    normal = _drop_bits(size.bits - ((127 - 15) << 23), 13).apply("umin", 0x7C00)
    subnormal = (size + 0.5).bits & 0x7FF  # the last bit of 0.5 is worth that of a subnormal half
    bits = subnormal.where(size < 2.0**-14, normal) | value.bits >> 16 & 0x8000
    return bits.unless(value.is_nan, 0x7FFF).to(I16)


def _from_half(value: Term) -> Term:
    bits = value.bits.to(I32)
    moved = (bits & 0x7FFF) << 13
    size = (moved.cast("bitcast", F32) * 2.0 ** (127 - 15)).bits.where(moved < 0x7C00 << 13, moved | 0x7F80_0000)
    return size | (bits & 0x8000) << 16
