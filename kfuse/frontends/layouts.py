"""Places the values of a tuple in the struct parameter that it is passed for.

Only the types of the values are looked at, so that a launcher can keep the result for all tuples like this one.
"""

import ctypes
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kfuse.frontends.declared_types import ArrayType, DeclaredType, Kind, Member, OpaqueType, ScalarType, StructType
from kfuse.frontends.kernel import Kernel, Parameter
from kfuse.frontends.parameters import may_be_struct
from kfuse.ir.types import round_up

_FLOATS = (Kind.FLOAT, Kind.BFLOAT)
_NUMPY_KINDS = {"b": Kind.BOOL, "i": Kind.SIGNED, "u": Kind.UNSIGNED, "f": Kind.FLOAT}
_PLAIN_SIZES = {Kind.INTEGER: (1, 2, 4, 8), Kind.FLOAT: (2, 4, 8)}
_MOST_PLAIN_NUMBERS = 4  # every choice of their sizes is tried
_MOST_LISTED = 12


class PlacedField(NamedTuple):
    """Where one value of a tuple goes, and how it becomes bytes."""

    offset: int
    parameter: Parameter


def place_fields(kernel: Kernel, argument: int, value: tuple[Any, ...]) -> list[PlacedField]:
    """Return a field for each leaf of a nested tuple, depth first. `argument` counts from 0.

    Raises a ValueError whose text follows "argument 2 of k (View v)". For CUDA C++, the first call on a program
    compiles it again.
    """
    parameter = kernel.parameters[argument]
    declared = kernel._declared_types().get(argument) if may_be_struct(parameter) else None
    if not may_be_struct(parameter) or isinstance(declared, ScalarType):
        raise ValueError("is not a struct, and so cannot take a tuple")
    try:
        if declared is None or declared.size != parameter.size:
            return _by_rules_of_c(parameter, value)
        return list(_as_declared(declared, parameter.name, 0, value))
    except ValueError as error:
        raise ValueError(f"cannot take this tuple: {error}; or pass a NumPy record of {parameter.size} bytes") from None


def _kind_given(leaf: object) -> Kind | None:
    """Return POINTER, INTEGER, FLOAT or STRUCT, or None for what only the launcher can judge."""
    if leaf is None or hasattr(leaf, "_pointer"):
        return Kind.POINTER
    if isinstance(leaf, np.ndarray | np.void | np.complexfloating | ctypes.Structure):
        return Kind.STRUCT
    if isinstance(leaf, float | np.floating):
        return Kind.FLOAT
    return Kind.INTEGER if isinstance(leaf, int | np.integer | np.bool_) else None


def _described(leaf: object) -> str:
    return "None" if leaf is None else f"of the type {type(leaf).__name__}"


def _as_declared(of: DeclaredType, name: str, offset: int, value: Any) -> Iterator[PlacedField]:
    if isinstance(of, ScalarType):
        _check_scalar(of, name, value)
        yield PlacedField(offset, Parameter(name, of.kind, of.size, of.size, of.spelling))
    elif _kind_given(value) is Kind.STRUCT:
        yield PlacedField(offset, Parameter(name, Kind.STRUCT, of.size, 1, of.spelling))
    elif isinstance(of, OpaqueType):
        raise ValueError(f"{name} ({of.spelling}) {of.obstacle}, so pass it as a NumPy record of {of.size} bytes")
    elif not isinstance(value, tuple):
        raise ValueError(f"{name} ({of.spelling}) takes a tuple, and its value is {_described(value)}")
    else:
        values = (value,) if _omits_wrapper(of, value) else value
        for member, item in zip(_members(of, name, len(values)), values, strict=True):
            yield from _as_declared(member.type, member.name, offset + member.offset, item)


def _omits_wrapper(of: StructType | ArrayType, value: tuple[Any, ...]) -> bool:
    """A struct that only wraps an array or a struct, as `std::array` does, needs no parentheses of its own."""
    if not isinstance(of, StructType) or len(of.members) != 1 or isinstance(of.members[0].type, ScalarType):
        return False
    return len(value) != 1 or not (isinstance(value[0], tuple) or _kind_given(value[0]) is Kind.STRUCT)


def _members(of: StructType | ArrayType, name: str, given: int) -> list[Member]:
    """Return the members under their full names, if there are as many as were given."""
    if isinstance(of, ArrayType):
        if given != of.length:
            raise ValueError(f"{name} ({of.spelling}) has {_count(of.length, 'element')}, and was given {given}")
        return [Member(f"{name}[{index}]", index * of.element.size, of.element) for index in range(given)]
    if given != len(of.members):
        fields = [f"{member.type.spelling} {member.name};" for member in of.members]
        listed = " ".join(fields[:_MOST_LISTED] + ["..."] * (len(fields) > _MOST_LISTED))
        raise ValueError(f"{name} has {_count(len(fields), 'field')} {{{listed}}}, and was given {given}")
    return [member._replace(name=f"{name}.{member.name}") for member in of.members]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _check_scalar(of: ScalarType, name: str, value: Any) -> None:
    """An int is refused for a float, unlike at the top level, because that catches fields in the wrong order."""
    if of.kind is Kind.POINTER:
        expected, kinds = "an array from queue.array(...), or None", [Kind.POINTER]
    elif of.kind is Kind.WORD:
        expected, kinds = "an integer or an array", [Kind.POINTER, Kind.INTEGER]
    else:
        expected, kinds = ("a float", [Kind.FLOAT]) if of.kind in _FLOATS else ("an integer", [Kind.INTEGER])
    given = _kind_given(value.dtype.type(0) if _has_numbers(value) else value)
    if isinstance(value, tuple) or (given is not None and given not in kinds):
        raise ValueError(f"{name} ({of.spelling}) takes {expected}, and its value is {_described(value)}")


def _has_numbers(value: object) -> bool:
    """Such an array may have no dimensions, and then stands for its one number."""
    return isinstance(value, np.ndarray) and value.dtype.kind in _NUMPY_KINDS


def _by_rules_of_c(parameter: Parameter, value: tuple[Any, ...]) -> list[PlacedField]:
    """Lay the leaves out by their own types. A plain number may have any size, so only one choice may fit."""
    leaves = list(_leaves(value, parameter.name))
    choices = [_own_types(name, leaf) for name, leaf in leaves]
    plain = [each for each in choices if len(each) > 1]
    if len(plain) <= _MOST_PLAIN_NUMBERS:
        layouts = [_lay_out(value, iter(choice)) for choice in itertools.product(*choices)]
        fitting = [layout for layout in layouts if layout.size == parameter.size]
        if len(fitting) == 1:
            return fitting[0].fields
        if not plain:
            raise ValueError(
                f"the fields of {parameter.name} are not declared, and by C's rules these values take "
                f"{layouts[0].size} bytes, not {parameter.size}: check their number and their types"
            )
    first = plain[0][0]
    example = "np.float32(x) or np.float64(x)" if first.kind is Kind.FLOAT else "np.int32(n) or np.int64(n)"
    raise ValueError(
        f"the fields of {parameter.name} are not declared, so the size of {first.name} is unknown: "
        f"give each number its type, as in {example}"
    )


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, tuple):
        yield name, value
        return
    fields = getattr(value, "_fields", None)
    for index, item in enumerate(value):
        yield from _leaves(item, f"{name}.{fields[index]}" if fields else f"{name}[{index}]")


def _own_types(name: str, leaf: Any) -> list[Parameter]:
    """Return each type that a leaf may stand for."""
    kind = _kind_given(leaf)
    if kind is Kind.POINTER:
        return [Parameter(name, kind, 8, 8, "pointer")]
    if isinstance(leaf, ctypes.Structure):
        return [Parameter(name, Kind.STRUCT, ctypes.sizeof(leaf), ctypes.alignment(leaf), type(leaf).__name__)]
    if isinstance(leaf, np.generic | np.ndarray) and leaf.dtype.names:
        return [Parameter(name, Kind.STRUCT, leaf.itemsize, _alignment(leaf.dtype), "record")]
    if isinstance(leaf, np.complex64 | np.complex128):  # CUDA's complex types are aligned to their whole size
        return [Parameter(name, Kind.STRUCT, leaf.itemsize, leaf.itemsize, leaf.dtype.name)]
    if isinstance(leaf, np.generic):
        if leaf.dtype.kind in _NUMPY_KINDS and leaf.itemsize <= 8:
            return [Parameter(name, _NUMPY_KINDS[leaf.dtype.kind], leaf.itemsize, leaf.itemsize, leaf.dtype.name)]
    elif kind in _PLAIN_SIZES:
        return [Parameter(name, kind, size, size, f"{kind.value} of {8 * size} bits") for size in _PLAIN_SIZES[kind]]
    raise ValueError(
        f"{name} has no declared type, so it takes an array from queue.array(...), None, a NumPy scalar, a record "
        f"or a tuple of these, and its value is {_described(leaf)}"
    )


def _alignment(dtype: np.dtype[Any]) -> int:
    """Return what C would give a record. NumPy says 1 without `align=True`, even if the fields lie as C has them."""
    if dtype.base.fields is None:
        return dtype.base.alignment
    fields = [(_alignment(of), offset) for of, offset, *_ in dtype.base.fields.values()]
    most = max((align for align, _ in fields), default=1)
    is_packed = dtype.base.itemsize % most or any(offset % align for align, offset in fields)
    return 1 if is_packed else most


class _Layout(NamedTuple):
    fields: list[PlacedField]
    size: int
    align: int


def _lay_out(value: Any, types: Iterator[Parameter]) -> _Layout:
    if not isinstance(value, tuple):
        leaf = next(types)
        return _Layout([PlacedField(0, leaf)], leaf.size, leaf.align)
    fields, end, align = [], 0, 1
    for item in value:
        member = _lay_out(item, types)
        start = round_up(end, member.align)
        fields += [field._replace(offset=start + field.offset) for field in member.fields]
        end, align = start + member.size, math.lcm(align, member.align)
    return _Layout(fields, max(round_up(end, align), 1), align)  # an empty struct takes a byte in C++
