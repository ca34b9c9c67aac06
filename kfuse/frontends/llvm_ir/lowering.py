"""The steps from an author's LLVM IR to what the PTX lifter would have made of it."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from kfuse.errors import CompileError
from kfuse.frontends import limits
from kfuse.frontends.llvm_ir import arithmetic, libdevice, refusals, selection, warp
from kfuse.frontends.normalize.attributes import drop_hints
from kfuse.frontends.normalize.inlining import mark_for_inlining
from kfuse.frontends.ptx import lift_assembly
from kfuse.ir import llvm
from kfuse.ir.builder import Builder
from kfuse.ir.model import Instruction, Module
from kfuse.ir.rewriting import DELETE, Rule, prologue, rewrite, substitute
from kfuse.ir.types import I1, I8, VOID
from kfuse.ir.values import Value


def lower_kernel(
    module: Module, symbol: str, *, reflects_flush: bool, precise: bool = True, linked_later: Collection[str] = ()
) -> Module:
    """Lower a module that holds one kernel and what it reaches. Nothing is left that LLVM could abort on.

    `reflects_flush` and `precise` choose among libdevice's variants. `linked_later` may stay undefined.
    """
    refusals.check_interface(module, symbol)
    limits.check_sizes(module)
    flushes = (module.entry.attribute("denormal-fp-math-f32") or "").startswith("preserve-sign")
    _widen_booleans(module)
    _widen_scopes(module)
    _apply(module, arithmetic.split_maths_vectors, libdevice.call_for_maths)
    libdevice.link(module)
    answers = libdevice.answers(flushes=flushes or reflects_flush, precise=precise)
    _apply(module, partial(libdevice.answer_reflection, module, answers), arithmetic.define_results)

    # Inlining prunes the paths of libdevice that reflection ruled out, and brings multiplies and adds together.
    for function in module.functions.values():
        drop_hints(function)
    mark_for_inlining(module)
    module = llvm.run_passes(module, "always_inliner", "sroa", "simplify_cfg").reachable_from(symbol)

    for function in module.functions.values():
        drop_hints(function)
        if function.blocks:
            arithmetic.choose_fused_multiply_adds(function)
    refusals.check_code(module, linked_later)
    if flushes:
        _apply(module, arithmetic.split_float_vectors)
    _apply(module, warp.map_warp_intrinsic, partial(selection.select_instruction, flushes), _lift_assembly)
    return module


def _apply(module: Module, *rules: Rule) -> None:
    for rule in rules:
        for function in module.functions.values():
            if function.blocks:
                rewrite(function, rule)


def _widen_booleans(module: Module) -> None:
    """A `bool` is passed as a byte."""
    replaced: dict[Value, Value] = {}
    with prologue(module.entry) as builder:
        for parameter in module.entry.parameters:
            if parameter.type == I1:
                flag, parameter.type, parameter.attributes = parameter.value, I8, ()
                replaced[flag] = builder.compare("ne", parameter.value, 0)
    substitute(module.entry, replaced)


def _widen_scopes(module: Module) -> None:
    """LLVM 22 aborts on a fence that orders one thread only. A wider scope promises all that a narrower one does."""
    for function in module.functions.values():
        for instruction in function.instructions():
            instruction.ordering = instruction.ordering.replace('"singlethread"', '"block"')


def _lift_assembly(builder: Builder, call: Instruction) -> Value | None:
    if call.assembly is None:
        return None
    try:
        value = lift_assembly(builder, call)
    except CompileError:  # a GPU can still run it, but nothing is known about what it does
        constraints = ",".join(filter(None, (call.assembly.constraints, "~{memory}")))
        call.callee = replace(call.assembly, constraints=constraints, side_effects=True)
        call.attributes = ("convergent",)
        return None
    return DELETE if call.type == VOID else value
