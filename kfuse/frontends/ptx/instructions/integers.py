"""Integer arithmetic. All of it is plain IR, since fusion has to follow it."""

from kfuse.frontends.ptx.datatypes import S32, U32
from kfuse.frontends.ptx.instructions.rules import INTEGERS, SIGNED, WORDS, Operation, Rules
from kfuse.frontends.semantics import divide, intrinsic
from kfuse.ir.builder import Builder
from kfuse.ir.types import I1, I32, I64, Int
from kfuse.ir.values import FALSE, Value, integer

rule = Rules()
_PAIRS = "s16x2 u16x2"


@rule("add sub", f"{INTEGERS} {_PAIRS}")
def _add(op: Operation) -> Value:
    left, right = op.inputs(2)
    return op.builder.binary(op.opcode, left, right)


@rule("add sub", "s32", needs="sat")
def _add_saturating(op: Operation) -> Value:
    return intrinsic(op.builder, f"s{op.opcode}.sat", *op.inputs(2))


@rule("add sub", WORDS, needs="cc")
@rule("addc subc", WORDS, allows="cc")
def _add_in_chain(op: Operation) -> Value:
    left, right = op.inputs(2)
    return _with_carry(op, op.opcode.removesuffix("c"), left, right)


@rule("mul", INTEGERS, allows="lo hi")
@rule("mul", "s16 u16 s32 u32", needs="wide")
def _multiply(op: Operation) -> Value:
    left, right = op.inputs(2)
    return _product(op, left, right)


@rule("mad", INTEGERS, allows="lo hi")
@rule("mad", "s16 u16 s32 u32", needs="wide")
@rule("mad", "s32", needs="hi sat")
def _multiply_add(op: Operation) -> Value:
    left, right, addend = op.sources(op.type, op.type, op.type.doubled if op.has("wide") else op.type)
    return _accumulate(op, _product(op, left, right), addend)


@rule("mad", WORDS, needs="cc", allows="lo hi")
@rule("madc", WORDS, allows="lo hi cc")
def _multiply_add_in_chain(op: Operation) -> Value:
    left, right, addend = op.inputs(3)
    return _with_carry(op, "add", _product(op, left, right), addend)


@rule("mul24 mad24", "s32 u32", allows="lo hi")
@rule("mad24", "s32", needs="hi sat")
def _multiply_24(op: Operation) -> Value:
    builder, is_signed = op.builder, op.type.is_signed
    sources = op.inputs(2 if op.opcode == "mul24" else 3)
    left, right = (
        builder.resize(_field(builder, factor, 0, 24, is_signed), I64, signed=is_signed) for factor in sources[:2]
    )
    product = builder.binary("mul", left, right)
    if op.choice(("lo", "hi")) == "hi":
        product = builder.binary("lshr", product, 16)
    product = builder.resize(product, I32)
    return product if op.opcode == "mul24" else _accumulate(op, product, sources[2])


@rule("dp4a", "s32 u32", "s32 u32")
@rule("dp2a", "s32 u32", "s32 u32", allows="lo hi")
def _dot_product(op: Operation) -> Value:
    builder = op.builder
    left, right, total = op.sources(U32, U32, S32)
    count = 4 if op.opcode == "dp4a" else 2
    first_byte = 2 if count == 2 and op.choice(("lo", "hi")) == "hi" else 0
    for term in range(count):
        factor = _field(builder, left, term * 32 // count, 32 // count, op.types[0].is_signed)
        byte = _field(builder, right, 8 * (first_byte + term), 8, op.types[1].is_signed)
        total = builder.binary("add", total, builder.binary("mul", factor, byte))
    return total


@rule("sad", INTEGERS)
def _add_distance(op: Operation) -> Value:
    left, right, addend = op.inputs(3)
    larger, smaller = (intrinsic(op.builder, op.type.name[0] + which, left, right) for which in ("max", "min"))
    return op.builder.binary("add", addend, op.builder.binary("sub", larger, smaller))


@rule("div rem", INTEGERS)
def _divide(op: Operation) -> Value:
    left, right = op.inputs(2)
    return divide(op.builder, op.type.name[0] + op.opcode, left, right)


@rule("abs", SIGNED)
def _absolute(op: Operation) -> Value:
    return intrinsic(op.builder, "abs", *op.inputs(1), FALSE)


@rule("neg", SIGNED)
def _negate(op: Operation) -> Value:
    return op.builder.binary("sub", integer(op.type.ir, 0), op.inputs(1)[0])


@rule("min max", f"{INTEGERS} {_PAIRS}")
@rule("min max", "s32 s16x2", needs="relu")
def _extreme(op: Operation) -> Value:
    result = intrinsic(op.builder, op.type.name[0] + op.opcode, *op.inputs(2))
    return intrinsic(op.builder, "smax", result, integer(result.type, 0)) if op.has("relu") else result


def _product(op: Operation, left: Value, right: Value) -> Value:
    builder, part = op.builder, op.choice(("lo", "hi", "wide"))
    if part == "lo":
        return builder.binary("mul", left, right)
    left, right = (builder.resize(factor, op.type.doubled.ir, signed=op.type.is_signed) for factor in (left, right))
    product = builder.binary("mul", left, right)
    return product if part == "wide" else builder.resize(builder.binary("lshr", product, op.type.bits), op.type.ir)


def _accumulate(op: Operation, product: Value, addend: Value) -> Value:
    if op.has("sat"):
        return intrinsic(op.builder, "sadd.sat", product, addend)
    return op.builder.binary("add", product, addend)


def _with_carry(op: Operation, opcode: str, left: Value, right: Value) -> Value:
    """Add or subtract in twice the width, where the first bit beyond the result is the carry or the borrow.

    A GPU subtracts by adding the complement, so its flag is set when nothing is borrowed. The manual says otherwise,
    which shows only in a chain that both adds and subtracts.
    """
    builder, wide, inverts = op.builder, op.type.doubled.ir, int(opcode == "sub")
    total = builder.binary(opcode, builder.resize(left, wide), builder.resize(right, wide))
    if op.opcode.endswith("c"):
        incoming = builder.binary("xor", builder.load(I1, op.frame.carry), inverts)
        total = builder.binary(opcode, total, builder.resize(incoming, wide))
    if op.has("cc"):
        outgoing = builder.resize(builder.binary("lshr", total, op.type.bits), I1)
        builder.store(builder.binary("xor", outgoing, inverts), op.frame.carry)
    return builder.resize(total, op.type.ir)


def _field(builder: Builder, word: Value, start: int, width: int, is_signed: bool) -> Value:
    narrow = builder.resize(builder.binary("lshr", word, start), Int(width))
    return builder.resize(narrow, word.type, signed=is_signed)
