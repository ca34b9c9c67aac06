"""Settles what LLVM leaves open: which operations fuse, and what out-of-range operands give."""

from collections import Counter

from kfuse.frontends import semantics
from kfuse.frontends.llvm_ir.libdevice import needs_library
from kfuse.ir.builder import Builder
from kfuse.ir.model import BINARY, Function, Instruction
from kfuse.ir.rewriting import rewrite
from kfuse.ir.types import F32, Vector, scalar_type
from kfuse.ir.values import FALSE, Local, Symbol, Value

_SHIFTS, _DIVISIONS = ("shl", "lshr", "ashr"), ("udiv", "sdiv", "urem", "srem")
_CONVERSIONS = ("fptosi", "fptoui")
_POISON_ON_REQUEST = ("llvm.ctlz.", "llvm.cttz.", "llvm.abs.")
# Intrinsics that leave a choice open, of rounding twice or of the sign of zero, and those that settle it.
_SETTLED = {"fmuladd": "fma", "minnum": "minimumnum", "maxnum": "maximumnum"}
_FLUSHING = frozenset(
    {"fma", "sqrt", "minimumnum", "maximumnum", "minimum", "maximum", "canonicalize"}
    | {"floor", "ceil", "trunc", "rint", "nearbyint", "round", "roundeven"}
)


def intrinsic_family(instruction: Instruction) -> str:
    """Return `sqrt` for a call of `llvm.sqrt.f32`, and the empty string for anything but an intrinsic."""
    return instruction.callee_name.split(".")[1] if instruction.callee_name.startswith("llvm.") else ""


def define_results(builder: Builder, instruction: Instruction) -> Value | None:
    """Give a result wherever a GPU gives one, so that LLVM cannot fold poison across a kernel boundary."""
    opcode, operands = instruction.opcode, instruction.operands
    if opcode in _SHIFTS:
        return semantics.shift(builder, opcode, *operands)
    if opcode in _DIVISIONS:
        return semantics.divide(builder, opcode, *operands)
    if opcode in _CONVERSIONS:
        return semantics.float_to_int(builder, operands[0], instruction.type, signed=opcode == "fptosi")
    if instruction.callee_name.startswith(_POISON_ON_REQUEST):
        operands[1] = FALSE
    if instruction.callee_name.startswith("llvm.expect."):
        return operands[0]
    if (family := intrinsic_family(instruction)) in _SETTLED:
        return builder.call(instruction.type, instruction.callee_name.replace(family, _SETTLED[family]), *operands)
    return None


def can_flush(instruction: Instruction) -> bool:
    """Whether flushing subnormal floats to zero changes what an instruction does."""
    is_arithmetic = instruction.opcode in BINARY or instruction.opcode in ("fcmp", "fpext", "fptrunc")
    types = (instruction.type, *(operand.type for operand in instruction.operands))
    return (is_arithmetic or intrinsic_family(instruction) in _FLUSHING) and F32 in map(scalar_type, types)


def split_maths_vectors(builder: Builder, instruction: Instruction) -> Value | None:
    """Work lane by lane, since the maths library takes only scalars."""
    return _lane_by_lane(builder, instruction) if needs_library(instruction) else None


def split_float_vectors(builder: Builder, instruction: Instruction) -> Value | None:
    """Work lane by lane where subnormals are flushed, since each lane becomes inline assembly of its own."""
    return _lane_by_lane(builder, instruction) if can_flush(instruction) else None


def _lane_by_lane(builder: Builder, instruction: Instruction) -> Value | None:
    if not isinstance(of := instruction.type, Vector):
        return None
    return builder.aggregate(of, (_one_lane(builder, instruction, of, index) for index in range(of.count)))


def _one_lane(builder: Builder, instruction: Instruction, of: Vector, index: int) -> Value:
    lane = instruction.copy()
    lane.name, lane.type = None, of.element
    lane.operands = [builder.extract(each, index) if isinstance(each.type, Vector) else each for each in lane.operands]
    if isinstance(lane.callee, Symbol):  # llvm.sin.v2f32 becomes llvm.sin.f32
        lane.callee = Symbol(lane.callee.type, lane.callee.name.replace(f".v{of.count}", "."))
    return builder.emit(lane)


def choose_fused_multiply_adds(function: Function) -> None:
    """Fuse each product that may be contracted into the one sum that uses it. The flags that allow it go afterwards."""
    definitions = function.definitions()
    uses = Counter(operand for instruction in function.instructions() for operand in instruction.operands)

    def factors(value: Value) -> list[Value] | None:
        product = definitions.get(value.name) if isinstance(value, Local) else None
        return product.operands if product and _contracts(product, "fmul") and uses[value] == 1 else None

    def fuse(builder: Builder, total: Instruction) -> Value | None:
        def negated_if_subtracted(value: Value) -> Value:
            return builder.negate(value) if total.opcode == "fsub" else value

        if not _contracts(total, "fadd", "fsub"):
            return None
        left, right = total.operands
        if pair := factors(left):
            return semantics.intrinsic(builder, "fma", *pair, negated_if_subtracted(right))
        if pair := factors(right):
            return semantics.intrinsic(builder, "fma", negated_if_subtracted(pair[0]), pair[1], left)
        return None

    rewrite(function, fuse)


def _contracts(instruction: Instruction, *opcodes: str) -> bool:
    return instruction.opcode in opcodes and not {"contract", "fast"}.isdisjoint(instruction.flags)
