"""The bytes of a constant, and the addresses among them."""

import struct
from dataclasses import dataclass, field

from kfuse.errors import CompileError
from kfuse.ir.types import F32, Float, Int, Struct, member_type
from kfuse.ir.values import Aggregate, Expression, Integer, Literal, Symbol, Value, unquote


@dataclass
class Image:
    data: bytearray
    addresses: list[tuple[int, str, int]] = field(default_factory=list)
    """Where each stands, the symbol that it points into, and how far."""


def image_of(value: Value) -> Image:
    """Return a constant as memory holds it. Raises `CompileError` if only a linker could work it out."""
    image = Image(bytearray(value.type.stride))
    _write(image, 0, value)
    return image


def _write(image: Image, start: int, value: Value) -> None:
    of = value.type
    if isinstance(value, Aggregate):
        offsets = of.offsets if isinstance(of, Struct) else None
        for index, part in enumerate(value.operands):
            _write(image, start + (offsets[index] if offsets else index * part.type.stride), part)
        return
    symbol, number = _evaluate(value)
    if symbol is None and number == 0:
        return
    if symbol is None:
        image.data[start : start + of.size] = (number % (1 << 8 * of.size)).to_bytes(of.size, "little")
    elif of.size == 8:
        image.addresses.append((start, symbol, number))
    else:
        raise _unsupported(value)


def _evaluate(value: Value) -> tuple[str | None, int]:
    """Return a constant as the address of a symbol, if it has one, plus a number."""
    match value:
        case Integer():
            return None, value.value
        case Symbol():
            return value.name, 0
        case Literal():
            return None, _literal_bits(value)
        case Expression(opcode="addrspacecast" | "ptrtoint" | "inttoptr" | "bitcast", operands=(source,)):
            return _evaluate(source)
        case Expression(opcode="add", operands=(source, Integer(value=distance))):
            symbol, number = _evaluate(source)
            return symbol, number + distance
        case Expression(opcode="getelementptr"):
            symbol, number = _evaluate(value.operands[0])
            return symbol, number + _distance(value)
    raise _unsupported(value)


def _distance(step: Expression) -> int:
    """Return the bytes that a constant `getelementptr` adds."""
    element, distance = step.element, 0
    assert element is not None
    for position, index in enumerate(step.operands[1:]):
        if not isinstance(index, Integer):
            raise _unsupported(step)
        if position and isinstance(element, Struct):
            distance += element.offsets[index.value]
            element = element.fields[index.value]
        else:  # the first index steps over whole elements, and the others go inside
            element = member_type(element, 0) if position else element
            distance += index.value * element.stride
    return distance


def _literal_bits(literal: Literal) -> int:
    text = literal.text
    if text.startswith('c"'):
        return int.from_bytes(unquote(text), "little")
    if text in ("zeroinitializer", "null", "undef", "poison") or isinstance(literal.type, Int):
        return 0
    assert isinstance(literal.type, Float), literal
    if text.startswith(("0xH", "0xR")):
        return int(text[3:], 16)
    bits = int(text, 16) if text.startswith("0x") else int.from_bytes(struct.pack("<d", float(text)), "little")
    if literal.type != F32:
        return bits
    if (bits >> 52) & 0x7FF == 0x7FF:  # by hand, since converting would quieten a NaN
        sign, payload = bits >> 63, (bits >> 29) & 0x7FFFFF
        return (sign << 31) | (0xFF << 23) | payload
    return int.from_bytes(struct.pack("<f", *struct.unpack("<d", bits.to_bytes(8, "little"))), "little")


def _unsupported(value: Value) -> CompileError:
    return CompileError(f"kfuse cannot work out the initial value {str(value)[:200]}; assign it in a kernel instead")
