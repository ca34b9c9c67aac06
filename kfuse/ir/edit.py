"""Edits of a function's blocks: removing dead code, inserting code, and splicing in another function's body."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from kfuse.ir.builder import Builder
from kfuse.ir.model import TERMINATORS, Block, Function, Instruction
from kfuse.ir.values import Local, Value

_HAS_EFFECTS = TERMINATORS | {"store", "atomicrmw", "cmpxchg", "fence", "call"}


def remove_unreachable_blocks(function: Function) -> None:
    """Drop the blocks that no branch leads to any more, and every phi operand whose edge is gone."""
    blocks = {block.label: block for block in function.blocks}
    reached, pending = set(), [function.blocks[0].label]
    while pending:
        if (label := pending.pop()) not in reached:
            reached.add(label)
            pending += blocks[label].terminator.labels
    function.blocks = [block for block in function.blocks if block.label in reached]
    for block in function.blocks:
        for phi in block.phis:
            incoming = dict(zip(phi.labels, phi.operands, strict=True))
            sources = [source for source in incoming if source in reached]
            phi.labels = [source for source in sources for to in blocks[source].terminator.labels if to == block.label]
            phi.operands = [incoming[source] for source in phi.labels]


def remove_dead_code(function: Function) -> None:
    """Drop the instructions that no effect depends on. Every call counts as an effect."""
    live = needed_by(filter(_has_effects, function.instructions()), function)
    for block in function.blocks:
        block.instructions = [instruction for instruction in block.instructions if instruction in live]


def needed_by(roots: Iterable[Instruction], function: Function) -> set[Instruction]:
    """Return some instructions, and all that their operands are computed from."""
    definitions, pending = function.definitions(), list(roots)
    needed = set(pending)
    while pending:
        for value in pending.pop().uses():
            if isinstance(value, Local) and (source := definitions.get(value.name)) and source not in needed:
                needed.add(source)
                pending.append(source)
    return needed


def _has_effects(instruction: Instruction) -> bool:
    """An atomic load may order later accesses, even if its value is not used."""
    return instruction.opcode in _HAS_EFFECTS or "volatile" in instruction.flags or bool(instruction.ordering)


@contextmanager
def before(builder: Builder, block: Block, instruction: Instruction) -> Iterator[None]:
    """Build in front of an instruction. What is built may have control flow of its own."""
    index, resumed = block.instructions.index(instruction), builder.block
    block.instructions, rest = block.instructions[:index], block.instructions[index:]
    builder.block = block
    yield
    builder.block.instructions += rest
    if builder.block is not block:
        for phi in (phi for each in builder.function.blocks if each.label in rest[-1].labels for phi in each.phis):
            phi.labels = [builder.block.label if label == block.label else label for label in phi.labels]
    builder.block = resumed


def splice(builder: Builder, function: Function, resolve: Callable[[Local], Value], hint: str) -> dict[str, Block]:
    """Move the body of a void function to the builder's position, where `ret` falls through. Return its new blocks.

    `resolve` supplies each value that the body uses but does not define. It may build what it needs.
    """
    names = {name: builder.fresh(f"{hint}.{name}") for name in function.definitions()}
    outer: dict[str, Value] = {}

    def rename(value: Value) -> Value:
        if not isinstance(value, Local):
            return value
        if value.name in names:
            return Local(value.type, names[value.name])
        if value.name not in outer:
            outer[value.name] = resolve(value)
        return outer[value.name]

    function.map_uses(rename)
    blocks = {block.label: builder.new_block(f"{hint}.{block.label}") for block in function.blocks}
    builder.jump(blocks[function.blocks[0].label])
    builder.block = builder.new_block(f"{hint}.done")
    for block in function.blocks:
        for instruction in block.instructions:
            instruction.name = instruction.name and names[instruction.name]
            instruction.labels = [blocks[label].label for label in instruction.labels]
            _move(instruction, blocks[block.label], builder)
    return blocks


def _move(instruction: Instruction, block: Block, builder: Builder) -> None:
    if instruction.opcode == "ret":
        block.instructions.append(Instruction("br", labels=[builder.block.label]))
    elif instruction.opcode == "alloca" and not any(isinstance(count, Local) for count in instruction.operands):
        builder.function.blocks[0].instructions.insert(0, instruction)
    else:
        block.instructions.append(instruction)
