"""Finds a program's `__device__` and `__constant__` variables: by name, or by the kernel that uses them."""

import dataclasses
import re

from kfuse.errors import LaunchError
from kfuse.frontends.kernel import Variable
from kfuse.frontends.names import canonical, demangle
from kfuse.frontends.normalize.variables import intern_variable, is_open_to_the_host
from kfuse.frontends.ptx.syntax import Name, PtxModule
from kfuse.frontends.ptx.variables import lift_variables
from kfuse.ir.model import Module

_UNNAMED_SCOPES = re.compile(r"(_INTERNAL_\w+|\(anonymous namespace\)|_GLOBAL__N_\w+)::")


def find_variable(module: Module, table: dict[str, Variable], name: object) -> Variable:
    """Return a variable by its symbol or its name in the source.

    `module` holds all of a program's variables, and `table` those that its kernels share so far.
    """
    names = {
        symbol: _UNNAMED_SCOPES.sub("", demangle(symbol))
        for symbol, variable in module.variables.items()
        if is_open_to_the_host(variable) and not symbol.startswith("llvm.")
    }
    wanted = canonical(name) if isinstance(name, str) else None
    matches = [symbol for symbol in names if symbol == name] or [k for k in names if canonical(names[k]) == wanted]
    if len(matches) > 1:
        raise LaunchError(f"several variables are called {name!r}; ask for one of {', '.join(matches)}")
    if not matches:
        raise LaunchError(f"there is no variable {name!r}; the program has {', '.join(names.values()) or 'none'}")
    return intern_variable(module, table, matches[0])


def variables_reached(ptx: PtxModule, kernel: str) -> list[str]:
    """Return the variables that a kernel's code names, without lifting it."""
    names = names_reached(ptx, kernel)
    return [demangle(name) for name, each in lift_variables(ptx).items() if name in names and is_open_to_the_host(each)]


def names_reached(ptx: PtxModule, kernel: str) -> set[str]:
    """Return every name in a kernel, and in the functions and variables that those lead to."""
    names, pending = {kernel}, list[object]([ptx.find(kernel)])
    while pending:
        item = pending.pop()
        if isinstance(item, Name) and item.text not in names:
            names.add(item.text)
            pending.append(ptx.find(item.text))
        elif isinstance(item, list | tuple):
            pending += item
        elif dataclasses.is_dataclass(item):
            pending += [getattr(item, field.name) for field in dataclasses.fields(item)]
    return names
