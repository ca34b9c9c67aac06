"""The video instructions behind CUDA's SIMD intrinsics, which see a word as two or four small integers."""

from kfuse.frontends.ptx.datatypes import U32, DataType
from kfuse.frontends.ptx.instructions.fallback import keep_as_assembly
from kfuse.frontends.ptx.instructions.rules import Operation, Rules
from kfuse.frontends.ptx.syntax import Name
from kfuse.frontends.semantics import intrinsic
from kfuse.ir.types import I32, Int, Vector
from kfuse.ir.values import FALSE, Value, integer

rule = Rules()
_OPCODES = " ".join(f"v{name}{count}" for name in ("add", "sub", "absdiff", "min", "max") for count in (2, 4))
_TYPES = ("s32 u32",) * 3


@rule(_OPCODES, *_TYPES, allows="sat")
@rule(_OPCODES, *_TYPES, needs="add")
def _lane_by_lane(op: Operation) -> Value | None:
    if any(isinstance(operand, Name) and "." in operand.text for operand in op.operands):  # it picks its own lanes
        keep_as_assembly(op)
        return None
    builder, name, count = op.builder, op.opcode[1:-1], int(op.opcode[-1])
    packed = Vector(count, Int(32 // count))

    def unpack(word: Value, of: DataType) -> Value:
        return builder.resize(builder.cast("bitcast", word, packed), Vector(count, I32), signed=of.is_signed)

    first, second, total = op.sources(U32, U32, U32)
    left, right = unpack(first, op.types[1]), unpack(second, op.types[2])
    if name in ("min", "max"):
        lanes = intrinsic(builder, f"s{name}", left, right)
    elif name == "absdiff":
        lanes = intrinsic(builder, "abs", builder.binary("sub", left, right), FALSE)
    else:
        lanes = builder.binary(name, left, right)

    if op.has("add"):
        for lane in range(count):
            total = builder.binary("add", total, builder.extract(lanes, lane))
        return total
    if op.has("sat"):
        span = 1 << (32 // count)
        lowest = -span // 2 if op.type.is_signed else 0
        lanes = intrinsic(builder, "smax", lanes, integer(lanes.type, lowest))
        lanes = intrinsic(builder, "smin", lanes, integer(lanes.type, lowest + span - 1))
    return builder.resize(lanes, packed)
