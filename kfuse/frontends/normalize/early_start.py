"""Removes `griddepcontrol`. It matters only to a programmatic dependent launch, which kfuse takes from no caller."""

import re

from kfuse.frontends.normalize.unit import Unit
from kfuse.ir.model import Instruction

_ASSEMBLY = re.compile(r"\s*griddepcontrol\.(wait|launch_dependents)\s*;\s*")


def drop_early_start(unit: Unit) -> None:
    for function in unit.module.functions.values():
        for block in function.blocks:
            block.instructions = [each for each in block.instructions if not _is_griddepcontrol(each)]


def _is_griddepcontrol(instruction: Instruction) -> bool:
    if assembly := instruction.assembly:
        return _ASSEMBLY.fullmatch(assembly.template) is not None
    return instruction.callee_name.startswith("llvm.nvvm.griddepcontrol.")
