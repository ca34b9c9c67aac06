"""Gives Numba's IR the meaning that NVVM, its usual back end, gives it where that is not LLVM's."""

from functools import partial

from kfuse.frontends import semantics
from kfuse.ir.builder import Builder
from kfuse.ir.model import Instruction, Module
from kfuse.ir.rewriting import rewrite
from kfuse.ir.types import F32, I8, I16, I32, I64, PTR, VOID, Type
from kfuse.ir.values import Integer, Value, undefined, zero

_CONTRACT = "contract"
_RELAXED = 'syncscope("device") monotonic'


def follow_nvvm(module: Module, *, fastmath: bool) -> None:
    """Rewrite each operation that NVVM compiles differently from LLVM, so that results are those under Numba."""
    for function in module.functions.values():
        if function.blocks:
            rewrite(function, partial(_as_in_nvvm, fastmath))
        elif _returns_nothing(function.name, function.return_type):
            function.return_type = VOID


def _as_in_nvvm(fastmath: bool, builder: Builder, instruction: Instruction) -> Value | None:
    operands = instruction.operands
    match instruction.opcode:
        case "fadd" | "fsub" | "fmul":  # it fuses them whatever their flags say
            instruction.flags = (_CONTRACT,)
        case "fdiv" if fastmath and instruction.type == F32:
            return semantics.pure_assembly(builder, "div.full.ftz.f32", F32, *operands)
        case "frem":
            return _remainder(builder, *operands)
        case "fptosi" | "fptoui" if instruction.type == I8:  # so 300.0 wraps, where 8 bits would saturate
            return builder.resize(builder.cast(instruction.opcode, operands[0], I16), I8)
        case "shl" | "lshr" | "ashr" if instruction.type == I64 and not isinstance(operands[1], Integer):
            operands[1] = builder.resize(builder.resize(operands[1], I32), I64)
        case "atomicrmw":  # LLVM would order them with the host's accesses, and some with all others
            instruction.ordering = _RELAXED
        case "cmpxchg":
            instruction.ordering = f"{_RELAXED} monotonic"
        case "call" if _returns_nothing(instruction.callee_name, instruction.type):
            builder.call(VOID, instruction.callee_name, *operands)
            return undefined(PTR)
    return None


def _returns_nothing(function: str, declared: Type) -> bool:
    """Numba declares libdevice's `void` functions, such as `sincos`, as returning its `None`."""
    return function.startswith("__nv_") and declared == PTR


def _remainder(builder: Builder, dividend: Value, divisor: Value) -> Value:
    """This is not `fmod`: the quotient is rounded, so `1.0 % 0.1` is not nearly 0.1."""
    left, right = (semantics.intrinsic(builder, "fabs", each) for each in (dividend, divisor))
    times = semantics.intrinsic(builder, "floor", builder.binary("fdiv", left, right))
    rest = builder.binary("fsub", left, builder.binary("fmul", times, right, _CONTRACT), _CONTRACT)
    negated = builder.negate(rest)
    return builder.select(builder.compare("olt", dividend, zero(dividend.type)), negated, rest)
