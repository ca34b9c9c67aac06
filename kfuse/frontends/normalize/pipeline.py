"""The order of the passes."""

from collections.abc import Callable, Mapping

from kfuse.errors import CompileError
from kfuse.frontends import limits
from kfuse.frontends.kernel import Body, Field, Variable
from kfuse.frontends.listing import Listing
from kfuse.frontends.normalize.attributes import strip_assumptions
from kfuse.frontends.normalize.cleanup import drop_unused, name_entry
from kfuse.frontends.normalize.constants import expand_constant_expressions
from kfuse.frontends.normalize.copies import expand_small_copies
from kfuse.frontends.normalize.division import restore_divisions
from kfuse.frontends.normalize.dynamic_shared import merge_dynamic_shared
from kfuse.frontends.normalize.early_start import drop_early_start
from kfuse.frontends.normalize.grid_constants import mark_escaping_constants
from kfuse.frontends.normalize.inlining import inline
from kfuse.frontends.normalize.pointers import type_pointers
from kfuse.frontends.normalize.rebase import rebase_addresses
from kfuse.frontends.normalize.structs import split_structs
from kfuse.frontends.normalize.unit import Unit
from kfuse.frontends.normalize.variables import bind_variables, classify_variables
from kfuse.ir import llvm
from kfuse.ir.dumps import dump
from kfuse.ir.model import Module
from kfuse.ir.printer import print_module


def promote_locals(unit: Unit) -> None:
    """Turn structs and local arrays into values, which uncovers the pointers that were kept in them."""
    if any(instruction.opcode == "alloca" for instruction in unit.entry.instructions()):
        rebase_addresses(unit)
        unit.module = llvm.run_passes(unit.module, "sroa")


def simplify(unit: Unit) -> None:
    """Fold what the front end left, remove `switch`, and bring loops into the forms that the analyses assume."""
    tidy = ("instruction_combine", "simplify_cfg")
    loop_forms = ("lower_switch", "loop_simplify", "lcssa")
    # The second SROA finds the locals whose addresses were kept in struct values, as Numba's loop counters are.
    unit.module = llvm.run_passes(unit.module, "sroa", *tidy, "sroa", "loop_rotate", *tidy, *loop_forms)


PIPELINE: tuple[Callable[[Unit], None], ...] = (
    strip_assumptions,
    drop_early_start,
    merge_dynamic_shared,
    classify_variables,  # before LLVM can fold a load from a variable that the host may write
    inline,
    expand_constant_expressions,
    bind_variables,
    expand_small_copies,
    split_structs,
    promote_locals,
    type_pointers,
    rebase_addresses,  # before instcombine, which turns sums of aligned addresses into masks
    restore_divisions,
    simplify,
    expand_constant_expressions,
    expand_small_copies,
    type_pointers,
    rebase_addresses,  # and after it, since it reshapes getelementptr
    drop_unused,
    mark_escaping_constants,
    name_entry,
)


def normalize(module: Module, variables: dict[str, Variable], declared_pointers: Mapping[int, bool]) -> Body:
    """Return the body of a module's one kernel. The module is used up, and `variables` gains those that it mentions."""
    limits.check_sizes(module)
    name = module.entry.name
    unit = Unit(module, [Field(i) for i in range(len(module.entry.parameters))], variables, dict(declared_pointers))
    for position, step in enumerate(PIPELINE):
        try:
            step(unit)
        except llvm.InvalidIRError as error:
            message = f"{name} became invalid before the pass {step.__name__} (LLVM {llvm.version()})"
            raise CompileError(f"{message}, which is a bug in kfuse:\n{error}", log=print_module(unit.module)) from None
        dump(name, f"normalize.{position:02}-{step.__name__}.ll", unit.module)
    return Body(Listing.of(unit.module), tuple(unit.inputs))
