"""Builds the model from text that LLVM printed.

Only that one spelling is read: an instruction to a line, in this LLVM's dialect. Other text goes through `llvm.read`.
"""

import re
from collections.abc import Iterator

from kfuse.ir.model import (
    BINARY,
    CASTS,
    FAST_MATH_FLAGS,
    KERNEL_CONVENTION,
    POISON_FLAGS,
    Block,
    Function,
    Instruction,
    Module,
    Parameter,
    Variable,
)
from kfuse.ir.tokens import Scope, Tokens
from kfuse.ir.types import I1, METADATA, PTR, Struct, Type, Vector, member_type, scalar_type, shaped_like
from kfuse.ir.values import Value

_FLAGS = FAST_MATH_FLAGS | POISON_FLAGS | {"volatile", "weak", "atomic"}
_ORDERINGS = frozenset({"syncscope", "unordered", "monotonic", "acquire", "release", "acq_rel", "seq_cst"})
_LINKAGES = frozenset(
    {"private", "internal", "available_externally", "linkonce", "linkonce_odr", "weak", "weak_odr", "common"}
    | {"appending"}
)
_TYPED_OPERANDS = frozenset(
    {"store", "select", "fneg", "freeze", "atomicrmw", "cmpxchg", "fence", "unreachable", "br", "ret"}
    | {"extractelement", "insertelement", "shufflevector", "extractvalue", "insertvalue"}
)


def read_printed(text: str) -> Module:
    """Return the module. Raises `CompileError` for what the model cannot hold, such as aliases and exceptions."""
    scope = Scope(_unused_prefix(text))
    scope.named_types = dict(re.findall(r'^(%"[^"]*"|%\S+) = type (.*)$', text, re.MULTILINE))
    scope.attribute_groups = dict(re.findall(r"^attributes (#\d+) = \{(.*)\}$", text, re.MULTILINE))
    module, lines = Module(triple=""), iter(text.split("\n"))
    for line in lines:
        if line.startswith("target triple"):
            module.triple = line.split('"')[1]
        elif line.startswith("@"):
            module.add(_variable(Tokens(line, scope)))
        elif line.startswith("define"):
            module.add(_definition(Tokens(line, scope), lines))
        elif line.startswith("declare") and "@llvm." not in line:  # the printer declares intrinsics
            module.add(_signature(Tokens(line, scope))[0])
    return module


def _unused_prefix(text: str) -> str:
    """Return a prefix that makes no number into a name that the text already has."""
    prefix = "v"
    while re.search(rf"[%@\n]{prefix}\d+(?![-\w$.])", text):
        prefix += "_"
    return prefix


def _variable(tokens: Tokens) -> Variable:
    name = tokens.name()
    tokens.expect("=")
    words, space = [], 0
    while tokens.peek() not in ("global", "constant"):
        if tokens.peek() in ("alias", "ifunc"):
            raise tokens.unsupported("aliases")
        if tokens.peek() == "addrspace":
            space = tokens.address_space()
        else:
            words.append(tokens.attribute())
    constant = tokens.take() == "constant"
    of = tokens.type()
    initializer = tokens.value(of) if tokens.peek() not in ("", ",") else None
    align = None
    while tokens.peek():
        if tokens.take() == "align":
            align = int(tokens.take())
    linkage = next((word for word in words if word in _LINKAGES), "")
    return Variable(name, of, initializer, space, constant, linkage, align, "externally_initialized" in words)


def _signature(tokens: Tokens) -> tuple[Function, int]:
    """Return the function, and how many of its parameters LLVM numbered."""
    words = tokens.attributes_until(tokens.at_type)
    return_type = tokens.type()
    function = Function(tokens.name(), return_type)
    function.linkage = next((word for word in words if word in _LINKAGES), "")
    function.convention = KERNEL_CONVENTION if KERNEL_CONVENTION in words else ""
    numbered = 0
    tokens.expect("(")
    while not tokens.accept(")"):
        of = tokens.type()
        words = tokens.attributes_until(lambda: tokens.peek()[0] in "%,)")
        numbered += tokens.peek()[1:].isdigit()
        name = tokens.name() if tokens.peek()[0] == "%" else f"argument{len(function.parameters)}"
        byval = next((Tokens(word[6:-1], tokens.scope).type() for word in words if word.startswith("byval(")), None)
        others = tuple(word for word in words if not word.startswith("byval("))
        function.parameters.append(Parameter(of, name, others, byval))
        tokens.accept(",")
    function.attributes = tokens.function_attributes()
    return function, numbered


def _definition(header: Tokens, lines: Iterator[str]) -> Function:
    function, numbered = _signature(header)
    for line in lines:
        if line == "}":
            break
        if line.startswith("  switch "):
            while not line.rstrip().endswith("]") and "], !" not in line:
                line += next(lines)
        tokens = Tokens(line, header.scope)
        if not (first := tokens.peek()) or first.startswith("#dbg"):
            continue
        if not line.startswith(" "):
            function.blocks.append(Block(tokens.name()))
            continue
        if not function.blocks:  # LLVM prints no label on a numbered entry block
            function.blocks.append(Block(f"{header.scope.number_prefix}{numbered}"))
        instruction = _instruction(tokens)
        if not _declares_metadata(instruction):
            function.blocks[-1].instructions.append(instruction)
    return function


def _declares_metadata(instruction: Instruction) -> bool:
    return instruction.opcode == "call" and any(operand.type == METADATA for operand in instruction.operands)


def _instruction(tokens: Tokens) -> Instruction:
    name = None
    if tokens.peek(1) == "=":
        name = tokens.name()
        tokens.take()
    if tokens.peek() in ("tail", "musttail", "notail"):
        tokens.take()
    instruction = Instruction(tokens.take(), name=name)
    while tokens.peek() in _FLAGS:
        if (flag := tokens.take()) != "atomic":  # `ordering` implies it
            instruction.flags += (flag,)
    if instruction.opcode in ("icmp", "fcmp", "atomicrmw"):
        instruction.predicate = tokens.take()
    _leading_operands(instruction, tokens)
    if instruction.opcode != "call":
        _trailing_operands(instruction, tokens)
    instruction.type = _result_type(instruction)
    return instruction


def _leading_operands(instruction: Instruction, tokens: Tokens) -> None:
    """Read the part of an instruction whose form is its own."""
    opcode = instruction.opcode
    if opcode in BINARY or opcode in ("icmp", "fcmp"):
        first = tokens.typed_value()
        tokens.expect(",")
        instruction.operands = [first, tokens.value(first.type)]
    elif opcode in CASTS:
        instruction.operands = [tokens.typed_value()]
        tokens.expect("to")
        instruction.type = tokens.type()
    elif opcode == "load":
        instruction.type = tokens.type()
    elif opcode in ("alloca", "getelementptr"):
        instruction.element = tokens.type()
    elif opcode == "phi":
        instruction.type = tokens.type()
        while tokens.accept("["):
            instruction.operands.append(tokens.value(instruction.type))
            tokens.expect(",")
            instruction.labels.append(tokens.name())
            tokens.expect("]")
            tokens.accept(",")
    elif opcode == "switch":
        while not tokens.accept("]"):
            instruction.operands.append(tokens.typed_value())
            tokens.expect(",")
            tokens.expect("label")
            instruction.labels.append(tokens.name())
            tokens.accept("[")
    elif opcode == "call":
        _call(instruction, tokens)
    elif opcode not in _TYPED_OPERANDS:
        raise tokens.unsupported(f"the instruction {opcode!r}")


def _trailing_operands(instruction: Instruction, tokens: Tokens) -> None:
    """Read the rest of the line, in which each item shows by its first token what it is."""
    while token := tokens.peek():
        if token in (",", "void"):
            tokens.take()
        elif token == "align":
            tokens.take()
            instruction.align = int(tokens.take())
        elif token == "label":
            tokens.take()
            instruction.labels.append(tokens.name())
        elif token in _ORDERINGS:
            instruction.ordering = f"{instruction.ordering} {tokens.attribute()}".strip()
        elif token.isdigit():
            instruction.indices += (int(tokens.take()),)
        elif token[0] == "!":  # metadata, which comes last
            while tokens.peek():
                instruction.invariant |= tokens.take() == "!invariant.load"
        else:
            instruction.operands.append(tokens.typed_value())


def _call(call: Instruction, tokens: Tokens) -> None:
    def argument() -> tuple[Value, tuple[str, ...]]:
        of = tokens.type()
        words = tokens.attributes_until(tokens.at_value)
        return tokens.value(of), words

    tokens.attributes_until(tokens.at_type)
    call.type = tokens.type()
    if tokens.peek() == "(":
        raise tokens.unsupported("variadic calls")
    call.callee = tokens.value(PTR)
    tokens.expect("(")
    arguments = tokens.sequence(argument, ")")
    call.operands = [value for value, _ in arguments]
    if any(words for _, words in arguments):
        call.argument_attributes = tuple(words for _, words in arguments)
    call.attributes = tokens.function_attributes()


def _result_type(instruction: Instruction) -> Type:
    opcode, operands = instruction.opcode, instruction.operands
    if opcode in BINARY or opcode in ("fneg", "freeze", "insertelement", "insertvalue"):
        return operands[0].type
    if opcode in ("select", "atomicrmw"):
        return operands[1].type
    match opcode:
        case "icmp" | "fcmp":
            return shaped_like(operands[0].type, I1)
        case "alloca":
            return PTR
        case "getelementptr":
            shape = next((operand.type for operand in operands if isinstance(operand.type, Vector)), PTR)
            return shaped_like(shape, scalar_type(operands[0].type))
        case "cmpxchg":
            return Struct((operands[1].type, I1))
        case "extractelement":
            return scalar_type(operands[0].type)
        case "shufflevector":
            return shaped_like(operands[2].type, scalar_type(operands[0].type))
        case "extractvalue":
            of = operands[0].type
            for index in instruction.indices:
                of = member_type(of, index)
            return of
    return instruction.type
