"""What a launch must pass for each parameter, from the best evidence there is."""

import re
from collections.abc import Sequence
from dataclasses import replace

from kfuse.frontends.kernel import Kind, Parameter

_SIGNED = ("signed char", "short", "int", "long", "long long", "__int128")
_KINDS = {
    **dict.fromkeys(_SIGNED, Kind.SIGNED),
    **{f"unsigned {name.removeprefix('signed ')}": Kind.UNSIGNED for name in _SIGNED},
    **dict.fromkeys(("char8_t", "char16_t", "char32_t"), Kind.UNSIGNED),
    **dict.fromkeys(("char", "wchar_t"), Kind.INTEGER),  # their sign depends on the host
    **dict.fromkeys(("float", "double", "__half", "_Float16"), Kind.FLOAT),
    **dict.fromkeys(("__nv_bfloat16", "__bf16"), Kind.BFLOAT),
    "bool": Kind.BOOL,
    "decltype(nullptr)": Kind.POINTER,
}
_POINTER = re.compile(r".*[*&]( const| volatile| restrict)*|[^<]*\([*&]+\) ?[\[(].*")
_MACHINE_TYPE = re.compile(r"(?:[usbfi]|bf)\d+(?:x2)?|half|bfloat|ptr(?: .*)?")  # as PTX and LLVM IR spell them
_PLAIN_NAME = re.compile(r"[\w:]+")


def with_declared_types(parameters: Sequence[Parameter], types: Sequence[str] | None) -> tuple[Parameter, ...]:
    """Refine what the code shows of each parameter by its C++ type, as the demangler spells it."""
    if types is None or len(types) != len(parameters):
        return tuple(parameters)
    pairs = zip(parameters, types, strict=True)
    return tuple(
        replace(parameter, kind=_kind(parameter, spelling), spelling=spelling) for parameter, spelling in pairs
    )


def with_names(parameters: Sequence[Parameter], names: Sequence[str]) -> tuple[Parameter, ...]:
    """Give parameters their names in the source, where those were found."""
    if len(names) != len(parameters):
        return tuple(parameters)
    return tuple(replace(each, name=name or each.name) for each, name in zip(parameters, names, strict=True))


def _kind(parameter: Parameter, spelling: str) -> Kind:
    if spelling in _KINDS:
        return _KINDS[spelling]
    if _POINTER.fullmatch(spelling) and parameter.size == 8:
        return Kind.POINTER
    is_enum = parameter.kind is Kind.WORD and _PLAIN_NAME.fullmatch(spelling)
    return Kind.INTEGER if is_enum else parameter.kind


def kind_of_builtin(spelling: str) -> Kind | None:
    """Return the kind of a C++ type that is one number to its users, as `__half` is."""
    return _KINDS.get(spelling)


def may_be_struct(parameter: Parameter) -> bool:
    """Some compilers pass a small struct as a scalar, so any C++ type with a name of its own may be one."""
    spelling = parameter.spelling
    is_scalar = spelling in _KINDS or _POINTER.fullmatch(spelling) or _MACHINE_TYPE.fullmatch(spelling)
    return parameter.kind is Kind.STRUCT or not is_scalar


def declared_pointers(parameters: Sequence[Parameter]) -> dict[int, bool]:
    """Return whether each argument is a pointer, for those where that is known."""
    known = ((position, parameter.kind) for position, parameter in enumerate(parameters))
    return {position: kind is Kind.POINTER for position, kind in known if kind not in (Kind.WORD, Kind.STRUCT)}
