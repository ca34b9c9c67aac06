"""Makes one variable of a kernel's dynamic shared memory, however many names it has."""

from kfuse.frontends.normalize.unit import Unit
from kfuse.ir.types import SHARED


def merge_dynamic_shared(unit: Unit) -> None:
    """All `extern __shared__` arrays start at one address, but LLVM takes any two variables to be disjoint."""
    module = unit.module
    arrays = [each for each in module.variables.values() if each.space == SHARED and each.initializer is None]
    if len(arrays) > 1:
        align = max(array.align or array.type.align for array in arrays)
        module.rename_symbols({array.name: arrays[0].name for array in arrays})
        module.variables[arrays[0].name].align = align
