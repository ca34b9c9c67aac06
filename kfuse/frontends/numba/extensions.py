"""Tells whether anyone has extended Numba, which can change the meaning of any name, operator or attribute."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

_REGISTRIES = ("registry", "builtin_registry", "rewrite_registry")
_TABLES = ("functions", "attributes", "globals", "getattrs", "setattrs", "casts", "constants")
_OWN = ("numba", "numba_cuda", "abc", "builtins", "functools", "None")  # classes that Numba generates seem to be abc's
_checked: dict[int, tuple[list[Any], int]] = {}
"""Each of Numba's tables, which only grow, and how many of its entries are known to be Numba's own."""


def is_numba_extended() -> bool:
    """Whether any of Numba's tables of typing, lowering and rewriting has an entry from outside Numba."""
    for table in _tables():
        start, stop = _checked.get(id(table), (table, 0))[1], len(table)
        if not all(str(getattr(x, "__module__", None)).partition(".")[0] in _OWN for x in _code_in(table[start:stop])):
            return True
        _checked[id(table)] = table, stop
    return False


def _tables() -> Iterator[list[Any]]:
    namespaces = [vars(module) for name, module in sys.modules.copy().items() if name.startswith("numba.") and module]
    registries = {id(each[name]): each[name] for each in namespaces for name in _REGISTRIES if name in each}
    for registry in registries.values():
        contents = getattr(registry, "__dict__", {})
        tables = itertools.chain(map(contents.get, _TABLES), contents.get("rewrites", {}).values())
        yield from (table for table in tables if isinstance(table, list))


def _code_in(entries: list[Any]) -> Iterator[Any]:
    """Yield the classes and functions that do the typing, the lowering or the rewriting."""
    for entry in entries:
        if not isinstance(entry, tuple):
            yield getattr(entry, "_overload_func", entry)
        elif hasattr(entry[1], "templates") and not isinstance(entry[1], type):  # a value and its type
            yield from _code_in(entry[1].templates)
        elif len(entry) > 2 or isinstance(entry[1], tuple):  # an implementation and what it is for
            yield entry[0]
