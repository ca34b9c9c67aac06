"""Numba writes narrow floats and `reshape` in CUDA C++. Those functions are compiled and lifted like any others."""

import functools
from collections.abc import Mapping, Sequence
from functools import partial

from kfuse.errors import CompileError
from kfuse.frontends.cuda.cached_nvrtc import output_of
from kfuse.frontends.cuda.nvrtc import Unit, compile_unit
from kfuse.frontends.ptx import lift_kernel, parse_ptx
from kfuse.frontends.semantics import reinterpret
from kfuse.ir.builder import Builder
from kfuse.ir.model import Function, Instruction, Module
from kfuse.ir.rewriting import rewrite
from kfuse.ir.types import Int, Pointer
from kfuse.ir.values import Value

_ROOT = "kfuse_shims"


def lift_shims(sources: Sequence[str], caller: Module) -> Module:
    """Return the functions of `sources` that `caller` declares, and all that those reach."""
    shims = Module()
    for source in sources:
        ptx = _ptx_of(source)
        defined = {name for name, function in parse_ptx(ptx).functions.items() if function.body}
        wanted = [name for name, function in caller.functions.items() if not function.blocks and name in defined]
        mentions = "".join(f"mov.u64 %address, {name};\n" for name in wanted)  # the lifter starts from a kernel
        lifted = lift_kernel(parse_ptx(f"{ptx}\n.entry {_ROOT}() {{\n.reg .u64 %address;\n{mentions}ret;\n}}"), _ROOT)
        del lifted.functions[_ROOT]
        shims.functions |= lifted.functions
        shims.variables |= lifted.variables
    return shims


@functools.lru_cache(maxsize=8)
def _ptx_of(source: str) -> str:
    unit = Unit(source, "numba.cu", {}, ("--relocatable-device-code=true",))
    return output_of(unit, "shims", lambda: compile_unit(unit)).ptx


def add_shims(module: Module, shims: Module) -> None:
    """Link lifted functions into a module, and adapt its calls of them."""
    for function in module.functions.values():
        if function.blocks and shims.functions:
            rewrite(function, partial(_pass_integers, shims.functions))
    module.functions |= shims.functions
    module.variables |= shims.variables


def _pass_integers(shims: Mapping[str, Function], builder: Builder, call: Instruction) -> Value | None:
    """A lifted function takes and returns only integers, of 32 bits or more."""
    if (shim := shims.get(call.callee_name)) is None:
        return None
    types = [shim.return_type, *(parameter.type for parameter in shim.parameters)]
    if len(call.operands) != len(shim.parameters) or not all(isinstance(of, Int) for of in types):
        raise CompileError(f"it passes a struct to {shim.name}, which is not written in Python")
    arguments = [
        builder.cast("ptrtoint", value, of) if isinstance(value.type, Pointer) else reinterpret(builder, value, of)
        for value, of in zip(call.operands, types[1:], strict=True)
    ]
    return reinterpret(builder, builder.call(shim.return_type, shim.name, *arguments), call.type)
