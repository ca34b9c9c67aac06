"""Reads the types of kernels' parameters from the DWARF that NVRTC's `-G` adds to PTX."""

from __future__ import annotations

import inspect
import io
import re
from collections.abc import Iterator
from typing import Any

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
from kfuse.frontends.names import demangle
from kfuse.frontends.parameters import kind_of_builtin

_ENTRY = re.compile(r"\.entry\s+([\w$%]+)")
_DATA = re.compile(r"^\s*\.b(8|16|32|64)\s+([^/\n]+)", re.MULTILINE)
_ALIASES = ("DW_TAG_typedef", "DW_TAG_const_type", "DW_TAG_volatile_type", "DW_TAG_restrict_type")
_POINTERS = ("DW_TAG_pointer_type", "DW_TAG_reference_type", "DW_TAG_rvalue_reference_type")
_STRUCTS = ("DW_TAG_structure_type", "DW_TAG_class_type")


def parameter_types(ptx: str) -> dict[str, DeclaredTypes]:
    """Return the types of each kernel's parameters, by its symbol."""
    kernels, found = set(_ENTRY.findall(ptx)), {}
    for unit in _dwarf(ptx).iter_CUs():
        for entry in unit.iter_DIEs():
            symbol = _text(entry, "DW_AT_MIPS_linkage_name") or _text(entry, "DW_AT_linkage_name")
            if entry.tag == "DW_TAG_subprogram" and symbol in kernels:
                parameters = (each for each in entry.iter_children() if each.tag == "DW_TAG_formal_parameter")
                found[symbol] = dict(enumerate(map(_type_of, parameters)))
    return found


def _dwarf(ptx: str) -> Any:
    """PTX lists the sections byte by byte, so they can be read without assembling it."""
    from elftools.dwarf.dwarfinfo import DebugSectionDescriptor, DwarfConfig, DWARFInfo

    sections: dict[str, Any] = dict.fromkeys(inspect.signature(DWARFInfo).parameters)  # each release requires more
    for name in ("debug_info", "debug_abbrev"):
        data = _section(ptx, name)
        sections[f"{name}_sec"] = DebugSectionDescriptor(io.BytesIO(data), f".{name}", 0, len(data), 0)
    sections["config"] = DwarfConfig(little_endian=True, machine_arch="x64", default_address_size=8)
    return DWARFInfo(**sections)


def _section(ptx: str, name: str) -> bytes:
    """A symbol becomes zero: it is the start of a section, or an address, which no type depends on."""
    found = re.search(rf"\.section\s+\.{name}\s*\{{([^}}]*)\}}", ptx)
    data = bytearray()
    for bits, values in _DATA.findall(found[1] if found else ""):
        for value in map(str.strip, values.split(",")):
            number = int(value, 0) if value.lstrip("-")[:1].isdigit() else 0
            data += number.to_bytes(int(bits) // 8, "little", signed=number < 0)
    return bytes(data)


def _type_of(entry: Any) -> DeclaredType:
    """Return the type of a parameter, a member or an array's element."""
    of = _target(entry)
    while of.tag in _ALIASES:
        of = _target(of)
    spelling, size = _spelling(of), _number(of, "DW_AT_byte_size")
    if of.tag in _POINTERS:
        return ScalarType(spelling, 8, Kind.POINTER)
    if of.tag == "DW_TAG_array_type":
        return _array(of)
    if kind := Kind.INTEGER if of.tag == "DW_TAG_enumeration_type" else kind_of_builtin(spelling):
        return ScalarType(spelling, size, kind)
    if of.tag in _STRUCTS:
        return _struct(of, spelling, size)
    if of.tag == "DW_TAG_union_type":
        return OpaqueType("union", size, "is a union")
    return OpaqueType(spelling, size, "has a type that kfuse cannot fill")


def _array(entry: Any) -> DeclaredType:
    of = _type_of(entry)
    element, extents = of.spelling, ""
    for dimension in reversed(list(entry.iter_children())):
        length = _number(dimension, "DW_AT_count") or _number(dimension, "DW_AT_upper_bound", -1) + 1
        extents = f"[{length}]{extents}"
        of = ArrayType(element + extents, length * of.size, length, of)
    return of


def _struct(entry: Any, spelling: str, size: int) -> DeclaredType:
    members: list[Member] = []
    for child, offset in _laid_out(entry):
        name, of = _text(child, "DW_AT_name"), _type_of(child)
        if "DW_AT_bit_size" in child.attributes:
            return OpaqueType(spelling, size, f"has the bit-field {name}".rstrip())
        if name.startswith("__vptr"):
            return OpaqueType(spelling, size, "has virtual functions or a virtual base")
        if child.tag == "DW_TAG_inheritance" and isinstance(of, StructType):
            members += [member._replace(offset=offset + member.offset) for member in of.members]
        else:
            members.append(Member(name or f"({of.spelling})", offset, of))
    return StructType(spelling, size, tuple(members))


def _laid_out(struct: Any) -> Iterator[tuple[Any, int]]:
    """Yield the bases and the members that are not static, each with its offset."""
    from elftools.dwarf.dwarf_expr import DWARFExprParser

    for child in struct.iter_children():
        if location := child.attributes.get("DW_AT_data_member_location"):
            offset = location.value
            if not isinstance(offset, int):  # DWARF 2 has only expressions: DW_OP_plus_uconst here
                (offset,) = DWARFExprParser(struct.cu.structs).parse_expr(offset)[0].args
            yield child, offset
        elif "DW_AT_bit_size" in child.attributes:
            yield child, 0


def _spelling(entry: Any) -> str:
    if entry is None:
        return "void"
    if entry.tag in _POINTERS:
        return _spelling(_target(entry)) + ("*" if entry.tag == "DW_TAG_pointer_type" else "&")
    if entry.tag == "DW_TAG_const_type":
        return f"{_spelling(_target(entry))} const"
    return demangle(_text(entry, "DW_AT_name")) or _spelling(_target(entry))


def _target(entry: Any) -> Any:
    return entry.get_DIE_from_attribute("DW_AT_type") if "DW_AT_type" in entry.attributes else None


def _text(entry: Any, attribute: str) -> str:
    found = entry.attributes.get(attribute)
    return found.value.decode(errors="replace") if found else ""


def _number(entry: Any, attribute: str, default: int = 0) -> int:
    found = entry.attributes.get(attribute)
    return int(found.value) if found else default
