"""Lifts the PTX inside an LLVM `call asm`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from kfuse.errors import CompileError
from kfuse.frontends.ptx.body import lift_scope
from kfuse.frontends.ptx.datatypes import TYPES, DataType
from kfuse.frontends.ptx.frame import Frame
from kfuse.frontends.ptx.parser import parse_statements
from kfuse.frontends.ptx.syntax import Declaration, Name, PtxFunction, PtxModule, Scope
from kfuse.frontends.semantics import reinterpret
from kfuse.ir import model
from kfuse.ir.builder import Builder
from kfuse.ir.types import I64, Array, Pointer, Struct, Type, result_types
from kfuse.ir.values import Integer, Value

_FILE = "<inline assembly>"
_REGISTERS = {
    "b": "pred",
    "c": "b16",
    "h": "b16",
    "r": "b32",
    "l": "b64",
    "N": "b64",
    "q": "b128",
    "f": "f32",
    "d": "f64",
}
_PLACEHOLDER = re.compile(r"\$(?:(?P<bare>\d{1,9})|\{(?P<braced>\d{1,9})(?::\w*)?\}|(?P<other>\$|\{:uid\}))")


def lift_assembly(builder: Builder, call: model.Instruction) -> Value | None:
    """Emit what the inline PTX of `call` does, and return its result.

    If the PTX branches, the builder ends in a new block, and phis that named its old block name the new one.
    If the PTX cannot be lifted, this raises `CompileError` and leaves the function as it was.
    """
    assert call.assembly is not None
    start = builder.block
    with _all_or_nothing(builder):
        frame = Frame(builder, PtxModule(_FILE), None, _refuse_variable)
        results = result_types(call.type)
        spellings, outputs = _bind_operands(frame, call, len(results))
        text = _substitute(frame, call.assembly.template, spellings)
        scope = parse_statements(text, _FILE)
        _check_self_contained(frame, scope, text)
        lift_scope(frame, scope)
        if builder.block.is_terminated:
            builder.block = builder.new_block("unreached")
        values = [_convert(frame, frame.value(output), of) for output, of in zip(outputs, results, strict=True)]
    if builder.block is not start:
        for block in builder.function.blocks:
            for phi in block.phis:
                phi.labels = [builder.block.label if label == start.label else label for label in phi.labels]
    if isinstance(call.type, Struct):
        return builder.aggregate(call.type, values)
    return values[0] if values else None


@contextmanager
def _all_or_nothing(builder: Builder) -> Iterator[None]:
    """Undo what was built if lifting fails. It only adds blocks, allocas, and instructions at the builder's place."""
    blocks, start = builder.function.blocks, builder.block
    block_count = len(blocks)
    saved = [(block, list(block.instructions)) for block in (blocks[0], start)]
    try:
        yield
    except CompileError:
        del blocks[block_count:]
        for block, instructions in saved:
            block.instructions[:] = instructions
        builder.block = start
        raise


def _refuse_variable(item: Declaration | PtxFunction) -> Value:
    raise CompileError(f"inline assembly declares the variable {item.name}", file=_FILE, line=item.line)


def _bind_operands(frame: Frame, call: model.Instruction, result_count: int) -> tuple[list[str], list[Name]]:
    """Give each operand a register that holds it. Return how to spell each in the text, and the outputs."""
    assert call.assembly is not None
    constraints = [text for text in call.assembly.constraints.split(",") if text and not text.startswith("~")]
    outputs = [_declare(frame, number, text.lstrip("=&")) for number, text in enumerate(constraints[:result_count])]
    if len(constraints) != result_count + len(call.operands):
        raise frame.error("the constraints do not match the operands")
    spellings = [name.text for name, _ in outputs]
    for constraint, value in zip(constraints[result_count:], call.operands, strict=True):
        if constraint in ("n", "i") and isinstance(value, Integer):
            spellings.append(str(value.value))
            continue
        is_tied = constraint.isdecimal() and int(constraint) < result_count
        name, of = outputs[int(constraint)] if is_tied else _declare(frame, len(spellings), constraint)
        frame.write(name, _convert(frame, value, of.ir))
        spellings.append(name.text)
    return spellings, [name for name, _ in outputs]


def _declare(frame: Frame, number: int, constraint: str) -> tuple[Name, DataType]:
    if constraint not in _REGISTERS:
        raise frame.error(f"the constraint {constraint!r} is not supported")
    register = Declaration(frame.line, "reg", _REGISTERS[constraint], f"%asm_operand_{number}")
    frame.declare(register)
    return Name(register.name), TYPES[register.type]


def _convert(frame: Frame, value: Value, to: Type) -> Value:
    builder = frame.builder
    if isinstance(value.type, Array | Struct) or isinstance(to, Array | Struct):
        raise frame.error("an operand does not fit a register")
    if isinstance(value.type, Pointer):
        value = builder.cast("ptrtoint", value, I64)
    if isinstance(to, Pointer):
        return builder.cast("inttoptr", reinterpret(builder, value, I64), to)
    return reinterpret(builder, value, to)


def _substitute(frame: Frame, template: str, spellings: list[str]) -> str:
    def spell(found: re.Match[str]) -> str:
        if found["other"]:  # labels are local to their statement here, so any number is unique enough
            return "$" if found["other"] == "$" else "0"
        number = int(found["bare"] or found["braced"])
        if number >= len(spellings):
            raise frame.error(f"there is no operand {number}")
        return spellings[number]

    return _PLACEHOLDER.sub(spell, template)


def _check_self_contained(frame: Frame, scope: Scope, text: str) -> None:
    """Refuse to take away a register that is declared, outside braces, for later assembly to use.

    One that is also written and read here is taken for a temporary.
    """
    for statement in scope.statements:
        if isinstance(statement, Declaration):
            number = r"\d*" if statement.count else ""
            if len(re.findall(rf"(?<![\w.%$]){re.escape(statement.name)}{number}(?![\w$])", text)) < 3:
                raise frame.error(f"{statement.name} is declared for other inline assembly")
