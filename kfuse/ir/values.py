"""Operands. They are immutable and refer to instructions and symbols by name."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from kfuse.ir.types import BF16, F16, F32, I1, Array, Float, Int, Struct, Type, Vector

_PLAIN_NAME = re.compile(r"[-A-Za-z$._][-A-Za-z$._0-9]*\Z")


def quote(text: str | bytes) -> str:
    """Return an LLVM string literal. Whatever the text holds stays text."""
    data = text.encode(errors="surrogateescape") if isinstance(text, str) else text
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data) + '"'


def unquote(literal: str) -> bytes:
    """Return the bytes of an LLVM string literal."""
    body = literal[literal.index('"') + 1 : -1].encode()
    return re.sub(rb"\\(\\|[0-9A-Fa-f]{2})", lambda m: m[1] if m[1] == b"\\" else bytes([int(m[1], 16)]), body)


@functools.lru_cache(maxsize=1 << 14)
def spell(name: str) -> str:
    """Return a name as it stands after `%` or `@`: in quotes, unless it is plain."""
    return name if _PLAIN_NAME.match(name) else quote(name)


@dataclass(frozen=True, slots=True)
class Value:
    type: Type

    @property
    def typed(self) -> str:
        """The spelling with the type in front, such as `i32 %x`."""
        return f"{self.type!s} {self!s}"


@dataclass(frozen=True, slots=True)
class Local(Value):
    """A parameter, or the result of an instruction."""

    name: str

    def __hash__(self) -> int:
        return hash(self.name)  # passes keep tables of these, and hashing the type as well is several times slower

    def __str__(self) -> str:
        return "%" + spell(self.name)


@dataclass(frozen=True, slots=True)
class Symbol(Value):
    """The address of a function or of a variable."""

    name: str

    def __str__(self) -> str:
        return "@" + spell(self.name)


@dataclass(frozen=True, slots=True)
class Integer(Value):
    """An integer constant. `value` is its signed reading, but 0 or 1 for `i1`; build one with `integer`."""

    value: int

    def __str__(self) -> str:
        return ("true" if self.value else "false") if self.type == I1 else str(self.value)


@dataclass(frozen=True, slots=True)
class Literal(Value):
    """Any other constant without operands, as LLVM spells it: a float, `null`, `undef`, `zeroinitializer`, a string."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Aggregate(Value):
    """A constant array, vector or struct."""

    operands: tuple[Value, ...]

    def __str__(self) -> str:
        body = ", ".join(operand.typed for operand in self.operands)
        if isinstance(self.type, Struct):
            return f"<{{ {body} }}>" if self.type.packed else f"{{ {body} }}"
        return f"[{body}]" if isinstance(self.type, Array) else f"<{body}>"


@dataclass(frozen=True, slots=True)
class Expression(Value):
    """A constant expression: a cast, a `getelementptr` over `element`, or integer arithmetic on addresses."""

    opcode: str
    operands: tuple[Value, ...]
    element: Type | None = None

    def __str__(self) -> str:
        body = ", ".join(operand.typed for operand in self.operands)
        if self.element is not None:
            return f"{self.opcode} ({self.element}, {body})"
        return f"{self.opcode} ({body} to {self.type})" if len(self.operands) == 1 else f"{self.opcode} ({body})"


@dataclass(frozen=True, slots=True)
class Assembly(Value):
    """Inline PTX, as the callee of a call."""

    template: str
    constraints: str
    side_effects: bool

    def __str__(self) -> str:
        keyword = "asm sideeffect" if self.side_effects else "asm"
        return f"{keyword} {quote(self.template)}, {quote(self.constraints)}"


_WITH_OPERANDS = (Aggregate, Expression)


def signed(value: int, bits: int) -> int:
    """Return the number that the low `bits` bits of `value` spell in two's complement."""
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half


def integer(of: Type, value: int) -> Value:
    """Return `value` wrapped to an integer type, or repeated over a vector of integers."""
    if isinstance(of, Vector):
        return Aggregate(of, (integer(of.element, value),) * of.count)
    assert isinstance(of, Int), of
    return Integer(of, value & 1 if of.bits == 1 else signed(value, of.bits))


def float_from_bits(of: Float, bits: int) -> Literal:
    """Return the constant with exactly these bits, even if it is a signalling NaN."""
    if of in (F16, BF16):
        return Literal(of, f"0x{'H' if of == F16 else 'R'}{bits:04X}")
    if of == F32:  # LLVM spells a float as a double
        if (bits >> 23) & 0xFF == 0xFF:  # by hand, since converting would quieten a NaN
            sign, payload = bits >> 31, bits & 0x7FFFFF
            bits = (sign << 63) | (0x7FF << 52) | (payload << 29)
        else:
            bits = int.from_bytes(struct.pack("<d", *struct.unpack("<f", bits.to_bytes(4, "little"))), "little")
    return Literal(of, f"0x{bits:016X}")


def zero(of: Type) -> Value:
    return integer(of, 0) if isinstance(of, Int) else Literal(of, "zeroinitializer")


def undefined(of: Type) -> Literal:
    return Literal(of, "undef")


def leaves(value: Value) -> Iterator[Value]:
    """Yield the value itself, or everything simple inside a constant that has operands."""
    if isinstance(value, _WITH_OPERANDS):
        for operand in value.operands:
            yield from leaves(operand)
    else:
        yield value


def map_leaves(value: Value, change: Callable[[Value], Value]) -> Value:
    """Return the value with `change` applied to each of its `leaves`."""
    if isinstance(value, _WITH_OPERANDS):
        return replace(value, operands=tuple(map_leaves(operand, change) for operand in value.operands))
    return change(value)


TRUE, FALSE = integer(I1, 1), integer(I1, 0)
