"""Makes indices known that a short loop takes from a table, such as `x + CX[k]`.

Once the loop is unrolled, LLVM folds each look-up, whether the table is a constant, a local array or a chain of
branches. The footprint is then that of the folded code, so no proof needs to know about tables.
"""

from kfuse.fusion.analysis.footprint import Access, Footprint
from kfuse.fusion.analysis.unrolling import unrolled_module
from kfuse.ir import llvm
from kfuse.ir.values import Local

_FOLD = ("sccp", "sroa", "sccp", "lcssa")  # none of them reshapes an address


def resolve_tables(footprint: Footprint) -> Footprint:
    """Return the footprint of code that does the same in this launch. It is the same object if nothing was gained."""
    unknown = [each for each in footprint.accesses if each.offset is None and _may_come_from_table(each, footprint)]
    loops = {loop for access in unknown for loop in access.loops}
    for depth in sorted({loop.depth for loop in loops}, reverse=True):  # an outer loop may be better split
        module = unrolled_module(
            footprint, [loop for loop in footprint.code.flow.loops.values() if loop in loops and loop.depth >= depth]
        )
        folded = module and footprint.of_variant(llvm.run_passes(module, *_FOLD))
        if folded and _unknowns(folded) < _unknowns(footprint):
            return folded
    return footprint


def _unknowns(footprint: Footprint) -> set[tuple[int, bool]]:
    return {(each.site.origin, each.site.writes) for each in footprint.accesses if each.offset is None}


def _may_come_from_table(access: Access, footprint: Footprint) -> bool:
    """Whether an offset is computed without the data in the kernel's arrays."""
    data = {site.instruction for site in footprint.summary.sites}
    pending, seen = [access.site.offset], set()
    while pending:
        value = pending.pop()
        source = footprint.code.integers.definitions.get(value.name) if isinstance(value, Local) else None
        if source is not None and source not in seen:
            seen.add(source)
            pending += source.operands
    return access.site.offset is not None and seen.isdisjoint(data)
