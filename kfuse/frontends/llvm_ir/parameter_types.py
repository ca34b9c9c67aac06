"""What the IR types of a kernel's parameters say of their arguments."""

from kfuse.frontends.declared_types import (
    ArrayType,
    DeclaredType,
    DeclaredTypes,
    Kind,
    Member,
    OpaqueType,
    ScalarType,
    StructType,
)
from kfuse.ir.model import Function
from kfuse.ir.types import BF16, I1, I8, I64, Array, Float, Int, Pointer, Struct, Type, Vector


def kind_of(of: Type, makes_pointers: bool) -> Kind:
    """In code that makes pointers out of integers, an `i64` may be either."""
    if isinstance(of, Pointer):
        return Kind.POINTER
    if isinstance(of, Float):
        return Kind.BFLOAT if of == BF16 else Kind.FLOAT
    if not isinstance(of, Int):
        return Kind.STRUCT
    if of == I1:
        return Kind.BOOL
    return Kind.WORD if of == I64 and makes_pointers else Kind.INTEGER


def declared_types(kernel: Function, makes_pointers: bool) -> DeclaredTypes:
    """Return the types of the parameters that show their members."""
    types = enumerate(parameter.passed_type for parameter in kernel.parameters)
    return {position: _declared(of, makes_pointers) for position, of in types if _shows_members(of)}


def _shows_members(of: Type) -> bool:
    """An array of bytes says nothing about what it holds."""
    if isinstance(of, Struct):
        return len(of.fields) != 1 or not isinstance(of.fields[0], Array) or _shows_members(of.fields[0])
    return isinstance(of, Vector) or (isinstance(of, Array) and of.element != I8)


def _declared(of: Type, makes_pointers: bool) -> DeclaredType:
    if isinstance(of, Struct):
        fields = enumerate(zip(of.offsets, of.fields, strict=True))
        members = (Member(str(index), offset, _declared(field, makes_pointers)) for index, (offset, field) in fields)
        return StructType(str(of), of.stride, tuple(members))
    if isinstance(of, Vector) and of.size != of.count * of.element.stride:
        return OpaqueType(str(of), of.stride, "packs its elements into bits")
    if isinstance(of, Array | Vector):
        return ArrayType(str(of), of.stride, of.count, _declared(of.element, makes_pointers))
    if isinstance(of, Float) and of.size > 8:
        return OpaqueType(str(of), of.stride, "is wider than Python's float")
    return ScalarType(str(of), of.stride, kind_of(of, makes_pointers))
