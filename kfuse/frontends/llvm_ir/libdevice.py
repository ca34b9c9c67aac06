"""NVIDIA's maths library. It is printed once, and only the functions that a kernel calls are ever read."""

import functools
import re
from dataclasses import replace
from pathlib import Path

from kfuse.errors import CompileError
from kfuse.ir import llvm
from kfuse.ir.builder import Builder
from kfuse.ir.model import Function, Instruction, Module, Variable
from kfuse.ir.reader import read_printed
from kfuse.ir.types import F32, F64, I32, I64, Float, Int, member_type
from kfuse.ir.values import Literal, Local, Symbol, Value, integer, leaves, unquote

# The intrinsics that NVPTX has no instruction for.
_MATHS = re.compile(
    r"llvm\.(a?(sin|cos|tan)|(sin|cos|tan)h|atan2|sincos|exp(2|10)?|log(2|10)?|powi?|ldexp|frexp|modf|ll?r(ound|int))\."
)
_REFLECTION = ("__nvvm_reflect", "llvm.nvvm.reflect")
_ARCHITECTURE = 750  # the oldest GPU of CUDA 13


def needs_library(instruction: Instruction) -> bool:
    """Whether NVPTX has no instruction for an operation, and libdevice has a function."""
    return instruction.opcode == "frem" or _MATHS.match(instruction.callee_name) is not None


def call_for_maths(builder: Builder, instruction: Instruction) -> Value | None:
    """Replace scalar maths that LLVM would abort on by a call. Half floats are computed as floats."""
    if not needs_library(instruction) or not isinstance(of := instruction.operands[0].type, Float):
        return None
    name = instruction.callee_name.split(".")[1] if instruction.callee_name else "fmod"
    wide, suffix = (F64, "") if of == F64 else (F32, "f")
    arguments = [_widen(builder, operand, wide) for operand in instruction.operands]

    def call(function: str, *extra: Value) -> Value:
        return builder.cast("fptrunc", builder.call(wide, f"__nv_{function}{suffix}", *arguments, *extra), of)

    if isinstance(instruction.type, Int):
        rounded = builder.call(I64, f"__nv_ll{name.lstrip('l')}{suffix}", *arguments)
        return builder.resize(rounded, instruction.type, signed=True)
    if name == "sincos":
        pair = call("sin"), call("cos")
    elif name == "modf":
        slot = builder.alloca(wide)
        pair = call(name, slot), builder.cast("fptrunc", builder.load(wide, slot), of)
    elif name == "frexp":
        slot = builder.alloca(I32)
        pair = call(name, slot), builder.resize(builder.load(I32, slot), member_type(instruction.type, 1), signed=True)
    else:
        return call(name)
    return builder.aggregate(instruction.type, pair)


def _widen(builder: Builder, value: Value, to: Float) -> Value:
    if isinstance(value.type, Float):
        return builder.cast("fpext", value, to)
    return builder.resize(value, I32, signed=True)


def link(module: Module) -> None:
    """Add the definition of each libdevice function that the module uses, and of all that those use."""
    pending = [
        name for function in module.functions.values() for name in _mentions(function) if name.startswith("__nv_")
    ]
    while pending:
        name = pending.pop()
        declared = module.functions.get(name)
        if (declared and declared.blocks) or name in module.variables or (found := _definition(name)) is None:
            continue
        if isinstance(found, Variable):
            module.add(replace(found))
            continue
        if declared and _shape(declared) != _shape(found):
            raise CompileError(f"{name} is declared as {_shape(declared)}, but libdevice has {_shape(found)}")
        module.add(found.copy())
        pending += _mentions(found)


def _mentions(function: Function) -> list[str]:
    return [value.name for user in function.instructions() for value in user.uses() if isinstance(value, Symbol)]


def _shape(function: Function) -> str:
    return f"{function.return_type}({', '.join(str(parameter.type) for parameter in function.parameters)})"


@functools.cache
def _definition(name: str) -> Function | Variable | None:
    texts, context = _library()
    if name not in texts:
        return None
    module = read_printed(f"{context}\n{texts[name]}")
    return module.functions.get(name) or module.variables[name]


@functools.cache
def _library() -> tuple[dict[str, str], str]:
    """Return the text of each definition, and the types and attributes that they refer to."""
    from cuda.pathfinder import find_bitcode_lib

    try:
        bitcode = Path(find_bitcode_lib("device")).read_bytes()
    except (RuntimeError, OSError) as error:
        raise CompileError(f"this kernel needs libdevice: pip install 'cuda-toolkit[nvvm]' ({error})") from None
    text = llvm.reprint(bitcode).replace("@.str", "@__nv.str")  # clang gives a program's own strings the same names
    text = text.replace("@llvm.tanh.f32", "@__nv_tanhf")  # what LLVM's upgrade makes of __nv_fast_tanhf
    pieces = re.finditer(r"^@([\w.]+) = .*$|^define [^@]*@([\w.]+)\(.*\n(?:.+\n|\n)*?\}$", text, re.MULTILINE)
    context = re.findall(r"^(?:%\S+ = type|attributes) .*$", text, re.MULTILINE)
    return {piece[1] or piece[2]: piece[0] for piece in pieces}, "\n".join(context)


def answers(*, flushes: bool, precise: bool) -> dict[bytes, int]:
    """Return what `__nvvm_reflect` gives for each question, by which libdevice chooses among its variants."""
    precision = dict.fromkeys((b"__CUDA_PREC_SQRT", b"__CUDA_PREC_DIV"), int(precise))
    return {b"__CUDA_FTZ": int(flushes), b"__CUDA_ARCH": _ARCHITECTURE, **precision}


def answer_reflection(module: Module, known: dict[bytes, int], builder: Builder, call: Instruction) -> Value | None:
    """Answer `__nvvm_reflect`. Left to LLVM, every answer would be 0, and `sqrtf` would be approximate."""
    if call.callee_name not in _REFLECTION:
        return None
    question = _string_behind(module, builder.function, call.operands[0])
    if question is None:
        raise CompileError(f"{builder.function.name} calls __nvvm_reflect with something other than a string constant")
    return integer(call.type, known.get(question, 0))


def _string_behind(module: Module, function: Function, pointer: Value) -> bytes | None:
    while isinstance(pointer, Local):
        cast = function.definitions().get(pointer.name)
        if cast is None or cast.opcode not in ("addrspacecast", "bitcast", "getelementptr"):
            return None
        pointer = cast.operands[0]
    symbol = next(leaves(pointer))
    variable = module.variables.get(symbol.name) if isinstance(symbol, Symbol) else None
    if variable and isinstance(variable.initializer, Literal) and variable.initializer.text.startswith('c"'):
        return unquote(variable.initializer.text).rstrip(b"\0")
    return None
