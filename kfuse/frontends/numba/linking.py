"""Joins Numba's modules, one for each function, into one whose names do not depend on what was compiled before."""

import itertools
import re
from collections.abc import Sequence

from kfuse.ir import llvm
from kfuse.ir.model import Function, Module, Variable
from kfuse.ir.types import SHARED
from kfuse.ir.values import Local, Value

_LOCAL_LINKAGES = ("internal", "private")
_METADATA_LINE = re.compile(r'!|@"llvm\.used"|(declare|\s+call) void @"llvm\.dbg\.')
_ATTACHMENTS = re.compile(r"(,? ![\w.]+ !\d+)+\s*$")


def link(texts: Sequence[str], entry: str, name: str) -> tuple[Module, Function]:
    """Return the function `entry`, now called `name` or nearly so, and a module of all that it reaches."""
    whole = Module()
    for number, text in enumerate(texts):
        module = _read(text)
        items: list[Function | Variable] = [*module.functions.values(), *module.variables.values()]
        module.rename_symbols({each.name: f"{each.name}.{number}" for each in items if each.linkage in _LOCAL_LINKAGES})
        for item in items:
            if item.name not in whole.functions or not whole.functions[item.name].blocks:
                whole.add(item)
    whole = whole.reachable_from(entry)
    function = whole.functions[entry]
    _rename_symbols(whole, entry, name)
    for each in whole.functions.values():
        _number_values(each)
    return whole, function


def _read(text: str) -> Module:
    """Most of Numba's IR moves values through the stack. LLVM removes that far sooner than Python could read it."""
    return llvm.run_passes(_without_metadata(text), "sroa", "dead_code_elimination")


def _without_metadata(text: str) -> str:
    """NVVM's debug information is not valid for today's LLVM, and kfuse keeps none."""
    lines = (line for line in text.split("\n") if not _METADATA_LINE.match(line))
    return "\n".join(_ATTACHMENTS.sub("", line) for line in lines)


def _rename_symbols(module: Module, entry: str, name: str) -> None:
    defined = (function.name for function in module.functions.values() if function.blocks)
    names = {old: f"function_{number}" for number, old in enumerate(defined) if old != entry}
    for number, variable in enumerate(module.variables.values()):
        if variable.space == SHARED or variable.initializer is not None:
            names[variable.name] = f"{'shared' if variable.space == SHARED else 'constant'}_{number}"
    while name in names.values() or name in module.functions or name.startswith("__nv_"):
        name = f"k_{name}"
    module.rename_symbols({**names, entry: name})


def _number_values(function: Function) -> None:
    fresh = (f".{number}" for number in itertools.count())
    names: dict[str, str] = {}
    for parameter in function.parameters:
        names[parameter.name] = parameter.name = next(fresh)
    for block in function.blocks:
        names[block.label] = block.label = next(fresh)
        for instruction in block.instructions:
            if instruction.name is not None:
                names[instruction.name] = instruction.name = next(fresh)

    def renamed(value: Value) -> Value:
        return Local(value.type, names[value.name]) if isinstance(value, Local) else value

    function.map_uses(renamed)
    for instruction in function.instructions():
        instruction.labels = [names[label] for label in instruction.labels]
