"""The last passes: they remove what nothing uses, and name the entry."""

import re

from kfuse.frontends.normalize.attributes import drop_flags, drop_hints
from kfuse.frontends.normalize.draft import Draft
from kfuse.ir.edit import remove_dead_code
from kfuse.ir.model import FAST_MATH_FLAGS


def drop_unused(draft: Draft) -> None:
    """Drop dead code, unused inputs, functions and variables, and the assumptions that LLVM's passes have added."""
    for function in draft.module.functions.values():
        drop_hints(function)  # LLVM has made new ones
        drop_flags(function, FAST_MATH_FLAGS)  # the flags on integers stay, since LLVM has proved them
    remove_dead_code(draft.entry)
    used = {value for instruction in draft.entry.instructions() for value in instruction.uses()}
    draft.keep_inputs(lambda parameter: parameter.value in used)
    for parameter in draft.entry.parameters:
        parameter.attributes = ()
    draft.module = draft.module.reachable_from(draft.entry.name)


def name_entry(draft: Draft) -> None:
    """Give the entry, and the variables that the assembler sees by name, names that PTX allows."""
    module = draft.module
    external = [variable.name for variable in module.variables.values() if variable.initializer is None]
    for old in [draft.entry.name, *external]:
        name = re.sub(r"[^A-Za-z0-9_]", "_", old)
        if not re.match(r"[A-Za-z]|_.", name):
            name = f"k_{name}"
        if name != old:
            while name in module.functions or name in module.variables:
                name += "_"
            module.rename_symbols({old: name})
