"""Rewrites the instructions of a function one at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from kfuse.ir.builder import Builder
from kfuse.ir.model import Function, Instruction
from kfuse.ir.types import VOID
from kfuse.ir.values import Value, undefined

Rule = Callable[[Builder, Instruction], Value | None]

DELETE = undefined(VOID)
"""What a rule returns in place of an instruction that has no result."""


def rewrite(function: Function, rule: Rule) -> None:
    """Offer each instruction to `rule`, which may build code before it, edit it, or return a value to replace it."""
    builder = Builder(function)
    phis = [phi for block in function.blocks for phi in block.phis]
    replaced: dict[Value, Value] = {}
    ends_in: dict[str, str] = {}  # for each block that the rule has split, its last part
    for block in list(function.blocks):
        instructions, block.instructions = block.instructions, []
        builder.block = block
        for instruction in instructions:
            value = rule(builder, instruction)
            if value is None:
                builder.block.instructions.append(instruction)
            elif instruction.name is not None:
                replaced[instruction.result] = value
        if builder.block is not block:
            ends_in[block.label] = builder.block.label
    for phi in phis:
        phi.labels = [ends_in.get(label, label) for label in phi.labels]
    substitute(function, replaced)


def substitute(function: Function, replaced: Mapping[Value, Value]) -> None:
    """Replace every use of a key by its value, which may be a key in turn."""

    def final(value: Value) -> Value:
        while value in replaced:
            value = replaced[value]
        return value

    if replaced:
        function.map_uses(final)


@contextmanager
def prologue(function: Function) -> Iterator[Builder]:
    """Yield a builder for straight-line code that runs before anything else in the function."""
    builder = Builder(function)
    builder.block = first = function.blocks[0]
    rest, first.instructions = first.instructions, []
    yield builder
    first.instructions += rest
