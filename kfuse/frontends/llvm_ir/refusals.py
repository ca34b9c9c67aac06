"""Refuses IR on which LLVM would end the process, or which no device could link."""

import re
from collections.abc import Collection, Iterator

from kfuse.errors import CompileError
from kfuse.frontends.names import demangle
from kfuse.ir.model import MEMORY, Instruction, Module
from kfuse.ir.printer import print_instruction
from kfuse.ir.types import CONSTANT, GENERIC, GLOBAL, LOCAL, SHARED, VOID, Int, Pointer, scalar_type
from kfuse.ir.values import Assembly, Integer, Symbol

_SPACES = (GENERIC, GLOBAL, SHARED, CONSTANT, LOCAL)
_RUNTIME = ("vprintf", "__assertfail", "malloc", "free")
_SCOPES = ("block", "cluster", "device")
_NO_VALUES = ("undef", "poison", "zeroinitializer")
_CONVERSIONS_TO_INTEGER = ("llvm.fptos", "llvm.fptou")
_CONSTRAINT = re.compile(r"=?&?[bchrlfdqni]|\d+")
_ESCAPE = re.compile(r"\$[$(|)]|\$\{:uid\}")


def check_interface(module: Module, symbol: str) -> None:
    """Refuse a kernel that no launch could call, with all the reasons at once."""
    problems = [f"refers to the kernel {demangle(other.name)}" for other in module.kernels if other.name != symbol]
    if module.functions[symbol].return_type != VOID:
        problems.append("returns a value")
    for parameter in module.functions[symbol].parameters:
        of = parameter.type
        is_odd_pointer = isinstance(of, Pointer) and of.space not in (GENERIC, GLOBAL) and not parameter.byval
        if is_odd_pointer or (isinstance(of, Int) and of.bits not in (1, 8, 16, 32, 64, 128)):
            problems.append(f"has a parameter of type {of}, which a launch cannot pass")
    _refuse(symbol, problems)


def check_code(module: Module, linked_later: Collection[str]) -> None:
    """Refuse variables and instructions that NVPTX cannot compile, with all the reasons at once."""
    problems = [
        f"has the variable {variable.name} in address space {variable.space}"
        for variable in module.variables.values()
        if variable.space not in _SPACES or variable.space == LOCAL
    ]
    problems += [
        f"gives the shared variable {variable.name} an initial value"
        for variable in module.variables.values()
        if variable.space == SHARED and variable.initializer and str(variable.initializer) not in _NO_VALUES
    ]
    for function in module.functions.values():
        for instruction in function.instructions():
            problems += _undefined(module, instruction, (*_RUNTIME, *linked_later))
            problems += [f"{problem}: {print_instruction(instruction)[:160]}" for problem in _problems(instruction)]
    _refuse(module.entry.name, problems)


def _refuse(symbol: str, problems: list[str]) -> None:
    if problems:
        listing = "".join(f"\n  it {problem}" for problem in dict.fromkeys(problems))
        raise CompileError(f"the kernel {demangle(symbol)} cannot run on a GPU:{listing}")


def _undefined(module: Module, instruction: Instruction, supplied: Collection[str]) -> Iterator[str]:
    for value in instruction.uses():
        if isinstance(value, Symbol) and value.name not in module.variables:
            function = module.functions.get(value.name)
            if not (function and function.blocks) and not value.name.startswith("llvm.") and value.name not in supplied:
                yield f"calls {demangle(value.name)}, which is not defined; link its definition into the module"


def _problems(instruction: Instruction) -> Iterator[str]:
    types = (instruction.type, *(operand.type for operand in instruction.operands))
    spaces = [of.space for of in types if isinstance(of, Pointer)]
    if any(space not in _SPACES for space in spaces):
        yield "uses an address space that NVPTX lacks"
    if instruction.opcode == "addrspacecast" and spaces and GENERIC not in spaces:
        yield "casts between two address spaces that share no memory"
    if instruction.opcode in MEMORY - {"load"} and instruction.address.type == Pointer(CONSTANT):
        yield "writes to constant memory"
    if _converts(instruction) and any(scalar_type(of).size > 8 for of in types):
        yield "converts between a float and an integer of more than 64 bits"
    if instruction.ordering:
        yield from _atomic_problems(instruction)
    if instruction.assembly:
        yield from _assembly_problems(instruction, instruction.assembly)


def _converts(instruction: Instruction) -> bool:
    return instruction.opcode in ("sitofp", "uitofp") or instruction.callee_name.startswith(_CONVERSIONS_TO_INTEGER)


def _atomic_problems(instruction: Instruction) -> Iterator[str]:
    scope = re.match(r'syncscope\("(.*)"\)', instruction.ordering)
    if scope and scope[1] not in _SCOPES:
        yield "uses a scope that NVPTX lacks"
    if instruction.opcode != "fence":
        size = instruction.accessed_type.size
        if size > 8:
            yield "has an atomic access of more than 8 bytes"
        elif (instruction.align or size) < size:
            yield "has a misaligned atomic access"


def _assembly_problems(call: Instruction, code: Assembly) -> Iterator[str]:
    constraints = [constraint for constraint in code.constraints.split(",") if constraint and constraint[0] != "~"]
    if not all(map(_CONSTRAINT.fullmatch, constraints)):
        yield "has inline assembly with a constraint that NVPTX lacks"
    inputs = [constraint for constraint in constraints if constraint[0] != "="]
    pairs = zip(inputs, call.operands, strict=False)
    if any(constraint in ("n", "i") and not isinstance(operand, Integer) for constraint, operand in pairs):
        yield "gives inline assembly a variable where it needs a constant"
    references = re.findall(r"\$(\d*)", re.sub(r"\$\{(\d+)\}", r"$\1", _ESCAPE.sub("", code.template)))
    if any(not number or int(number) >= len(constraints) for number in references):
        yield "has inline assembly that names an operand it is not given"
