"""The quick way from everyday arguments to a command: a function written for one kernel's signature.

It takes kfuse arrays that its queue used last, and plain numbers that fit. For anything else it returns None, and
`arguments` then converts it or says what is wrong. No text of the user's goes into the function.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kfuse.frontends.kernel import Field, Kernel, Kind
from kfuse.scheduler.commands import ADDRESS, Command

if TYPE_CHECKING:
    from kfuse.scheduler.launcher import Shape

Binder = Callable[["Shape", object, Sequence[Any]], Command | None]
BinderMaker = Callable[[Kernel, Collection[int], Collection[int]], Binder]

_SIGNED = {1: "<b", 2: "<h", 4: "<i", 8: "<q"}
_FORMATS = {
    Kind.FLOAT: {2: "<e", 4: "<f", 8: "<d"},
    Kind.UNSIGNED: {size: code.upper() for size, code in _SIGNED.items()},
    **dict.fromkeys((Kind.SIGNED, Kind.INTEGER, Kind.WORD), _SIGNED),
}
_NAMES = {
    "REAL": frozenset({float, int, np.float32, np.float64}),  # an array of one element would also convert, by a read
    "UNUSUAL": (AttributeError, LookupError, TypeError, ValueError, OverflowError, struct.error),
}
_TEMPLATE = """
def bind(shape, owner, arguments):
    try:
        [{arguments}] = arguments
        {addresses}
        if {checks}:
            {numbers}
            return shape, ({facts}), ({pointers}), ({values})
    except UNUSUAL:
        return None
"""


def decline(shape: Shape, owner: object, arguments: Sequence[Any]) -> None:
    return None


def binder_for(kernel: Kernel, pointers: Collection[int], indices: Collection[int]) -> Binder:
    """`pointers` and `indices` are the inputs that the code uses as such."""
    positions, fields = range(len(kernel.parameters)), kernel.body.listing.fields
    if kernel.body.inputs != tuple(map(Field, positions)):
        return decline
    names: dict[str, Any] = dict(_NAMES)
    checks = [f"v{k}.allocation.owner is owner" for k in pointers]
    for k, parameter in enumerate(kernel.parameters):
        code = _FORMATS.get(parameter.kind, {}).get(parameter.size)
        is_right = parameter.kind in (Kind.POINTER, Kind.WORD) if k in pointers else code is not None
        if not is_right or fields[k][1] != parameter.size:
            return decline
        names[f"pack{k}"] = code and struct.Struct(code).pack
        checks += [f"type(a{k}) in REAL"] * (parameter.kind is Kind.FLOAT)
    source = _TEMPLATE.format(
        arguments=", ".join(f"a{k}" for k in positions),
        addresses="; ".join(f"v{k} = a{k}._pointer" for k in pointers),
        checks=" and ".join(checks) or True,
        numbers="; ".join(f"v{k} = pack{k}(a{k})" for k in positions if k not in pointers),
        facts="".join(f"{ADDRESS if k in pointers else f'v{k}' if k in indices else None}, " for k in positions),
        pointers="".join(f"v{k}, " for k in sorted(pointers)),
        values="".join(f"v{k}, " for k in positions),
    )
    exec(source, names)
    binder: Binder = names["bind"]
    return binder
