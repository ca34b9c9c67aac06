"""Makes indices known that a short loop takes from a table, such as `x + CX[k]`.

Once the loop is unrolled, LLVM folds each look-up, whether the table is a constant, a local array or a chain of
branches. The footprint is then that of the folded code, so no proof needs to know about tables.
"""

from kfuse.fusion.analysis.footprint import Access, Footprint
from kfuse.fusion.analysis.unrolling import unrolled_module
from kfuse.ir import llvm
from kfuse.ir.model import Instruction, Module
from kfuse.ir.rewriting import rewrite
from kfuse.ir.types import Int, Type
from kfuse.ir.values import Aggregate, Literal, Local, Value, integer


def resolve_tables(footprint: Footprint) -> Footprint:
    """Return the footprint of code that does the same in this launch. It is the same object if nothing was gained."""
    around = {loop for access in footprint.accesses if _may_resolve(access, footprint) for loop in access.loops}
    loops = [loop for loop in footprint.code.flow.loops.values() if loop in around]
    for depth in sorted({loop.depth for loop in loops}, reverse=True):  # an outer loop may be better split
        module = unrolled_module(footprint, [loop for loop in loops if loop.depth >= depth])
        folded = module and footprint.of_variant(_fold(module))
        if folded and _unknowns(folded) < _unknowns(footprint):
            return folded
    return footprint


def _may_resolve(access: Access, footprint: Footprint) -> bool:
    """A table that is a chain of branches is knowable, but may have too many cases while it is in a loop."""
    site, integers = access.site, footprint.code.integers
    if access.offset is not None or site.offset is None:
        return False
    return site in footprint.summary.tabled or integers.is_knowable(site.offset)


def _unknowns(footprint: Footprint) -> set[tuple[int, bool]]:
    return {(each.site.origin, each.site.writes) for each in footprint.accesses if each.offset is None}


def _fold(module: Module) -> Module:
    """`instcombine` would do all this, but it reshapes addresses."""
    module = llvm.run_passes(module, "sccp", "sroa", "sccp")
    definitions = module.entry.definitions()
    rewrite(
        module.entry,
        lambda _, each: (
            _part(each.operands[0], each.indices, each.type, definitions) if each.opcode == "extractvalue" else None
        ),
    )
    return llvm.run_passes(module, "sccp", "lcssa")


def _part(whole: Value, path: tuple[int, ...], of: Type, definitions: dict[str, Instruction]) -> Value | None:
    """Return what a tuple holds at a path of indices, if that is plain to see."""
    if not path:
        return whole
    if isinstance(whole, Aggregate):
        return _part(whole.operands[path[0]], path[1:], of, definitions)
    if isinstance(whole, Literal) and whole.text == "zeroinitializer" and isinstance(of, Int):
        return integer(of, 0)
    source = definitions.get(whole.name) if isinstance(whole, Local) else None
    if source is not None and source.opcode == "extractvalue":
        return _part(source.operands[0], source.indices + path, of, definitions)
    if source is not None and source.opcode == "insertvalue":
        if path[: len(source.indices)] == source.indices:
            return _part(source.operands[1], path[len(source.indices) :], of, definitions)
        if source.indices[: len(path)] != path:
            return _part(source.operands[0], path, of, definitions)
    return None
