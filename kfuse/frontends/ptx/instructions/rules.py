"""What a rule is, and the view of an instruction that it works on."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kfuse.frontends.ptx.datatypes import TYPES, DataType
from kfuse.frontends.ptx.frame import Frame
from kfuse.frontends.ptx.syntax import Instruction, Operand, Pair
from kfuse.ir.types import Type, Vector
from kfuse.ir.values import Value

SIGNED = "s16 s32 s64"
INTEGERS = f"{SIGNED} u16 u32 u64"
WORDS = "s32 u32 s64 u64"
BITS = "b16 b32 b64"
HALVES = "f16 bf16 f16x2 bf16x2"
FLOATS = f"f32 f64 f32x2 {HALVES}"


@dataclass(frozen=True)
class Form:
    """A mnemonic taken apart. PTX lets modifiers come in any order, but types count in theirs."""

    opcode: str
    modifiers: frozenset[str]
    types: tuple[DataType, ...]


@functools.lru_cache(maxsize=4096)
def form_of(mnemonic: str) -> Form:
    opcode, *words = mnemonic.split(".")
    types = tuple(TYPES[word] for word in words if word in TYPES)
    return Form(opcode, frozenset(word for word in words if word not in TYPES), types)


class Operation:
    """One instruction that is being lifted."""

    def __init__(self, frame: Frame, instruction: Instruction) -> None:
        form = form_of(instruction.mnemonic)
        self.frame, self.builder = frame, frame.builder
        self.mnemonic, self.operands = instruction.mnemonic, instruction.operands
        self.used_bytes = instruction.used_bytes
        self.opcode, self.modifiers, self.types = form.opcode, form.modifiers, form.types

    @property
    def type(self) -> DataType:
        return self.types[0]

    def has(self, modifier: str) -> bool:
        return modifier in self.modifiers

    def choice(self, options: Iterable[str], default: str | None = None) -> str:
        """Return the one of `options` that is among the modifiers."""
        options = list(options)
        chosen = [option for option in options if option in self.modifiers]
        if len(chosen) == 1:
            return chosen[0]
        if chosen or default is None:
            raise self.frame.error(f"{self.mnemonic} needs one of {', '.join('.' + option for option in options)}")
        return default

    def expect_operands(self, *counts: int) -> None:
        if len(self.operands) not in counts:
            wanted = " or ".join(map(str, counts))
            raise self.frame.error(f"{self.mnemonic} takes {wanted} operands, not {len(self.operands)}")

    def read(self, position: int, of: DataType) -> Value:
        return self.frame.read(self.operands[position], of)

    def sources(self, *types: DataType) -> list[Value]:
        """Read all the operands after the destination, which must be as many as `types`."""
        self.expect_operands(1 + len(types))
        return [self.read(position, of) for position, of in enumerate(types, 1)]

    def inputs(self, count: int) -> list[Value]:
        """Read `count` sources of the instruction's own type."""
        return self.sources(*[self.type] * count)

    def write_pair(self, first: Value, second: Value) -> None:
        """Write a destination of the form `d|p`, or only its first half."""
        destination = self.operands[0]
        if isinstance(destination, Pair):
            self.frame.write(destination.second, second)
            destination = destination.first
        self.frame.write(destination, first)

    def lanes(self, operand: Operand, count: int) -> tuple[Operand, ...]:
        """Return the `count` elements of a vector operand. A scalar is its own only element."""
        items = self.frame.lanes(operand) or (operand,)
        if len(items) != count:
            raise self.frame.error(f"{self.mnemonic} takes {count} elements, not {len(items)}")
        return items

    def vector(self, element: Type, values: list[Value]) -> Value:
        return self.builder.aggregate(Vector(len(values), element), values)


Lift = Callable[[Operation], Value | None]
"""Emits an instruction. What it returns, if anything, goes to the first operand."""


@dataclass(frozen=True)
class Rule:
    """`types` has the choices for each type suffix. Of the modifiers, `needs` must be there and `allows` may."""

    opcodes: frozenset[str]
    types: tuple[frozenset[str], ...]
    needs: frozenset[str]
    allows: frozenset[str]
    lift: Lift

    def matches(self, form: Form) -> bool:
        """A rule never matches a modifier that it does not list, so none is ever ignored."""
        return (
            form.opcode in self.opcodes
            and len(form.types) == len(self.types)
            and all(of.name in names for of, names in zip(form.types, self.types, strict=True))
            and self.needs <= form.modifiers <= self.needs | self.allows
        )


class Rules(list[Rule]):
    """The rules of one family, in the order in which they are tried."""

    def __call__(self, opcodes: str, *types: str, needs: str = "", allows: str = "") -> Callable[[Lift], Lift]:
        """Return a decorator that adds a rule. Each string lists words; `types` has one for each type suffix."""

        def add(lift: Lift) -> Lift:
            self.append(Rule(_words(opcodes), tuple(map(_words, types)), _words(needs), _words(allows), lift))
            return lift

        return add


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())
