"""A builder with operators, so that formulas and the runtime read as what they compute."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kfuse.ir.builder import Builder
from kfuse.ir.model import Function, Instruction, Module, Parameter
from kfuse.ir.rewriting import substitute
from kfuse.ir.types import F32, F64, I1, I64, VOID, Float, Int, Pointer, Struct, Type
from kfuse.ir.values import FALSE, Local, Value, float_from_bits, integer

Operand = Value | int | float


@dataclass(frozen=True)
class Term(Value):
    """A scalar whose operators append to `code`. Integers are unsigned, and floats compare false with a NaN."""

    value: Value
    code: Code

    def like(self, other: Operand) -> Term:
        """Return a number as a constant of this type, and a value as it is."""
        return self.code.term(other) if isinstance(other, Value) else self.code.constant(self.type, other)

    def _binary(self, on_integers: str, on_floats: str, other: Operand) -> Term:
        opcode = on_floats if isinstance(self.type, Float) else on_integers
        return self.code.term(self.code.binary(opcode, self, self.like(other)))

    def _relation(self, on_integers: str, on_floats: str, other: Operand) -> Term:
        return self.compare(on_floats if isinstance(self.type, Float) else on_integers, other)

    def compare(self, predicate: str, other: Operand) -> Term:
        return self.code.term(self.code.compare(predicate, self, self.like(other)))

    def __add__(self, other: Operand) -> Term:
        if isinstance(self.type, Pointer):
            distance = self.code.term(other).to(I64) if isinstance(other, Value) else int(other)
            return self.code.term(self.code.offset(self, distance))
        return self._binary("add", "fadd", other)

    def __sub__(self, other: Operand) -> Term:
        return self._binary("sub", "fsub", other)

    def __mul__(self, other: Operand) -> Term:
        return self._binary("mul", "fmul", other)

    def __truediv__(self, other: Operand) -> Term:
        return self._binary("udiv", "fdiv", other)

    def __mod__(self, other: Operand) -> Term:
        return self._binary("urem", "frem", other)

    def __and__(self, other: Operand) -> Term:
        return self._binary("and", "and", other)

    def __or__(self, other: Operand) -> Term:
        return self._binary("or", "or", other)

    def __xor__(self, other: Operand) -> Term:
        return self._binary("xor", "xor", other)

    def __lshift__(self, other: Operand) -> Term:
        return self._binary("shl", "shl", other)

    def __rshift__(self, other: Operand) -> Term:
        return self._binary("lshr", "lshr", other)

    def __invert__(self) -> Term:
        return self ^ -1

    def __neg__(self) -> Term:
        return self.code.term(self.code.emit(Instruction("fneg", self.type, operands=[self])))

    def __abs__(self) -> Term:
        return self.apply("fabs")

    def __lt__(self, other: Operand) -> Term:
        return self._relation("ult", "olt", other)

    def __le__(self, other: Operand) -> Term:
        return self._relation("ule", "ole", other)

    def __gt__(self, other: Operand) -> Term:
        return self._relation("ugt", "ogt", other)

    def __ge__(self, other: Operand) -> Term:
        return self._relation("uge", "oge", other)

    def equals(self, other: Operand) -> Term:
        return self._relation("eq", "oeq", other)

    def differs(self, other: Operand) -> Term:
        return self._relation("ne", "one", other)

    @property
    def is_nan(self) -> Term:
        return self.compare("uno", self)

    @property
    def bits(self) -> Term:
        """A float's encoding, or a pointer's address."""
        return self.cast("ptrtoint" if isinstance(self.type, Pointer) else "bitcast", Int(8 * self.type.size))

    def cast(self, opcode: str, to: Type) -> Term:
        return self.code.term(self.code.cast(opcode, self, to))

    def to(self, of: Type, *, signed: bool = False) -> Term:
        """Return an integer or a float at another width."""
        if isinstance(of, Float):
            return self.cast("fpext" if of.size > self.type.size else "fptrunc", of)
        return self.code.term(self.code.resize(self, of, signed=signed))

    def where(self, condition: Value, otherwise: Operand) -> Term:
        """Return `self if condition else otherwise`."""
        return self.code.term(self.code.select(condition, self, self.like(otherwise)))

    def unless(self, condition: Value, instead: Operand) -> Term:
        """Return `instead if condition else self`."""
        return self.like(instead).where(condition, self)

    def apply(self, intrinsic: str, *others: Operand) -> Term:
        """Call a generic intrinsic that is overloaded on this type and returns it."""
        return self.code.run(self.type, f"llvm.{intrinsic}.{_mangled(self.type)}", self, *map(self.like, others))


def _mangled(of: Type) -> str:
    """Return a scalar type as the names of intrinsics spell it."""
    return f"{'bf' if of.name == 'bfloat' else 'f'}{of.bits}" if isinstance(of, Float) else str(of)


@dataclass
class Slot:
    """A mutable scalar at an address."""

    address: Term
    type: Type

    @property
    def value(self) -> Term:
        code = self.address.code
        return code.term(code.load(self.type, self.address))

    @value.setter
    def value(self, new: Operand) -> None:
        code = self.address.code
        code.store(new if isinstance(new, Value) else code.constant(self.type, new), self.address)


class Code(Builder):
    """A `Builder` that takes a `Term` wherever it takes a value."""

    @classmethod
    def define(cls, module: Module, name: str, returns: Type = VOID, /, **parameters: Type) -> Code:
        """Add a function to a module, and start building it."""
        function = Function(name, returns, [Parameter(of, label) for label, of in parameters.items()])
        module.add(function)
        return cls(function)

    @property
    def arguments(self) -> list[Term]:
        return [self.term(parameter.value) for parameter in self.function.parameters]

    def emit(self, instruction: Instruction, hint: str = "t") -> Local:
        instruction.operands = [plain(operand) for operand in instruction.operands]
        instruction.callee = instruction.callee and plain(instruction.callee)
        return super().emit(instruction, hint)

    def term(self, value: Value) -> Term:
        return Term(value.type, plain(value), self)

    def constant(self, of: Type, number: float) -> Term:
        if not isinstance(of, Float):
            return self.term(integer(of, int(number)))
        encoding = struct.pack({F32: "<f", F64: "<d"}[of], number)
        return self.term(float_from_bits(of, int.from_bytes(encoding, "little")))

    def run(self, returns: Type, callee: str | Value, *arguments: Value) -> Term:
        """Like `call`, but the result has operators."""
        return self.term(self.call(returns, callee, *arguments))

    def variable(self, of: Type, initial: Operand) -> Slot:
        """Return a local variable."""
        slot = Slot(self.term(self.alloca(of)), of)
        slot.value = initial
        return slot

    def unreachable(self) -> None:
        self.emit(Instruction("unreachable"))

    @contextmanager
    def count(self, stop: Value, hint: str = "loop") -> Iterator[Term]:
        """Run what is built inside for each value from zero up to, and without, `stop`."""
        with self.loop(integer(stop.type, 0), stop, hint) as counter:
            yield self.term(counter)

    @contextmanager
    def repeat(self, condition: Callable[[], Value], hint: str = "repeat") -> Iterator[None]:
        """Run what is built inside for as long as `condition` holds."""
        header = self.new_block(hint)
        self.jump(header)
        self.block = header
        with self.when(condition(), f"{hint}.body"):
            yield
            self.jump(header)

    def update_atomically(self, update: Instruction, compute: Callable[[Term], Value]) -> Term:
        """Emit an `atomicrmw` as a loop around `cmpxchg`, in which `compute` gives the new value for the old one."""
        address, of, word = update.address, update.type, Int(8 * update.type.size)
        old, done = self.variable(word, 0), self.variable(I1, FALSE)
        old.value = self.emit(Instruction("load", word, operands=[address], align=of.size, ordering="monotonic"))
        with self.repeat(lambda: ~done.value):
            new = self.cast("bitcast", compute(old.value.cast("bitcast", of)), word)
            swap = Instruction("cmpxchg", Struct((word, I1)), operands=[address, old.value, new], align=of.size)
            swap.ordering = f"{update.ordering} monotonic"
            outcome = self.emit(swap)
            old.value, done.value = self.extract(outcome, 0), self.extract(outcome, 1)
        return old.value.cast("bitcast", of)


@contextmanager
def each_bit(mask: Term) -> Iterator[Term]:
    """Run what is built inside for the number of each bit that is set."""
    rest = mask.code.variable(mask.type, mask)
    with mask.code.repeat(lambda: rest.value.differs(0), "bits"):
        lowest = rest.value.apply("cttz", FALSE)
        rest.value &= rest.value - 1
        yield lowest


def plain(value: Value) -> Value:
    """Return a value as instructions hold it, without a `Term` around it."""
    return value.value if isinstance(value, Term) else value


def lower_each(function: Function, lower: Callable[[Code, Instruction], Value | None]) -> None:
    """Rebuild a function by calling `lower` on each instruction but its phis.

    `lower` emits whatever takes the instruction's place, and may add blocks. Unlike a rule of `ir.rewriting`, it must
    emit the instruction itself to keep it. If it returns a value, that takes over the instruction's uses.
    """
    code = Code(function)
    replacements: dict[Value, Value] = {}
    last_labels: dict[str, str] = {}
    phis = [phi for block in function.blocks for phi in block.phis]
    for block in list(function.blocks):
        instructions, block.instructions, code.block = block.instructions, [], block
        for instruction in instructions:
            if instruction.opcode == "phi":
                code.emit(instruction)
            elif (result := lower(code, instruction)) is not None and instruction.name is not None:
                replacements[instruction.result] = plain(result)
        last_labels[block.label] = code.block.label
    for phi in phis:
        phi.labels = [last_labels[label] for label in phi.labels]
    substitute(function, replacements)
