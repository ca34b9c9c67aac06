"""Moves and conversions."""

from kfuse.frontends.ptx.datatypes import TYPES, DataType
from kfuse.frontends.ptx.instructions.rules import BITS, FLOATS, INTEGERS, Operation, Rules
from kfuse.frontends.ptx.syntax import SINK
from kfuse.frontends.semantics import intrinsic, pure_assembly
from kfuse.ir.types import F32, Vector
from kfuse.ir.values import Value, integer

rule = Rules()
_INTEGERS = f"s8 u8 {INTEGERS}"
_SCALAR_FLOATS = "f16 bf16 f32 f64"
_ANY = " ".join(name for name in TYPES if name != "pred")
_TO_INTEGRAL = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


@rule("mov", f"pred b128 {BITS} {INTEGERS} {FLOATS}")
def _move(op: Operation) -> Value | None:
    op.expect_operands(2)
    frame, builder = op.frame, op.builder
    destinations, sources = map(frame.lanes, op.operands)
    parts = destinations or sources
    if not parts:
        return op.read(1, op.type)
    part = TYPES.get(f"b{op.type.bits // len(parts)}")
    if part is None or len(parts) not in (1, 2, 4) or (destinations and sources):
        raise frame.error(f"{op.mnemonic} cannot be split into these parts")
    if sources:
        return op.vector(part.ir, [frame.read(source, part) for source in sources])
    whole = builder.cast("bitcast", op.read(1, op.type), Vector(len(parts), part.ir))
    for lane, destination in enumerate(parts):
        if destination != SINK:
            frame.write(destination, builder.extract(whole, lane))
    return None


@rule("mov", f"{BITS} {INTEGERS} f32 f64", allows="v2 v4")
def _move_vector(op: Operation) -> None:
    op.expect_operands(2)
    destinations, sources = (op.lanes(operand, int(op.choice(("v2", "v4"))[1])) for operand in op.operands)
    values = [op.frame.read(source, op.type) for source in sources]
    for destination, value in zip(destinations, values, strict=True):
        op.frame.write(destination, value)


@rule("cvt", _INTEGERS, _INTEGERS, allows="sat")
def _integer_to_integer(op: Operation) -> Value:
    builder, (target, source) = op.builder, op.types
    (value,) = op.sources(source)
    if op.has("sat"):
        if source.is_signed and (not target.is_signed or target.bits < source.bits):
            lowest = -(1 << (target.bits - 1)) if target.is_signed else 0
            value = intrinsic(builder, "smax", value, integer(source.ir, lowest))
        if _largest(target) < _largest(source):
            value = intrinsic(
                builder, "smin" if source.is_signed else "umin", value, integer(source.ir, _largest(target))
            )
    return builder.resize(value, target.ir, signed=source.is_signed)


def _largest(of: DataType) -> int:
    return (1 << (of.bits - 1 if of.is_signed else of.bits)) - 1


@rule("cvt", _SCALAR_FLOATS, _INTEGERS, needs="rn", allows="ftz")  # no integer is subnormal
def _integer_to_float(op: Operation) -> Value:
    target, source = op.types
    return op.builder.cast("sitofp" if source.is_signed else "uitofp", op.sources(source)[0], target.ir)


@rule("cvt", "f32 f64", "f16 bf16")
@rule("cvt", "f64", "f32")
def _widen(op: Operation) -> Value:
    return op.builder.cast("fpext", op.sources(op.types[1])[0], op.type.ir)


@rule("cvt", "f16 bf16", "f32 f64", needs="rn")
@rule("cvt", "f32", "f64", needs="rn")
def _narrow(op: Operation) -> Value:
    return op.builder.cast("fptrunc", op.sources(op.types[1])[0], op.type.ir)


@rule("cvt", "f16x2 bf16x2", "f32", needs="rn")
def _narrow_pair(op: Operation) -> Value:
    high, low = op.sources(op.types[1], op.types[1])
    return op.builder.cast("fptrunc", op.vector(F32, [low, high]), op.type.ir)


@rule("cvt", "f16", "f16", allows=" ".join(_TO_INTEGRAL))
@rule("cvt", "bf16", "bf16", allows=" ".join(_TO_INTEGRAL))
@rule("cvt", "f32", "f32", allows=" ".join(_TO_INTEGRAL))
@rule("cvt", "f64", "f64", allows=" ".join(_TO_INTEGRAL))
def _round_to_integral(op: Operation) -> Value:
    (value,) = op.inputs(1)
    rounding = op.choice(_TO_INTEGRAL, "")
    return intrinsic(op.builder, _TO_INTEGRAL[rounding], value) if rounding else value


@rule("cvt", "s8 u8", "bf16", allows=" ".join(_TO_INTEGRAL))
def _bfloat_to_byte(op: Operation) -> Value:
    """Go through `.f32`: with `.bf16` the assembler insists on an 8-bit register, which LLVM cannot give."""
    wide = op.builder.cast("fpext", op.sources(op.types[1])[0], F32)
    return pure_assembly(op.builder, op.mnemonic.replace("bf16", "f32"), op.type.ir, wide)


@rule("cvt", _ANY, _ANY, allows=f"{' '.join(_TO_INTEGRAL)} rn rna rz rm rp ftz sat satfinite relu")
def _other_conversion(op: Operation) -> Value:
    """Float to integer is among these: see `semantics.float_to_int`."""
    target, source = op.types
    count = 2 if target.name.endswith("x2") and not source.name.endswith("x2") else 1
    return pure_assembly(op.builder, op.mnemonic, target.ir, *op.sources(*[source] * count))
