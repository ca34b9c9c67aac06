"""C++ names: demangling, and the parameter types that a mangled name holds."""

import ctypes
import functools
import re
from dataclasses import dataclass
from typing import Any

_OPENING, _CLOSING = "<([{", ">)]}"
_PARAMETERS_OF_LAMBDAS = re.compile(r"\((?:[^()]|\([^()]*\))*\)(?: const)?(?=::\{lambda|#\d+\})")


@dataclass(frozen=True)
class Signature:
    name: str
    """Qualified, with template arguments: `ns::scale<float>`."""
    types: tuple[str, ...] | None = None
    """The type of each parameter, if the symbol says."""

    def __str__(self) -> str:
        return self.name if self.types is None else f"{self.name}({', '.join(self.types)})"

    @property
    def short_name(self) -> str:
        """The name without the parameters of lambdas and of the functions around them: `each<step::lambda#2>`."""
        return re.sub(r"\{(lambda#\d+)\}", r"\1", _PARAMETERS_OF_LAMBDAS.sub("", self.name))


@functools.cache
def _runtime() -> tuple[Any, Any] | None:
    for library in ("libstdc++.so.6", "libc++abi.so.1"):
        try:
            demangler = ctypes.CDLL(library)["__cxa_demangle"]
        except (OSError, AttributeError):
            continue
        demangler.argtypes, demangler.restype = [ctypes.c_char_p, *[ctypes.c_void_p] * 3], ctypes.c_void_p
        return demangler, ctypes.CDLL(None).free
    return None


def demangle(symbol: str) -> str:
    """Return what a symbol stands for, or the symbol itself if it is not a C++ name."""
    if not symbol.startswith("_Z") or (runtime := _runtime()) is None:
        return symbol
    demangler, free = runtime
    address = demangler(symbol.encode(errors="replace"), None, None, None)
    if not address:
        return symbol
    text = ctypes.string_at(address).decode(errors="replace")
    free(ctypes.c_void_p(address))
    return text


def signature_of(symbol: str) -> Signature:
    """Return the name and the parameter types that a kernel's symbol holds."""
    text = demangle(symbol)
    if text == symbol or not text.endswith(")"):
        return Signature(text)
    name, types = split_call(text)
    name = re.sub(r"\(anonymous namespace\)::|_INTERNAL\w+::|\[abi:\w+\]|^__main__::", "", name)
    return Signature(_split(name, " ")[-1], types)  # a template's name follows its return type


def split_call(text: str) -> tuple[str, tuple[str, ...]]:
    """Split `name(a, b)` into the name and its arguments."""
    depth = 0
    for position in reversed(range(len(text))):
        depth += (text[position] == ")") - (text[position] == "(")
        if depth == 0:
            return text[:position], tuple(_split(text[position + 1 : -1], ","))
    return text, ()


def _split(text: str, separator: str) -> list[str]:
    """Split at the separators that stand outside all brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in _OPENING) - (character in _CLOSING)
        if character == separator and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def canonical(name: str) -> str:
    """Return a key that is the same for spellings that differ in spaces, or in the suffixes of integer literals."""
    return re.sub(r"(?<!\w)(\d+)[uUlL]+\b", r"\1", " ".join(name.split())).replace(" ", "").removeprefix("::")
