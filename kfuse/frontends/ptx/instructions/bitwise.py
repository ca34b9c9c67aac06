"""Logic, shifts and bit fields."""

from kfuse.frontends.ptx.datatypes import U32
from kfuse.frontends.ptx.instructions.rules import BITS, INTEGERS, WORDS, Operation, Rules
from kfuse.frontends.semantics import intrinsic, shift
from kfuse.ir.builder import Builder
from kfuse.ir.types import I8, I32, I64, Type
from kfuse.ir.values import FALSE, Integer, Value, integer

rule = Rules()

_PERMUTATION_MODES = {  # the selectors of plain `prmt` that the values 3, 2, 1 and 0 stand for
    "f4e": 0x6543_5432_4321_3210,
    "b4e": 0x0123_7012_6701_5670,
    "rc8": 0x3333_2222_1111_0000,
    "ecl": 0x3333_3222_3211_3210,
    "ecr": 0x3210_2210_1110_0000,
    "rc16": 0x3232_1010_3232_1010,
}


@rule("and or xor", f"pred {BITS}")
def _logic(op: Operation) -> Value:
    left, right = op.inputs(2)
    return op.builder.binary(op.opcode, left, right)


@rule("not", f"pred {BITS}")
def _not(op: Operation) -> Value:
    return op.builder.binary("xor", op.inputs(1)[0], -1)


@rule("cnot", BITS)
def _is_zero(op: Operation) -> Value:
    return op.builder.resize(op.builder.compare("eq", op.inputs(1)[0], 0), op.type.ir)


@rule("lop3", "b32")
def _look_up_bits(op: Operation) -> Value:
    *inputs, table = op.inputs(4)
    if not isinstance(table, Integer):
        raise op.frame.error("the table of lop3 must be a constant")
    return _truth_table(op.builder, inputs, table.value & 0xFF)


def _truth_table(builder: Builder, inputs: list[Value], table: int) -> Value:
    """Return the function as `f(0, ...) ^ (first & (f(0, ...) ^ f(1, ...)))`, which has few terms."""
    if not inputs or not table:
        return integer(I32, -1 if table else 0)
    rows_in_half = 1 << (len(inputs) - 1)
    if_set, if_clear = divmod(table, 1 << rows_in_half)
    change = builder.binary("and", inputs[0], _truth_table(builder, inputs[1:], if_clear ^ if_set))
    return builder.binary("xor", _truth_table(builder, inputs[1:], if_clear), change)


@rule("shl", BITS)
@rule("shr", f"{BITS} {INTEGERS}")
def _shift(op: Operation) -> Value:
    value, amount = op.sources(op.type, U32)
    return shift(op.builder, "shl" if op.opcode == "shl" else _right_shift(op), value, amount)


@rule("shf", "b32", allows="l r wrap clamp")
def _funnel_shift(op: Operation) -> Value:
    low, high, amount = op.inputs(3)
    direction = op.choice("lr")
    wrapped = intrinsic(op.builder, f"fsh{direction}", high, low, amount)
    if op.choice(("wrap", "clamp")) == "wrap":
        return wrapped
    return op.builder.select(op.builder.compare("ult", amount, 32), wrapped, low if direction == "l" else high)


@rule("popc", "b32 b64")
def _count_ones(op: Operation) -> Value:
    return op.builder.resize(intrinsic(op.builder, "ctpop", *op.inputs(1)), I32)


@rule("clz", "b32 b64")
def _count_leading_zeros(op: Operation) -> Value:
    return op.builder.resize(intrinsic(op.builder, "ctlz", *op.inputs(1), FALSE), I32)


@rule("brev", "b32 b64")
def _reverse(op: Operation) -> Value:
    return intrinsic(op.builder, "bitreverse", *op.inputs(1))


@rule("bfind", WORDS, allows="shiftamt")
def _find_highest_bit(op: Operation) -> Value:
    builder, top = op.builder, op.type.bits - 1
    (value,) = op.inputs(1)
    if op.type.is_signed:
        value = builder.binary("xor", value, builder.binary("ashr", value, top))
    zeros = builder.resize(intrinsic(builder, "ctlz", value, FALSE), I32)
    if op.has("shiftamt"):
        return builder.select(builder.compare("ne", value, 0), zeros, -1)
    return builder.binary("sub", integer(I32, top), zeros)


@rule("bfe", WORDS)
def _extract_field(op: Operation) -> Value:
    builder = op.builder
    value, start, length = op.sources(op.type, U32, U32)
    start, length = (builder.binary("and", number, 0xFF) for number in (start, length))
    return _low_bits(op, shift(builder, _right_shift(op), value, start), length)


@rule("bfi", "b32 b64")
def _insert_field(op: Operation) -> Value:
    builder = op.builder
    field, base, start, length = op.sources(op.type, op.type, U32, U32)
    start, length = (builder.binary("and", number, 0xFF) for number in (start, length))
    mask = shift(builder, "shl", _ones(builder, op.type.ir, length), start)
    kept = builder.binary("and", base, builder.binary("xor", mask, -1))
    return builder.binary("or", kept, builder.binary("and", shift(builder, "shl", field, start), mask))


@rule("szext", "s32 u32", allows="wrap clamp")
def _extend_field(op: Operation) -> Value:
    value, length = op.inputs(2)
    return _low_bits(op, value, _wrapped(op, length))


@rule("bmsk", "b32", allows="wrap clamp")
def _mask(op: Operation) -> Value:
    start, length = (_wrapped(op, number) for number in op.inputs(2))
    return shift(op.builder, "shl", _ones(op.builder, I32, length), start)


@rule("prmt", "b32", allows=" ".join(_PERMUTATION_MODES))
def _permute(op: Operation) -> Value:
    builder = op.builder
    low, high, selectors = op.inputs(3)
    if mode := op.choice(_PERMUTATION_MODES, ""):
        row = builder.resize(builder.binary("shl", builder.binary("and", selectors, 3), 4), I64)
        selectors = builder.resize(builder.binary("lshr", integer(I64, _PERMUTATION_MODES[mode]), row), I32)
    result = integer(I32, 0)
    for position in range(4):
        byte = _select_byte(builder, low, high, builder.binary("lshr", selectors, 4 * position))
        result = builder.binary("or", result, builder.binary("shl", builder.resize(byte, I32), 8 * position))
    return result


def _select_byte(builder: Builder, low: Value, high: Value, selector: Value) -> Value:
    """Return the byte that the low three bits of `selector` name, or its sign if the fourth is set."""
    from_high, wants_sign = (builder.compare("ne", builder.binary("and", selector, bit), 0) for bit in (4, 8))
    start = builder.binary("shl", builder.binary("and", selector, 3), 3)
    byte = builder.resize(builder.binary("lshr", builder.select(from_high, high, low), start), I8)
    return builder.select(wants_sign, builder.binary("ashr", byte, 7), byte)


def _right_shift(op: Operation) -> str:
    return "ashr" if op.type.is_signed else "lshr"


def _wrapped(op: Operation, number: Value) -> Value:
    """Apply `.wrap`. The shifts that follow clamp by themselves."""
    return op.builder.binary("and", number, 31) if op.choice(("wrap", "clamp")) == "wrap" else number


def _ones(builder: Builder, of: Type, count: Value) -> Value:
    return builder.binary("xor", shift(builder, "shl", integer(of, -1), count), -1)


def _low_bits(op: Operation, value: Value, length: Value) -> Value:
    """Return the low `length` bits of `value`, extended as the instruction's type says."""
    builder = op.builder
    if not op.type.is_signed:
        return builder.binary("and", value, _ones(builder, value.type, length))
    spare = intrinsic(builder, "usub.sat", integer(I32, op.type.bits), length)
    return shift(builder, "ashr", shift(builder, "shl", value, spare), spare)
