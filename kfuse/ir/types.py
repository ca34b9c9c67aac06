"""LLVM's types, with their NVPTX layout. Named structs are always spelled out, so modules link without clashes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

GENERIC, GLOBAL, SHARED, CONSTANT, LOCAL = 0, 1, 3, 4, 5  # NVPTX address spaces


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Type:
    """Types are immutable and compare by value. `str` gives LLVM's spelling."""

    @property
    def size(self) -> int:
        """The bytes that a load or a store touches."""
        raise TypeError(f"{self} has no size")

    @property
    def align(self) -> int:
        """The size, rounded up to a power of two."""
        return 1 << max(self.size - 1, 0).bit_length()

    @property
    def stride(self) -> int:
        """The distance between two neighbours in an array."""
        return round_up(self.size, self.align)


@dataclass(frozen=True)
class Unsized(Type):
    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Int(Type):
    bits: int

    @property
    def size(self) -> int:
        return -(-self.bits // 8)

    def __str__(self) -> str:
        return f"i{self.bits}"


@dataclass(frozen=True)
class Float(Type):
    name: str
    bits: int

    @property
    def size(self) -> int:
        return self.bits // 8

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Pointer(Type):
    space: int = GENERIC

    @property
    def size(self) -> int:
        return 8

    def __str__(self) -> str:
        return f"ptr addrspace({self.space})" if self.space else "ptr"


@dataclass(frozen=True)
class Vector(Type):
    count: int
    element: Type

    @property
    def size(self) -> int:
        bits = self.element.bits if isinstance(self.element, Int) else 8 * self.element.size
        return -(-self.count * bits // 8)

    def __str__(self) -> str:
        return f"<{self.count} x {self.element}>"


@dataclass(frozen=True)
class Array(Type):
    count: int
    element: Type

    @property
    def size(self) -> int:
        return self.count * self.element.stride

    @property
    def align(self) -> int:
        return self.element.align

    def __str__(self) -> str:
        return f"[{self.count} x {self.element}]"


@dataclass(frozen=True)
class Struct(Type):
    fields: tuple[Type, ...]
    packed: bool = False

    @property
    def offsets(self) -> list[int]:
        return lay_out(self.fields, self.packed)[0]

    @property
    def size(self) -> int:
        return round_up(lay_out(self.fields, self.packed)[1], self.align)

    @property
    def align(self) -> int:
        return 1 if self.packed else max((field.align for field in self.fields), default=1)

    def __str__(self) -> str:
        body = "{ " + ", ".join(map(str, self.fields)) + " }"
        return f"<{body}>" if self.packed else body


def lay_out(fields: Iterable[Type], packed: bool = False) -> tuple[list[int], int]:
    """Return where each field starts and where the last ends, in a struct or in a kernel's parameter buffer."""
    offsets, end = [], 0
    for field in fields:
        offsets.append(end if packed else round_up(end, field.align))
        end = offsets[-1] + field.stride
    return offsets, end


def scalars_in(of: Type, start: int = 0) -> Iterator[tuple[int, Type]]:
    """Yield each scalar of a type with its offset."""
    if isinstance(of, Struct):
        for offset, field in zip(of.offsets, of.fields, strict=True):
            yield from scalars_in(field, start + offset)
    elif isinstance(of, Array):
        for index in range(of.count):
            yield from scalars_in(of.element, start + index * of.element.stride)
    else:
        yield start, of


def member_type(aggregate: Type, index: int) -> Type:
    if isinstance(aggregate, Struct):
        return aggregate.fields[index]
    assert isinstance(aggregate, Array | Vector), aggregate
    return aggregate.element


def result_types(returned: Type) -> tuple[Type, ...]:
    """Return the type of each result of a call: it returns none as `void`, and several as a struct."""
    if isinstance(returned, Struct):
        return returned.fields
    return () if returned == VOID else (returned,)


def returned_type(results: tuple[Type, ...]) -> Type:
    """The inverse of `result_types`."""
    if len(results) > 1:
        return Struct(results)
    return results[0] if results else VOID


def scalar_type(of: Type) -> Type:
    """Return the element of a vector, and any other type as it is."""
    return of.element if isinstance(of, Vector) else of


def shaped_like(shape: Type, element: Type) -> Type:
    """Return `element`, or a vector of it if `shape` is a vector."""
    return Vector(shape.count, element) if isinstance(shape, Vector) else element


VOID, TOKEN, METADATA = Unsized("void"), Unsized("token"), Unsized("metadata")
I1, I8, I16, I32, I64, I128 = (Int(bits) for bits in (1, 8, 16, 32, 64, 128))
F16, BF16, F32, F64 = Float("half", 16), Float("bfloat", 16), Float("float", 32), Float("double", 64)
PTR = Pointer()
