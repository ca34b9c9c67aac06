"""Lays out the `.reg` and `.local` variables at module scope, which PTX allowed before 3.0.

A thread has one copy, which all its functions share. So the kernel keeps them in one local array, and each function
takes that array as a last parameter. Once the calls are inlined, they become values like any registers.
"""

from dataclasses import replace

from kfuse.frontends.ptx.syntax import Declaration, PtxModule
from kfuse.ir.types import round_up

THREAD_VARIABLES = "thread variables"
"""The array's name, which no PTX can spell."""


def gather_thread_variables(module: PtxModule) -> None:
    variables = [each for each in module.variables.values() if each.space in ("reg", "local")]
    if not variables:
        return
    end = 0
    for variable in variables:
        module.thread_offsets[variable] = start = round_up(end, variable.align)
        end = start + variable.size
    array = Declaration(variables[0].line, "local", "b8", THREAD_VARIABLES, dimensions=(end,))
    array.explicit_align = max(variable.align for variable in variables)
    module.variables[array.name] = array
    for function in module.functions.values():
        if function.body and not function.is_kernel:
            function.parameters.append(replace(array, dimensions=(0,)))
