"""Checks a launch's arguments against the kernel's parameters, and turns them into bytes."""

import ctypes
import functools
import math
import operator
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kfuse.errors import LaunchError
from kfuse.frontends.kernel import Kernel, Kind, Parameter
from kfuse.scheduler.array import Array, pointer_to
from kfuse.scheduler.commands import Value

Converter = Callable[[Any], Value]
"""Raises a ValueError whose text follows "argument 2 (float a)"."""

_REAL = (float, int, np.floating, np.integer, np.bool_)
_UNTYPED = ("b16", "b32", "b64")
_CONVERTERS: weakref.WeakKeyDictionary[Kernel, tuple[Converter, ...]] = weakref.WeakKeyDictionary()


def convert_arguments(kernel: Kernel, arguments: Sequence[Any]) -> list[Value]:
    if (converters := _CONVERTERS.get(kernel)) is None:
        converters = _CONVERTERS[kernel] = tuple(map(converter_for, kernel.parameters))
    if len(arguments) != len(converters):
        signature = f"{kernel.name}({', '.join(each.spelling for each in kernel.parameters)})"
        raise LaunchError(f"{signature} takes {len(converters)} arguments, and was given {len(arguments)}")
    values: list[Value] = []
    try:
        for convert, argument in zip(converters, arguments, strict=True):
            values.append(convert(argument))
    except ValueError as error:
        spelling = kernel.parameters[len(values)].spelling
        raise LaunchError(f"argument {len(values) + 1} of {kernel.name} ({spelling}) {error}") from None
    return values


def converter_for(parameter: Parameter) -> Converter:
    convert = _converter(parameter.kind, parameter.size)
    if parameter.kind in (Kind.INTEGER, Kind.WORD) and parameter.spelling in _UNTYPED:
        return functools.partial(_bits, parameter.size, convert)
    return convert


def _converter(kind: Kind, size: int) -> Converter:
    half = 1 << 8 * size - 1
    match kind:
        case Kind.POINTER:
            return _pointer
        case Kind.WORD:
            as_integer = _converter(Kind.INTEGER, size)
            return lambda value: _pointer(value) if value is None or isinstance(value, Array) else as_integer(value)
        case Kind.FLOAT:
            return functools.partial(_real, struct.Struct({2: "<e", 4: "<f", 8: "<d"}[size]).pack)
        case Kind.BFLOAT:
            return functools.partial(_real, _pack_bfloat)
        case Kind.STRUCT:
            return functools.partial(_record, size)
    ranges = {Kind.SIGNED: (-half, half), Kind.UNSIGNED: (0, 2 * half), Kind.INTEGER: (-half, 2 * half)}
    return functools.partial(_integer, size, *ranges.get(kind, (0, 2)))


def _wrong(expected: str, value: Any) -> ValueError:
    shown = f" {value}" if isinstance(value, _REAL) else ""
    return ValueError(f"must be {expected}, not the {type(value).__name__}{shown}")


def _pointer(value: Any) -> Value:
    if isinstance(value, Array):
        return pointer_to(value)
    if value is None:
        return bytes(8)
    raise _wrong("an array from queue.array(...), or None", value)


def _bits(size: int, otherwise: Converter, value: Any) -> Value:
    """PTX may declare a float as bare bits. Only a NumPy float of that very size shows that the caller means it."""
    if isinstance(value, np.floating) and value.itemsize == size:
        return value.tobytes()
    if isinstance(value, float | np.floating):
        raise _wrong(f"an integer, or a numpy.float{8 * size} if the kernel takes these bits for a float", value)
    return otherwise(value)


def _integer(size: int, least: int, beyond: int, value: Any) -> bytes:
    try:
        number = operator.index(value)
    except TypeError:
        if not isinstance(value, np.bool_):
            raise _wrong("an integer", value) from None
        number = int(value)
    if not least <= number < beyond:
        raise ValueError(f"must be from {least} to {beyond - 1}, so {number} does not fit")
    return number.to_bytes(size, "little", signed=number < 0)


def _real(pack: Callable[[Any], bytes], value: Any) -> bytes:
    is_host_scalar = isinstance(value, _REAL) or (
        isinstance(value, np.ndarray) and not value.ndim and value.dtype.kind in "fiub"
    )
    if not is_host_scalar:
        raise _wrong("a real number", value)
    try:
        return pack(value)
    except (OverflowError, struct.error):
        raise ValueError(f"is too narrow a type: {value} does not fit") from None


def _pack_bfloat(value: Any) -> bytes:
    single = struct.pack("<f", value)
    if not math.isfinite(value):
        return single[2:]
    bits, rounded = int.from_bytes(single, "little"), struct.unpack("<f", single)[0]
    # On a tie, the value before it was rounded to a float decides; or else the even neighbour.
    tie_goes_up = bits >> 16 & 1 if rounded == value else abs(rounded) < abs(value)
    bits = bits + 0x7FFF + int(tie_goes_up) >> 16
    if bits & 0x7FFF == 0x7F80:
        raise OverflowError
    return bits.to_bytes(2, "little")


def _record(size: int, value: Any) -> bytes:
    if isinstance(value, ctypes.Structure):
        data = bytes(value)
    elif isinstance(value, np.void | np.ndarray | np.complexfloating | np.float16) and not value.dtype.hasobject:
        data = value.tobytes()
    else:
        raise _wrong(f"a NumPy record of {size} bytes", value)
    if len(data) != size:
        raise ValueError(f"takes {size} bytes, and the record has {len(data)}: does its dtype need align=True?")
    return data
