"""Floating-point arithmetic: LLVM's own where it rounds to nearest and keeps subnormals, assembly otherwise."""

from kfuse.frontends.ptx.instructions.rules import FLOATS, HALVES, Operation, Rules
from kfuse.frontends.ptx.syntax import Real
from kfuse.frontends.semantics import intrinsic, pure_assembly
from kfuse.ir.values import Value

rule = Rules()
_ROUNDINGS = ("rn", "rz", "rm", "rp")
_VARIANTS = f"{' '.join(_ROUNDINGS)} ftz sat relu approx full NaN xorsign abs oob"


@rule("add sub mul", FLOATS, allows="rn")
@rule("div", "f32 f64", needs="rn")
def _arithmetic(op: Operation) -> Value:
    left, right = op.inputs(2)
    return op.builder.binary(f"f{op.opcode}", left, right)


@rule("fma mad", FLOATS, needs="rn")
def _fused_multiply_add(op: Operation) -> Value:
    return intrinsic(op.builder, "fma", *op.inputs(3))


@rule("rcp", "f32 f64", needs="rn")
def _reciprocal(op: Operation) -> Value:
    return op.builder.binary("fdiv", op.frame.read(Real.of(1.0), op.type), op.inputs(1)[0])


@rule("sqrt", "f32 f64", needs="rn")
def _square_root(op: Operation) -> Value:
    return intrinsic(op.builder, "sqrt", *op.inputs(1))


@rule("abs", FLOATS)
def _absolute(op: Operation) -> Value:
    return intrinsic(op.builder, "fabs", *op.inputs(1))


@rule("neg", FLOATS)
def _negate(op: Operation) -> Value:
    return op.builder.negate(op.inputs(1)[0])


@rule("copysign", "f32 f64")
def _copy_sign(op: Operation) -> Value:
    sign, magnitude = op.inputs(2)
    return intrinsic(op.builder, "copysign", magnitude, sign)


@rule("min max", "f64")
@rule("min max", f"f32 {HALVES}", allows="NaN")
def _extreme(op: Operation) -> Value:
    op.expect_operands(3, 4)
    result, *others = op.inputs(len(op.operands) - 1)
    for other in others:
        result = intrinsic(op.builder, op.opcode + ("imum" if op.has("NaN") else "imumnum"), result, other)
    return result


@rule("add sub mul div min max", FLOATS, allows=_VARIANTS)
def _binary_variant(op: Operation) -> Value:
    mnemonic = op.mnemonic
    if op.opcode in ("add", "sub", "mul") and not op.choice(_ROUNDINGS, ""):
        # Without a rounding the assembler may contract it, even with an instruction of another fused kernel.
        mnemonic = mnemonic.replace(".", ".rn.", 1)
    count = 3 if op.opcode in ("min", "max") and len(op.operands) == 4 else 2
    return pure_assembly(op.builder, mnemonic, op.type.ir, *op.inputs(count))


@rule("fma mad", FLOATS, allows=_VARIANTS)
def _fused_variant(op: Operation) -> Value:
    return pure_assembly(op.builder, "fma" + op.mnemonic.removeprefix(op.opcode), op.type.ir, *op.inputs(3))


@rule("abs neg rcp sqrt rsqrt sin cos lg2 ex2 tanh", FLOATS, allows=_VARIANTS)
def _unary_variant(op: Operation) -> Value:
    return pure_assembly(op.builder, op.mnemonic, op.type.ir, *op.inputs(1))
