"""Comparisons and selection."""

from kfuse.frontends.ptx.datatypes import PRED, DataType
from kfuse.frontends.ptx.instructions.rules import BITS, HALVES, INTEGERS, Operation, Rules
from kfuse.frontends.ptx.syntax import Operand, Real
from kfuse.frontends.semantics import intrinsic
from kfuse.ir.types import F32, I1, I16, I32, Vector, scalar_type
from kfuse.ir.values import Value, integer, zero

rule = Rules()

_ORDERINGS = ("lt", "le", "gt", "ge")
_EQUALITIES = {"eq": "eq", "ne": "ne"}
_UNSIGNED_ONLY = {"lo": "ult", "ls": "ule", "hi": "ugt", "hs": "uge"}
_SIGNED = _EQUALITIES | {name: f"s{name}" for name in _ORDERINGS} | _UNSIGNED_ONLY
_UNSIGNED = _EQUALITIES | {name: f"u{name}" for name in _ORDERINGS} | _UNSIGNED_ONLY
_FLOAT = {
    **{name: f"o{name}" for name in (*_EQUALITIES, *_ORDERINGS)},
    **{f"{name}u": f"u{name}" for name in (*_EQUALITIES, *_ORDERINGS)},
    "num": "ord",
    "nan": "uno",
}
_COMBINATIONS = ("and", "or", "xor")
_INTEGER_MODIFIERS = " ".join((*_SIGNED, *_COMBINATIONS))
_FLOAT_MODIFIERS = " ".join((*_FLOAT, *_COMBINATIONS))
_SELECTABLE = f"{BITS} {INTEGERS} f32 f64"
_SET_RESULTS = "u16 s16 u32 s32 f16 bf16 f32"

_CLASSES = {  # as masks of `llvm.is.fpclass`; PTX counts zero as normal
    "finite": 0x1F8,
    "infinite": 0x204,
    "number": 0x3FC,
    "notanumber": 0x003,
    "normal": 0x168,
    "subnormal": 0x090,
}
_SMALLEST_NORMAL: dict[str, Operand] = {"f32": Real(0x0080_0000, 32), "f16": 0x0400, "f16x2": 0x0400_0400}


@rule("setp", f"{BITS} {INTEGERS}", allows=_INTEGER_MODIFIERS)
@rule("setp", f"f32 f64 {HALVES}", allows=_FLOAT_MODIFIERS)
@rule("setp", "f32 f16 f16x2", needs="ftz", allows=_FLOAT_MODIFIERS)
def _set_predicate(op: Operation) -> None:
    builder, holds = op.builder, _compare(op, op.type)
    if isinstance(holds.type, Vector):
        first, second = builder.extract(holds, 0), builder.extract(holds, 1)
    else:
        first, second = holds, builder.binary("xor", holds, 1)
    op.write_pair(_combine(op, first), _combine(op, second))


@rule("set", _SET_RESULTS, f"{BITS} {INTEGERS}", allows=_INTEGER_MODIFIERS)
@rule("set", _SET_RESULTS, "f16 bf16 f32 f64", allows=_FLOAT_MODIFIERS)
@rule("set", _SET_RESULTS, "f16 f32", needs="ftz", allows=_FLOAT_MODIFIERS)
def _set(op: Operation) -> Value:
    return _truth_value(op, _combine(op, _compare(op, op.types[1])))


@rule("set", "u32 s32 f16x2 bf16x2", "f16x2 bf16x2", allows=_FLOAT_MODIFIERS)
@rule("set", "u32 s32 f16x2", "f16x2", needs="ftz", allows=_FLOAT_MODIFIERS)
def _set_halves(op: Operation) -> Value:
    holds = _compare(op, op.types[1])
    return _truth_value(op, op.vector(I1, [_combine(op, op.builder.extract(holds, lane)) for lane in range(2)]))


@rule("selp", _SELECTABLE)
def _select(op: Operation) -> Value:
    if_true, if_false, condition = op.sources(op.type, op.type, PRED)
    return op.builder.select(condition, if_true, if_false)


@rule("slct", _SELECTABLE, "s32")
@rule("slct", _SELECTABLE, "f32", allows="ftz")
def _select_by_sign(op: Operation) -> Value:
    if_true, if_false, number = op.sources(op.type, op.type, op.types[1])
    number = _flushed(op, number, op.types[1]) if op.has("ftz") else number
    condition = op.builder.compare("oge" if number.type == F32 else "sge", number, zero(number.type))
    return op.builder.select(condition, if_true, if_false)


@rule("testp", "f32 f64", allows=" ".join(_CLASSES))
def _test_class(op: Operation) -> Value:
    mask = integer(I32, _CLASSES[op.choice(_CLASSES)])
    return op.builder.call(I1, f"llvm.is.fpclass.{op.type.name}", *op.inputs(1), mask)


def _compare(op: Operation, of: DataType) -> Value:
    op.expect_operands(4 if op.choice(_COMBINATIONS, "") else 3)
    relations = _FLOAT if of.is_float else _SIGNED if of.is_signed else _UNSIGNED
    left, right = op.read(1, of), op.read(2, of)
    if op.has("ftz") and not (of.ir == F32 and any(map(_is_normal_float, op.operands[1:3]))):
        left, right = _flushed(op, left, of), _flushed(op, right, of)
    return op.builder.compare(relations[op.choice(relations)], left, right)


def _is_normal_float(operand: Operand) -> bool:
    """Against such a constant, a subnormal compares as zero does."""
    return isinstance(operand, Real) and abs(float(operand)) >= 2.0**-126


def _flushed(op: Operation, value: Value, of: DataType) -> Value:
    """Return zero in place of a subnormal. No comparison sees that its sign is lost."""
    smallest = op.frame.read(_SMALLEST_NORMAL[of.name], of)
    is_tiny = op.builder.compare("olt", intrinsic(op.builder, "fabs", value), smallest)
    return op.builder.select(is_tiny, zero(value.type), value)


def _combine(op: Operation, holds: Value) -> Value:
    combination = op.choice(_COMBINATIONS, "")
    return op.builder.binary(combination, holds, op.read(3, PRED)) if combination else holds


def _truth_value(op: Operation, holds: Value) -> Value:
    """Return 1.0 or all ones where `holds`, and zero elsewhere."""
    if op.type.is_float:
        return op.builder.cast("uitofp", holds, op.type.ir)
    return op.builder.cast("sext", holds, op.type.ir if scalar_type(holds.type) == holds.type else Vector(2, I16))
