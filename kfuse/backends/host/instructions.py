"""Emulates the PTX instructions that reach a back end as inline assembly, for want of an equivalent in LLVM."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from kfuse.backends.host import approximations, narrow_floats, rounding
from kfuse.backends.host.code import Code, Term
from kfuse.errors import CompileError
from kfuse.ir.model import Instruction
from kfuse.ir.types import BF16, F16, F32, F64, I8, I64, Int, Type
from kfuse.ir.values import Value

_ONE_INSTRUCTION = re.compile(r"\s*([\w.]+)\s+\$0((?:\s*,\s*\$\d+)+)\s*;\s*")
_FLOATS: dict[str, Type] = {"f16": F16, "bf16": BF16, "f32": F32, "f64": F64}
_TYPE = re.compile(r"(?:b?f16|f32)(?:x2)?|f64|tf32|e4m3x2|e5m2x2|[su](?:8|16|32|64)")
_TO_WHOLE = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_MODIFIERS = frozenset(
    {*rounding.MODES, *_TO_WHOLE, "rna", "approx", "full", "ftz", "sat", "relu", "satfinite", "NaN", "xorsign", "abs"}
)
_FLOAT8_PAIRS = ("e4m3x2", "e5m2x2")
_LARGEST_FINITE = {F16: 0x7BFF, BF16: 0x7F7F}


@dataclass(frozen=True)
class _Form:
    """An instruction's name, taken apart."""

    operation: str
    modifiers: frozenset[str]
    types: tuple[str, ...]

    @property
    def mode(self) -> str:
        return next((mode for mode in rounding.MODES if mode in self.modifiers), "rn")

    def flushed(self, value: Term) -> Term:
        """Apply `.ftz` to an operand or a result."""
        # A conversion flushes only a `float`, and the assembler drops `.ftz` from one that gives a half.
        applies = "ftz" in self.modifiers and (
            self.operation != "cvt" or (value.type == F32 and self.types[0] != "f16")
        )
        return rounding.flush(value) if applies else value

    def finished(self, result: Term) -> Term:
        """Apply the modifiers that change a floating-point result."""
        result, of = self.flushed(result), result.type
        if "sat" in self.modifiers:
            wide = _widened(result)
            result = wide.unless(wide > 1, 1).where(wide > 0, 0).to(of)
        if "relu" in self.modifiers:
            wide = _widened(result)
            result = wide.unless(wide <= 0, 0).to(of)
        if "satfinite" in self.modifiers and of in _LARGEST_FINITE:
            largest = result.bits & rounding.sign_bit(of) | _LARGEST_FINITE[of]
            result = result.bits.unless(abs(_widened(result)).equals(math.inf), largest).cast("bitcast", of)
        return result


def emulate_assembly(code: Code, call: Instruction) -> Value:
    """Emit host code for inline assembly that is one arithmetic or conversion instruction. Refuse any other."""
    assert call.assembly is not None
    found = None if call.assembly.side_effects else _ONE_INSTRUCTION.fullmatch(call.assembly.template)
    if found and (form := _parse(found[1])):
        operands = [code.term(call.operands[int(number) - 1]) for number in re.findall(r"\d+", found[2])]
        emulate = _convert if form.operation == "cvt" else _calculate
        if (result := emulate(form, operands, call.type)) is not None:
            return result
    raise CompileError(f"the host cannot emulate the PTX `{' '.join(call.assembly.template.split())}`")


def _parse(name: str) -> _Form | None:
    operation, *words = name.split(".")
    types = tuple(word for word in words if _TYPE.fullmatch(word))
    modifiers = frozenset(words).difference(types)
    is_known = modifiers <= _MODIFIERS and len(types) == 1 + (operation == "cvt")
    return _Form("fma" if operation == "mad" else operation, modifiers, types) if is_known else None


def _widened(value: Term) -> Term:
    return value if value.type == F64 else value.to(F32)


def _as_float(register: Term, of: Type) -> Term:
    return register if register.type == of else register.bits.to(Int(8 * of.size)).cast("bitcast", of)


def _as_register(value: Term, register: Type) -> Term:
    return value if value.type == register else value.bits.to(Int(8 * register.size)).cast("bitcast", register)


def _packed(high: Term, low: Term, register: Type) -> Term:
    pair = Int(16 * low.type.size)
    return _as_register(high.bits.to(pair) << 8 * low.type.size | low.bits.to(pair), register)


def _calculate(form: _Form, registers: list[Term], returns: Type) -> Term | None:
    """Emulate arithmetic, or return None."""
    of = _FLOATS.get(form.types[0].removesuffix("x2"))
    operation = _operation(form)
    if of is None or operation is None:
        return None

    def lane(inputs: list[Term]) -> Term:
        return form.finished(operation(*(form.flushed(_as_float(register, of)) for register in inputs)))

    if form.types[0].endswith("x2"):
        return _packed(lane([register.bits >> 8 * of.size for register in registers]), lane(registers), returns)
    return _as_register(lane(registers), returns)


def _operation(form: _Form) -> Callable[..., Term] | None:
    if "approx" in form.modifiers and (approximate := _APPROXIMATIONS.get(form.operation)):
        if form.types == ("f64",) and "ftz" in form.modifiers:  # these see, and give, only the upper word
            return lambda x: _upper_word(approximate(_upper_word(x)))
        return lambda *inputs: approximate(*map(_widened, inputs)).to(inputs[0].type)
    if form.operation in _DOUBLED and "ftz" in form.modifiers and form.types != ("f64",):
        compute = functools.partial(rounding.compute, form.operation, form.mode)
        return lambda *inputs: rounding.flush_if_tiny(compute(*inputs), compute(*_DOUBLED[form.operation](*inputs)))
    if form.operation in rounding.ROUNDED_OPERATIONS:
        return lambda *inputs: rounding.compute(form.operation, form.mode, *inputs)
    if form.operation in ("min", "max"):
        return lambda *inputs: _extreme(form, inputs)
    return {"abs": Term.__abs__, "neg": Term.__neg__}.get(form.operation)


def _twice(value: Term) -> Term:
    return rounding.compute("add", "rn", value, value)


_DOUBLED: dict[str, Callable[..., tuple[Term, ...]]] = {
    "mul": lambda a, b: (_twice(a), b),
    "div": lambda a, b: (_twice(a), b),
    "fma": lambda a, b, c: (_twice(a), b, _twice(c)),
    "rcp": lambda a: (a * 0.5,),
}
"""The operands that give twice the result, for the operations whose subnormal results can be inexact."""


def _upper_word(value: Term) -> Term:
    return (value.bits & ~0xFFFF_FFFF).cast("bitcast", F64)


_APPROXIMATIONS: dict[str, Callable[..., Term]] = {
    "ex2": approximations.ex2,
    "lg2": approximations.lg2,
    "sin": approximations.sin,
    "cos": approximations.cos,
    "tanh": approximations.tanh,
    "sqrt": lambda x: x.apply("sqrt"),
    "rcp": lambda x: x.like(1) / x,
    "rsqrt": lambda x: x.like(1) / x.apply("sqrt"),
    "div": lambda a, b: (a / b).unless(abs(b) > 2.0**126, a * b.like(0).apply("copysign", b)),  # 1 / b is flushed
}


def _extreme(form: _Form, inputs: tuple[Term, ...]) -> Term:
    intrinsic = f"{form.operation}imum{'' if 'NaN' in form.modifiers else 'num'}"
    wide = [_widened(value) for value in inputs]
    result, *others = map(abs, wide) if "abs" in form.modifiers else wide
    for other in others:
        result = result.apply(intrinsic, other)
    if "xorsign" in form.modifiers:
        result = result.apply("copysign", (wide[0].bits ^ wide[1].bits).cast("bitcast", result.type))
    return result.to(inputs[0].type)


def _convert(form: _Form, registers: list[Term], returns: Type) -> Term | None:
    """Emulate a `cvt`, or return None."""
    target, source = form.types
    if target in _FLOAT8_PAIRS and source.removesuffix("x2") in _FLOATS:
        pair = registers if source == "f32" else [registers[0].bits >> 16, registers[0]]
        lanes = (form.finished(_widened(_as_float(each, _FLOATS[source.removesuffix("x2")]))) for each in pair)
        high, low = (narrow_floats.to_float8(lane, target[:-2]) for lane in lanes)
        return _packed(high, low, returns)
    if source in _FLOAT8_PAIRS and target == "f16x2":
        halves = (narrow_floats.from_float8((registers[0] >> start).to(I8), source[:-2]) for start in (8, 0))
        high, low = map(form.finished, halves)
        return _packed(high, low, returns)
    if source.endswith("x2") or source == "tf32":
        return None
    if target == "tf32":
        return _as_register(_to_tf32(form, _as_float(registers[0], F32)), returns)
    if target.endswith("x2"):
        high, low = (_to_float(form, register, _FLOATS[target[:-2]]) for register in registers)
        return _packed(high, low, returns)
    if target in _FLOATS:
        return _as_register(_to_float(form, registers[0], _FLOATS[target]), returns)
    if source not in _FLOATS:
        return None
    value, of, signed = _source_float(form, registers[0]), Int(int(target[1:])), target[0] == "s"
    result = rounding.to_integer(_widened(value), of, signed=signed)
    if value.type == F64 or of == I64:
        result = result.unless(value.is_nan, rounding.sign_bit(of))
    return result.to(returns, signed=signed)


def _source_float(form: _Form, register: Term) -> Term:
    value = form.flushed(_as_float(register, _FLOATS[form.types[1]]))
    for modifier in form.modifiers & _TO_WHOLE.keys():
        value = _widened(value).apply(_TO_WHOLE[modifier])
    return value


def _to_float(form: _Form, register: Term, to: Type) -> Term:
    source = form.types[1]
    if source in _FLOATS:
        result = rounding.convert(value := _source_float(form, register), to, form.mode)
        if "ftz" in form.modifiers and (value.type, to) == (F64, F32):
            result = rounding.flush_if_tiny(result, rounding.convert(_twice(value), to, form.mode))
        return form.finished(result)
    whole = register.to(Int(int(source[1:])))
    return form.finished(rounding.from_integer(whole, to, form.mode, signed=source[0] == "s"))


def _to_tf32(form: _Form, value: Term) -> Term:
    """TF32 is a `float` whose 13 lowest bits are zero."""
    bits, half = value.bits, 1 << 12
    if "rna" in form.modifiers:  # the assembler's own code, which only cuts a NaN short, even to an infinity
        bits = bits.unless(abs(value) < math.inf, bits + half)
    else:
        bits = (bits + (bits >> 13 & 1) + (half - 1) if form.mode == "rn" else bits).unless(value.is_nan, 0x7FFF_FFFF)
    bits &= -2 * half
    if "satfinite" in form.modifiers:
        bits = bits.unless((bits & 0x7FFF_FFFF).equals(0x7F80_0000), bits - 2 * half)
    return form.finished(bits.cast("bitcast", F32))
