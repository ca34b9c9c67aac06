"""Describes all that Numba's compiler would read of a function, without running that compiler.

Only what is known to be described in full is let through. Anything else raises `IndescribableError`.
"""

import builtins
import dis
import enum
import hashlib
import itertools
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from kfuse.cache import digest
from kfuse.frontends.numba.forms import ArrayForm, EnumForm, NumberForm, RecordForm, TupleForm
from kfuse.frontends.numba.internals import is_dispatcher

_LIBRARIES = frozenset({"numba", "numpy", "builtins", "math", "cmath", "operator", "_operator"})
"""Numba knows their functions and classes by name."""
_FORMS = (ArrayForm, EnumForm, NumberForm, RecordForm, TupleForm)
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_MISSING = object()


class IndescribableError(Exception):
    """Only Numba's compiler can tell what this stands for."""


class Describer:
    """Turns values into plain data whose `repr` differs whenever Numba could tell the values apart."""

    def __init__(self) -> None:
        self.functions: dict[Any, str] = {}
        """A digest for each dispatcher that was met, which covers those that it calls."""

    def describe(self, value: Any) -> object:
        kind = type(value)
        if value is None or value is Ellipsis or kind in (bool, int, str, bytes):
            return value
        if kind in (float, complex):
            return kind.__name__, np.array(value).tobytes()  # `repr` shows every NaN alike
        if kind is np.ndarray or isinstance(value, np.generic):
            content = hashlib.sha256(value.tobytes()).hexdigest()
            return kind.__name__, self.describe(value.dtype), value.shape, value.strides, content
        if isinstance(value, np.dtype) and not value.hasobject:
            return "dtype", repr(value)
        if isinstance(value, enum.Enum):
            return self._class(kind), value.name, self.describe(value.value)
        if isinstance(value, tuple) or kind is list:
            return self._class(kind), list(map(self.describe, value))
        if kind in (set, frozenset, dict):
            return kind.__name__, sorted(ascii(self.describe(x)) for x in (value.items() if kind is dict else value))
        if kind in _FORMS:
            return kind.__name__, self.describe(vars(value))
        if kind is CodeType:
            return self._code(value)
        if is_dispatcher(value):
            return self._dispatcher(value)
        return self._class(value) if isinstance(value, type) else _library_name(value)

    def _class(self, kind: type) -> object:
        if issubclass(kind, enum.Enum):
            members = {name: member.value for name, member in kind.__members__.items()}
            return kind.__name__, issubclass(kind, int), self.describe(members)
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return kind.__name__, kind._fields, self.describe(kind.__new__.__defaults__)
        return _library_name(kind)

    def _dispatcher(self, dispatcher: Any) -> str:
        if dispatcher not in self.functions:
            function = dispatcher.py_func
            if type(function) is not FunctionType or not _is_of_a_library(type(dispatcher)):
                raise IndescribableError
            if not dispatcher._can_compile or dispatcher.stats.cache_path is not None:  # its code was made earlier
                raise IndescribableError
            self.functions[dispatcher] = ""
            own = function.__code__, function.__defaults__, function.__kwdefaults__, dispatcher.targetoptions
            read = [(names, self.describe(_resolve(function, names))) for names in _outside_names(function.__code__)]
            self.functions[dispatcher] = digest(function.__name__, self.describe(own), read)
        if not self.functions[dispatcher]:  # it is recursive
            raise IndescribableError
        return self.functions[dispatcher]

    def _code(self, code: CodeType) -> object:
        names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        return code.co_code, code.co_exceptiontable, names, arguments, self.describe(code.co_consts)


def _outside_names(code: CodeType, free: Sequence[str] | None = None) -> dict[tuple[str, ...], None]:
    """Return each read of a global or an enclosed variable, in order, as (opcode, name, attributes...)."""
    free = code.co_freevars if free is None else [name for name in code.co_freevars if name in free]
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    found: dict[tuple[str, ...], None] = {}
    for position, load in enumerate(instructions):
        if load.opname == "IMPORT_NAME":
            raise IndescribableError
        if load.opname in _LOADS and (load.opname != "LOAD_DEREF" or load.argval in free):
            attributes = itertools.takewhile(lambda x: x.opname in _ATTRIBUTE_LOADS, instructions[position + 1 :])
            found[load.opname, load.argval, *(each.argval for each in attributes)] = None
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        found |= _outside_names(inner, free)
    return found


def _resolve(function: FunctionType, names: tuple[str, ...]) -> object:
    """Follow attributes as far as they are those of modules."""
    load, name, *attributes = names
    try:
        if load == "LOAD_DEREF":
            value = (function.__closure__ or ())[function.__code__.co_freevars.index(name)].cell_contents
        else:
            value = function.__globals__[name] if name in function.__globals__ else getattr(builtins, name)
        while attributes and isinstance(value, ModuleType):
            value = getattr(value, attributes.pop(0))
    except (AttributeError, ValueError):
        raise IndescribableError from None
    return value


def _library_name(value: Any) -> object:
    """Return a name by which one of the libraries that Numba knows has this very object."""
    if not isinstance(value, ModuleType):
        for path, name in _spellings(value):
            if path.partition(".")[0] in _LIBRARIES and getattr(sys.modules.get(path), name, _MISSING) is value:
                return path, name
    raise IndescribableError


def _spellings(value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, np.ufunc):
        yield "numpy", value.__name__
    elif _is_of_a_library(value):
        name = str(getattr(value, "__name__", None) or getattr(value, "name", ""))
        yield from ((path, name) for path in (value.__module__, "numba.cuda", "numba.cuda.types", "numba.core.types"))


def _is_of_a_library(value: Any) -> bool:
    return str(getattr(value, "__module__", None)).partition(".")[0] in _LIBRARIES
