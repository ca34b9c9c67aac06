"""Turns operations that only NVPTX knows into inline PTX, which the lifter then gives a meaning on every device.

LLVM's own instruction selection does the translating: the operation is compiled alone, between moves that stand for
its operands and results, and the PTX of that function is the inline assembly.
"""

import functools
import re

from kfuse.errors import CompileError
from kfuse.frontends.llvm_ir.arithmetic import can_flush, intrinsic_family
from kfuse.frontends.semantics import CONSTRAINTS, FLUSHES, as_integer
from kfuse.ir import llvm
from kfuse.ir.builder import Builder
from kfuse.ir.model import Function, Instruction, Module
from kfuse.ir.printer import print_module
from kfuse.ir.rewriting import DELETE
from kfuse.ir.types import I16, I32, I64, PTR, VOID, Int, Pointer, Struct, Type, result_types, returned_type
from kfuse.ir.values import Assembly, Local, Symbol, Value
from kfuse.workers import WorkerDiedError, WorkerKilledError

_ARCHITECTURE, _PTX_VERSION = "sm_90", 88

# What every device runs as it stands.
_PORTABLE = re.compile(
    r"llvm\.(abs|[su](min|max|cmp)|ct(pop|lz|tz)|bswap|bitreverse|fsh[lr]|[su](add|sub|mul)\.with\.overflow"
    r"|[su](add|sub)\.sat|fpto[su]i\.sat|fma|sqrt|fabs|copysign|floor|ceil|trunc|rint|nearbyint|round|roundeven"
    r"|(min|max)imum(num)?|is\.fpclass|vector\.reduce\.(f?add|f?mul|and|or|xor|[su]min|[su]max)|ptrmask"
    r"|mem(cpy|move|set)|objectsize|is\.constant|stack(save|restore)|trap)(\.|$)"
    r"|llvm\.nvvm\.(read\.ptx\.sreg\.((n?tid|n?ctaid)\.[xyz]|laneid|warpsize|lanemask\.\w+)$|activemask$"
    r"|barrier\.cta\.(sync|arrive|red)\.|bar\.warp\.sync$|shfl\.sync\.(idx|up|down|bfly)\.[if]32p?$"
    r"|vote\.(all|any|uni|ballot)\.sync$"
    r"|match\.(any\.sync\.i(32|64)|all\.sync\.i(32|64)p)$|redux\.sync\.(u?min|u?max|add|and|or|xor)$)"
)
# What depends on its operands alone. libdevice calls nothing else that takes any.
_PURE = re.compile(
    r"llvm\.nvvm\.((add|mul|div|fma|rcp|sqrt|rsqrt|ex2|lg2|sin|cos|fmin|fmax|fabs|floor|ceil|round|trunc|saturate)"
    r"(\.(r[nzmp]|approx|full|ftz))*\.(f|d|f32|f64)"
    r"|(f|d|u?i|u?ll)2(f|d|h|u?i|u?ll)(\.(r[nzmp]|ftz|hi|lo))+|lohi\.i2d|prmt|(mulhi|mul24|sad)\.u?(i|ll))"
    r"|llvm\.convert\.(from|to)\.fp16\.f32"
)


def select_instruction(flushes: bool, builder: Builder, instruction: Instruction) -> Value | None:
    """Replace an intrinsic that is not portable, or with `flushes` an operation on floats, by inline assembly."""
    name, must_flush = instruction.callee_name, flushes and can_flush(instruction)
    if not must_flush and (not intrinsic_family(instruction) or _PORTABLE.match(name)):
        return None
    results = result_types(instruction.type)
    operands = [operand for operand in instruction.operands if isinstance(operand, Local | Symbol)]
    if any(of.size > 8 for of in (*results, *(operand.type for operand in operands))):
        raise _unsupported(name)
    try:
        template = _template(_alone(instruction, flushes))
    except llvm.InvalidIRError:
        raise _unsupported(name) from None
    except WorkerKilledError:
        raise
    except WorkerDiedError as error:  # which is how LLVM says that it has no instruction
        raise _unsupported(name, error.log) from None
    outputs = tuple(map(_register, results))
    constraints = [f"={CONSTRAINTS[of]}" for of in outputs] + [CONSTRAINTS[_register(each.type)] for each in operands]
    is_pure = must_flush or (_PURE.fullmatch(name) is not None and bool(operands))
    if not is_pure:
        constraints.append("~{memory}")
    code = Assembly(PTR, template, ",".join(constraints), side_effects=not is_pure)
    value = builder.call(returned_type(outputs), code, *(_to_register(builder, operand) for operand in operands))
    if not isinstance(instruction.type, Struct):
        return _from_register(builder, value, instruction.type) if results else DELETE
    parts = (builder.extract(value, index) if len(results) > 1 else value for index in range(len(results)))
    members = (_from_register(builder, part, of) for part, of in zip(parts, results, strict=True))
    return builder.aggregate(instruction.type, members)


def _alone(instruction: Instruction, flushes: bool) -> str:
    """Return a module that does only `instruction`, on operands and results that are named as in inline assembly."""
    function = Function("operation", attributes=(FLUSHES,) if flushes else ())
    builder, results = Builder(function), result_types(instruction.type)
    copy = instruction.copy()
    copy.name, copy.flags, copy.attributes, copy.argument_attributes = None, (), (), ()
    number = len(results)
    for position, operand in enumerate(copy.operands):
        if isinstance(operand, Local | Symbol):
            of = _register(operand.type)
            move = Assembly(PTR, f"mov.b{of.bits} $0, OPERAND{number};", f"={CONSTRAINTS[of]}", side_effects=True)
            copy.operands[position] = _from_register(builder, builder.call(of, move), operand.type)
            number += 1
    value = builder.emit(copy)
    for number, member in enumerate(results):
        part, of = builder.extract(value, number) if isinstance(value.type, Struct) else value, _register(member)
        move = Assembly(PTR, f"mov.b{of.bits} OPERAND{number}, $0;", CONSTRAINTS[of], side_effects=True)
        builder.call(VOID, move, _to_register(builder, part))
    builder.ret()
    return print_module(Module({function.name: function}))


@functools.lru_cache(maxsize=1024)
def _template(module: str) -> str:
    """Return the PTX of the one function of a module, as the text of inline assembly."""
    ptx = llvm.emit_ptx(module, _ARCHITECTURE, _PTX_VERSION, optimize=False)
    code = re.sub(r"//.*", "", ptx)
    if ".extern" in code:  # LLVM took an unknown intrinsic for a function
        raise llvm.InvalidIRError(code)
    body = code[code.index("{") : code.rindex("}") + 1].replace("ret;", "").replace("$", "$$")
    body = re.sub(r"%(p|rs|r|rd|rq|f|fd)(?=[\d<])", r"local_\1", body)  # or they would hide the operands
    return " ".join(body.replace("OPERAND", "$").split())


def _register(of: Type) -> Int:
    return I16 if of.size <= 2 else I32 if of.size <= 4 else I64


def _to_register(builder: Builder, value: Value) -> Value:
    bits = builder.cast("ptrtoint" if isinstance(value.type, Pointer) else "bitcast", value, as_integer(value.type))
    return builder.resize(bits, _register(value.type))


def _from_register(builder: Builder, value: Value, to: Type) -> Value:
    return builder.cast("inttoptr" if isinstance(to, Pointer) else "bitcast", builder.resize(value, as_integer(to)), to)


def _unsupported(name: str, log: str = "") -> CompileError:
    advice = "write it as inline PTX, or give kfuse the kernel's PTX"
    return CompileError(f"LLVM {llvm.version()} cannot compile {name} for a GPU; {advice}", log=log)
