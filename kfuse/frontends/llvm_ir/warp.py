"""Maps the warp intrinsics that only NVIDIA's NVVM has, which take their mode as an operand, to LLVM's."""

from kfuse.errors import CompileError
from kfuse.ir.builder import Builder
from kfuse.ir.model import Instruction
from kfuse.ir.types import I1, I32, I64, Struct
from kfuse.ir.values import FALSE, Integer, Value, integer

_SHUFFLES = ("idx", "up", "down", "bfly")
_VOTES = ("all", "any", "uni", "ballot")
_PAIR = Struct((I32, I1))
_SIGNATURES = {
    "llvm.nvvm.shfl.sync.i32": (_PAIR, I32, I32, I32, I32, I32),
    "llvm.nvvm.vote.sync": (_PAIR, I32, I32, I1),
    "llvm.nvvm.match.all.sync.i32": (_PAIR, I32, I32),
    "llvm.nvvm.match.all.sync.i64": (_PAIR, I32, I64),
}


def map_warp_intrinsic(builder: Builder, call: Instruction) -> Value | None:
    """Each returns an integer and a flag, as do those of LLVM's whose names end in `p`."""
    name = call.callee_name
    if _SIGNATURES.get(name) != (call.type, *(operand.type for operand in call.operands)):
        return None
    if name == "llvm.nvvm.shfl.sync.i32":
        mask, _, *rest = call.operands
        return builder.call(call.type, f"llvm.nvvm.shfl.sync.{_mode(call, _SHUFFLES)}.i32p", mask, *rest)
    if name == "llvm.nvvm.vote.sync":
        mode, (mask, _, predicate) = _mode(call, _VOTES), call.operands
        result = builder.call(I32 if mode == "ballot" else I1, f"llvm.nvvm.vote.{mode}.sync", mask, predicate)
        return builder.aggregate(call.type, (result, FALSE) if mode == "ballot" else (integer(I32, 0), result))
    return builder.call(call.type, f"{name}p", *call.operands)


def _mode(call: Instruction, modes: tuple[str, ...]) -> str:
    mode = call.operands[1]
    if not isinstance(mode, Integer) or not 0 <= mode.value < len(modes):
        raise CompileError(f"the mode of {call.callee_name} must be a constant from 0 to {len(modes) - 1}, not {mode}")
    return modes[mode.value]
