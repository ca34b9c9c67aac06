"""Operations as a GPU defines them, where LLVM's own would give poison or trap on the host.

Each takes scalars or vectors, and builds no control flow.
"""

from kfuse.ir.builder import Builder
from kfuse.ir.types import BF16, F32, F64, I1, I8, I16, I32, I64, I128, PTR, Float, Int, Type, Vector, scalar_type
from kfuse.ir.values import Assembly, Integer, Value, integer, leaves

PURE = ("nounwind", "willreturn", "memory(none)")
"""The attributes of inline assembly that only computes."""

FLUSHES = '"denormal-fp-math-f32"="preserve-sign,preserve-sign"'
"""The attribute of a function that flushes subnormal `float`s to zero."""

CONSTRAINTS: dict[Type, str] = {I1: "b", I16: "h", I32: "r", I64: "l", I128: "q", F32: "f", F64: "d"}
"""The letter with which inline assembly asks for a register of each type."""


def shift(builder: Builder, opcode: str, value: Value, amount: Value) -> Value:
    """Return `shl`, `lshr` or `ashr` by an unsigned amount of any width. Too large an amount shifts everything out."""
    bits = _bits(value.type)
    known = _constants(amount)
    if known and all(0 <= each < bits for each in known):
        plain = integer(value.type, known[0]) if len(set(known)) == 1 else builder.resize(amount, value.type)
        return builder.binary(opcode, value, plain)
    if opcode == "ashr":
        clamped = intrinsic(builder, "umin", amount, integer(amount.type, bits - 1))
        return builder.binary(opcode, value, builder.resize(clamped, value.type))
    shifted = builder.binary(opcode, value, builder.resize(amount, value.type))
    return builder.select(builder.compare("ult", amount, bits), shifted, 0)  # NVPTX makes this one instruction


def divide(builder: Builder, opcode: str, left: Value, right: Value) -> Value:
    """Return `udiv`, `sdiv`, `urem` or `srem`. Overflow wraps. PTX leaves a divisor of zero open: it gives all ones.

    The special cases test only the divisor, so they vanish once that is known, as a launch's arguments are.
    """
    is_signed = opcode.startswith("s")
    known = _constants(right)
    if known and 0 not in known and not (is_signed and -1 in known):
        return builder.binary(opcode, left, right)
    is_special = is_zero = builder.compare("eq", right, 0)
    if is_signed:
        is_minus_one = builder.compare("eq", right, -1)
        is_special = builder.binary("or", is_zero, is_minus_one)
        left = builder.select(is_minus_one, builder.binary("sub", integer(left.type, 0), left), left)
    result = builder.binary(opcode, left, builder.select(is_special, integer(right.type, 1), right))
    return builder.select(is_zero, integer(left.type, -1), result)


def float_to_int(builder: Builder, value: Value, to: Type, signed: bool) -> Value:
    """Round towards zero and saturate. NaN gives zero, or only the top bit if either type has 64 bits.

    This is assembly because `llvm.fptosi.sat` takes seven instructions in LLVM 22, and treats NaN differently.
    """
    if isinstance(to, Vector):
        lanes = (builder.extract(value, lane) for lane in range(to.count))
        return builder.aggregate(to, (float_to_int(builder, lane, to.element, signed) for lane in lanes))
    if to not in (I8, I16, I32, I64):  # PTX has no such conversion
        name = f"llvm.fpto{'s' if signed else 'u'}i.sat.{_suffix(to)}.{_suffix(value.type)}"
        return builder.call(to, name, value)
    if value.type == BF16:  # exact, and needs no sm_90
        value = builder.cast("fpext", value, F32)
    return pure_assembly(builder, f"cvt.rzi.{'s' if signed else 'u'}{_bits(to)}.{_suffix(value.type)}", to, value)


def intrinsic(builder: Builder, name: str, *arguments: Value) -> Value:
    """Call an LLVM intrinsic that is overloaded on, and returns, the type of its first argument."""
    of = arguments[0].type
    return builder.call(of, f"llvm.{name}.{_suffix(of)}", *arguments)


def pure_assembly(builder: Builder, mnemonic: str, of: Type, *arguments: Value) -> Value:
    """Return the result of one PTX instruction that only computes. LLVM may move or drop it, but never folds it."""
    returned = register_type(of)
    inputs = [reinterpret(builder, argument, register_type(argument.type)) for argument in arguments]
    template = f"{mnemonic} {', '.join(f'${number}' for number in range(1 + len(inputs)))};"
    constraints = ",".join(["=" + CONSTRAINTS[returned], *(CONSTRAINTS[value.type] for value in inputs)])
    result = builder.call(returned, Assembly(PTR, template, constraints, side_effects=False), *inputs, attributes=PURE)
    return reinterpret(builder, result, of)


def register_type(of: Type) -> Type:
    """Return the type in which inline assembly takes a value: halves, packed types and bytes go as integers."""
    return of if of in CONSTRAINTS else Int(max(8 * of.size, 16))


def reinterpret(builder: Builder, value: Value, to: Type, *, signed: bool = False) -> Value:
    """Return the bits of `value` as another type, cut or extended if that has another width."""
    source, target = as_integer(value.type), as_integer(to)
    if source != target:
        value = builder.resize(builder.cast("bitcast", value, source), target, signed=signed)
    return builder.cast("bitcast", value, to)


def as_integer(of: Type) -> Int:
    """Return the integer type with the same number of bits."""
    return of if isinstance(of, Int) else Int(8 * of.size)


def _bits(of: Type) -> int:
    return as_integer(scalar_type(of)).bits


def _constants(value: Value) -> list[int]:
    """Return every lane of an integer constant, or nothing if `value` is not one."""
    lanes = list(leaves(value)) if isinstance(value.type, Vector) else [value]
    known = [lane.value for lane in lanes if isinstance(lane, Integer)]
    return known if len(known) == len(lanes) else []


def _suffix(of: Type) -> str:
    if isinstance(of, Vector):
        return f"v{of.count}{_suffix(of.element)}"
    if isinstance(of, Float):
        return "bf16" if of == BF16 else f"f{of.bits}"
    return str(of)
