"""Constant expressions become instructions, so that later passes meet addresses in one form."""

from dataclasses import replace

from kfuse.frontends.normalize.unit import Unit
from kfuse.ir.builder import Builder
from kfuse.ir.model import Function, Instruction
from kfuse.ir.rewriting import prologue
from kfuse.ir.values import Aggregate, Expression, Symbol, Value, leaves


def expand_constant_expressions(unit: Unit) -> None:
    """Compute each at the start of its function. None can trap or has an effect, so the place does not matter."""
    for function in unit.module.functions.values():
        if users := [user for user in function.instructions() if any(map(_is_computed, user.operands))]:
            _expand_in(function, users)


def _is_computed(value: Value) -> bool:
    if isinstance(value, Aggregate):
        return any(isinstance(leaf, Symbol) for leaf in leaves(value))
    return isinstance(value, Expression)


def _expand_in(function: Function, users: list[Instruction]) -> None:
    expanded: dict[Value, Value] = {}

    def expand(builder: Builder, value: Value) -> Value:
        if not isinstance(value, Expression | Aggregate) or not _is_computed(value):
            return value
        if value not in expanded:
            parts = tuple(expand(builder, part) for part in value.operands)
            expanded[value] = _build(builder, replace(value, operands=parts))
        return expanded[value]

    with prologue(function) as builder:
        for user in users:
            user.operands = [expand(builder, operand) for operand in user.operands]


def _build(builder: Builder, value: Expression | Aggregate) -> Value:
    if isinstance(value, Expression):
        return builder.emit(Instruction(value.opcode, value.type, operands=list(value.operands), element=value.element))
    return builder.aggregate(value.type, value.operands)
