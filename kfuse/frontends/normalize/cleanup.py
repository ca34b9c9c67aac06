"""Passes that tidy up at the end: they remove what nothing uses, and name the entry."""

import re

from kfuse.frontends.normalize.attributes import drop_flags, drop_hints
from kfuse.frontends.normalize.unit import Unit
from kfuse.ir.edit import remove_dead_code
from kfuse.ir.model import FAST_MATH_FLAGS


def drop_unused(unit: Unit) -> None:
    """Drop dead code, unused inputs, functions and variables, and the assumptions that LLVM's passes have added."""
    for function in unit.module.functions.values():
        drop_hints(function)  # LLVM has made new ones
        drop_flags(function, FAST_MATH_FLAGS)  # the flags on integers stay, since LLVM has proved them
    remove_dead_code(unit.entry)
    used = {value for instruction in unit.entry.instructions() for value in instruction.uses()}
    unit.keep_inputs(lambda parameter: parameter.value in used)
    for parameter in unit.entry.parameters:
        parameter.attributes = ()
    unit.module = unit.module.reachable_from(unit.entry.name)


def name_entry(unit: Unit) -> None:
    """Give the entry, and the variables that the assembler sees by name, names that PTX allows."""
    module = unit.module
    external = [variable.name for variable in module.variables.values() if variable.initializer is None]
    for old in [unit.entry.name, *external]:
        name = re.sub(r"[^A-Za-z0-9_]", "_", old)
        if not re.match(r"[A-Za-z]|_.", name):
            name = f"k_{name}"
        if name != old:
            while name in module.functions or name in module.variables:
                name += "_"
            module.rename_symbols({old: name})
