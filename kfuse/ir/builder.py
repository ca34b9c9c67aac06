"""Appends instructions to a function."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from kfuse.ir.model import Block, Function, Instruction
from kfuse.ir.types import I1, I8, I32, I64, PTR, VOID, Float, Int, Type, Vector, member_type, scalar_type, shaped_like
from kfuse.ir.values import TRUE, Local, Symbol, Value, integer, undefined


class Builder:
    """Builds at the end of `block`. To rewrite a block, take its instructions out and `emit` those that stay."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self._taken = {parameter.name for parameter in function.parameters}
        self._taken |= {block.label for block in function.blocks} | function.definitions().keys()
        self._numbers = itertools.count()
        self.block = function.blocks[-1] if function.blocks else self.new_block("entry")

    def fresh(self, hint: str = "t") -> str:
        """Return a name that the function does not use."""
        name = hint
        while name in self._taken:
            name = f"{hint}.{next(self._numbers)}"
        self._taken.add(name)
        return name

    def new_block(self, hint: str) -> Block:
        self.function.blocks.append(Block(self.fresh(hint)))
        return self.function.blocks[-1]

    def emit(self, instruction: Instruction, hint: str = "t") -> Local:
        """Append an instruction, naming its result if it has no name yet."""
        if instruction.name is None and instruction.type != VOID:
            instruction.name = self.fresh(hint)
        self.block.instructions.append(instruction)
        return Local(instruction.type, instruction.name or "")

    def binary(self, opcode: str, left: Value, right: Value | int, *flags: str) -> Value:
        return self.emit(Instruction(opcode, left.type, operands=[left, _like(left, right)], flags=flags))

    def negate(self, value: Value) -> Value:
        """Flip the sign of a float."""
        return self.emit(Instruction("fneg", value.type, operands=[value]))

    def compare(self, predicate: str, left: Value, right: Value | int) -> Value:
        opcode = "fcmp" if isinstance(scalar_type(left.type), Float) else "icmp"
        operands = [left, _like(left, right)]
        return self.emit(Instruction(opcode, shaped_like(left.type, I1), operands=operands, predicate=predicate))

    def select(self, condition: Value, if_true: Value, if_false: Value | int) -> Value:
        return self.emit(Instruction("select", if_true.type, operands=[condition, if_true, _like(if_true, if_false)]))

    def cast(self, opcode: str, value: Value, to: Type) -> Value:
        """Return `value` converted, or as it is if it has that type already."""
        return value if value.type == to else self.emit(Instruction(opcode, to, operands=[value]))

    def resize(self, value: Value, to: Type, *, signed: bool = False) -> Value:
        """Truncate or extend an integer."""
        source, target = scalar_type(value.type), scalar_type(to)
        assert isinstance(source, Int) and isinstance(target, Int), (source, target)
        return self.cast("trunc" if target.bits < source.bits else "sext" if signed else "zext", value, to)

    def alloca(self, of: Type, align: int | None = None, hint: str = "slot") -> Local:
        """Reserve a variable in the entry block, where SROA looks for them."""
        slot = Instruction("alloca", PTR, self.fresh(hint), element=of, align=align or of.align)
        self.function.blocks[0].instructions.insert(0, slot)
        return slot.result

    def offset(self, pointer: Value, distance: Value | int) -> Value:
        """Return the address `distance` bytes after `pointer`."""
        if distance == 0:
            return pointer
        index = integer(I64, distance) if isinstance(distance, int) else distance
        return self.emit(Instruction("getelementptr", pointer.type, operands=[pointer, index], element=I8))

    def load(self, of: Type, pointer: Value, align: int | None = None, *, invariant: bool = False) -> Value:
        return self.emit(Instruction("load", of, operands=[pointer], align=align or of.align, invariant=invariant))

    def store(self, value: Value, pointer: Value, align: int | None = None) -> None:
        self.emit(Instruction("store", operands=[value, pointer], align=align or value.type.align))

    def call(self, of: Type, callee: str | Value, *arguments: Value, attributes: tuple[str, ...] = ()) -> Value:
        target = Symbol(PTR, callee) if isinstance(callee, str) else callee
        return self.emit(Instruction("call", of, operands=list(arguments), callee=target, attributes=attributes))

    def extract(self, aggregate: Value, index: int) -> Value:
        """Return one element of a vector, an array or a struct."""
        of = member_type(aggregate.type, index)
        if isinstance(aggregate.type, Vector):
            return self.emit(Instruction("extractelement", of, operands=[aggregate, integer(I32, index)]))
        return self.emit(Instruction("extractvalue", of, operands=[aggregate], indices=(index,)))

    def insert(self, aggregate: Value, element: Value, index: int) -> Value:
        """Return a vector, an array or a struct with one element replaced."""
        if isinstance(aggregate.type, Vector):
            operands = [aggregate, element, integer(I32, index)]
            return self.emit(Instruction("insertelement", aggregate.type, operands=operands))
        return self.emit(Instruction("insertvalue", aggregate.type, operands=[aggregate, element], indices=(index,)))

    def aggregate(self, of: Type, members: Iterable[Value]) -> Value:
        """Return a vector, an array or a struct that holds `members`."""
        whole: Value = undefined(of)
        for index, member in enumerate(members):
            whole = self.insert(whole, member, index)
        return whole

    def phi(self, incoming: Sequence[tuple[Value, Block]]) -> Value:
        values, labels = [value for value, _ in incoming], [block.label for _, block in incoming]
        return self.emit(Instruction("phi", values[0].type, operands=values, labels=labels))

    def jump(self, target: Block) -> None:
        self.emit(Instruction("br", labels=[target.label]))

    def branch(self, condition: Value, if_true: Block, if_false: Block) -> None:
        self.emit(Instruction("br", operands=[condition], labels=[if_true.label, if_false.label]))

    def ret(self, value: Value | None = None) -> None:
        self.emit(Instruction("ret", operands=[] if value is None else [value]))

    @contextmanager
    def when(self, condition: Value, hint: str = "then") -> Iterator[None]:
        """Run what is built inside only if `condition` holds."""
        if condition == TRUE:
            yield
            return
        start, self.block = self.block, self.new_block(hint)
        body = self.block
        yield
        after = self.new_block(f"{hint}.done")
        if not self.block.is_terminated:
            self.jump(after)
        self.block = start
        self.branch(condition, body, after)
        self.block = after

    @contextmanager
    def loop(self, start: Value, stop: Value, hint: str = "loop", stride: Value | int = 1) -> Iterator[Value]:
        """Run what is built inside for each signed value from `start` up to, and without, `stop`."""
        with self.when(self.compare("slt", start, stop), f"{hint}.enter"):
            before, header = self.block, self.new_block(hint)
            self.jump(header)
            self.block = header
            counter = Instruction("phi", start.type, operands=[start], labels=[before.label])
            yield self.emit(counter, f"{hint}.counter")
            following = self.binary("add", counter.result, stride, "nsw")
            counter.operands.append(following)
            counter.labels.append(self.block.label)
            after = self.new_block(f"{hint}.exit")
            self.branch(self.compare("slt", following, stop), header, after)
            self.block = after


def _like(model: Value, value: Value | int) -> Value:
    """Give a Python integer the type of the other operand."""
    return integer(model.type, value) if isinstance(value, int) else value
