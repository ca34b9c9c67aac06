"""Makes a kernel that fusion wrote a part of another."""

from kfuse.fusion.analysis.effects import thread_id
from kfuse.fusion.emission.writer import SHARED_ARENA, FusedKernel
from kfuse.ir.builder import Builder
from kfuse.ir.model import Function, Module, Parameter
from kfuse.ir.rewriting import rewrite
from kfuse.ir.types import I32, VOID
from kfuse.ir.values import Value, integer


def link(module: Module, kernel: FusedKernel, prefix: str) -> Function:
    """Add a copy of a kernel as a device function, whose last parameter is its block's number."""
    source = kernel.module.copy()
    body = source.entry
    own = [body.name, *(name for name in source.variables if name != SHARED_ARENA)]
    source.rename_symbols({name: f"{prefix}_{name}" for name in own})
    block = Parameter(I32, Builder(body).fresh("block"))
    known: dict[object, Value] = {("ctaid", 0): block.value, ("ntid", 0): integer(I32, kernel.block_threads)}
    rewrite(body, lambda _, instruction: known.get(thread_id(instruction)))
    function = Function(body.name, VOID, [*body.parameters, block], body.blocks, "internal", "", ("alwaysinline",))
    module.functions |= source.functions | {function.name: function}
    module.variables |= source.variables
    return function
