"""The declared types of parameters, in any language: the kind of a scalar, and where each member of a struct lies."""

from __future__ import annotations

import enum
from typing import NamedTuple, TypeAlias


class Kind(enum.Enum):
    """What a launch must pass for a parameter."""

    POINTER = "pointer"
    SIGNED = "signed integer"
    UNSIGNED = "unsigned integer"
    INTEGER = "integer"  # PTX and LLVM IR do not say whether it has a sign
    WORD = "pointer or 64-bit integer"  # PTX whose code does not tell which
    BOOL = "bool"
    FLOAT = "float"
    BFLOAT = "bfloat16"
    STRUCT = "struct"


class ScalarType(NamedTuple):
    spelling: str
    size: int
    kind: Kind


class Member(NamedTuple):
    name: str
    offset: int
    type: DeclaredType


class StructType(NamedTuple):
    spelling: str
    size: int
    members: tuple[Member, ...]
    """Those of base classes come first."""


class ArrayType(NamedTuple):
    spelling: str
    size: int
    length: int
    element: DeclaredType


class OpaqueType(NamedTuple):
    """A type that a tuple cannot spell."""

    spelling: str
    size: int
    obstacle: str
    """Such as "is a union"."""


DeclaredType: TypeAlias = ScalarType | StructType | ArrayType | OpaqueType
DeclaredTypes: TypeAlias = dict[int, DeclaredType]
"""The types of a kernel's parameters by position, as far as they are declared."""

RECORDS = (Kind, ScalarType, Member, StructType, ArrayType, OpaqueType)
"""What a `Shelf` of types is made of."""
