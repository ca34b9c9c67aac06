"""The forms of a kernel's arguments: what decides their Numba types, and the parameters that each one becomes."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kfuse.errors import CompileError
from kfuse.frontends.kernel import Kind, Parameter

_KINDS = {"b": Kind.BOOL, "u": Kind.UNSIGNED, "f": Kind.FLOAT, "c": Kind.FLOAT}


class Untakeable(CompileError):
    """A kernel that only Numba can run."""

    @classmethod
    def because(cls, kernel: str, cause: str) -> Untakeable:
        return cls(f"kfuse cannot take the Numba kernel {kernel}: {cause}")


@dataclass(frozen=True)
class ArrayForm:
    dtype: np.dtype[Any]
    ndim: int
    layout: str
    """`C`, `F`, or `A` for any strides."""


@dataclass(frozen=True)
class NumberForm:
    given: np.dtype[Any]
    passed: np.dtype[Any]
    """What an explicit signature converts it to, or else the same."""


@dataclass(frozen=True)
class RecordForm:
    dtype: np.dtype[Any]
    by_value: bool


@dataclass(frozen=True)
class EnumForm:
    kind: type[enum.Enum]
    value: Form


@dataclass(frozen=True)
class TupleForm:
    kind: type[tuple[Any, ...]]
    items: tuple[Form, ...]


Form = ArrayForm | NumberForm | RecordForm | EnumForm | TupleForm


def fields_of(form: Form, name: str) -> Iterator[Parameter | int]:
    """Yield what Numba's code takes for an argument: a parameter for each field that varies, and the others' values."""
    match form:
        case ArrayForm(dtype, ndim):
            yield from (0, 0, _count(f"{name}.size"), dtype.itemsize)  # no allocator's record, and no Python object
            yield Parameter(name, Kind.POINTER, 8, 8, f"array of {dtype}")
            yield from (_count(f"{name}.{part}.{axis}") for part in ("shape", "strides") for axis in range(ndim))
        case NumberForm(_, dtype):
            names = (f"{name}.real", f"{name}.imag") if dtype.kind == "c" else (name,)
            size = dtype.itemsize // len(names)
            yield from (Parameter(each, _KINDS.get(dtype.kind, Kind.SIGNED), size, size, str(dtype)) for each in names)
        case RecordForm(dtype, by_value):
            kind, size = (Kind.STRUCT, dtype.itemsize) if by_value else (Kind.POINTER, 8)
            yield Parameter(name, kind, size, 8, "record")
        case EnumForm(_, value):
            yield from fields_of(value, name)
        case TupleForm(_, items):
            for position, item in enumerate(items):
                yield from fields_of(item, f"{name}.{position}")


def _count(name: str) -> Parameter:
    return Parameter(name, Kind.SIGNED, 8, 8, "int64")
