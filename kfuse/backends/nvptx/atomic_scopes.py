"""Keeps system-scope atomics at system scope.

LLVM 22's NVPTX selects every `atomicrmw` as a bare `atom`, whose scope is the GPU. That is enough for narrower scopes,
and a `cmpxchg` keeps its own, as does whatever LLVM expands into one. The rest is written as inline assembly.
"""

from kfuse.frontends.semantics import CONSTRAINTS, reinterpret
from kfuse.ir.builder import Builder
from kfuse.ir.model import Instruction, Module
from kfuse.ir.rewriting import rewrite
from kfuse.ir.types import BF16, F16, F32, F64, I32, I64, PTR, SHARED, Int, Pointer, Type
from kfuse.ir.values import Assembly, Value, zero

_ARITHMETIC = {"add": "add.u", "sub": "add.u", "min": "min.s", "max": "max.s", "umin": "min.u", "umax": "max.u"}
_OF_INTEGERS = _ARITHMETIC | {name: f"{name}.b" for name in ("and", "or", "xor")}
_OPERATIONS: dict[tuple[str, Type], str] = {
    **{(name, of): f"{spelled}{8 * of.size}" for name, spelled in _OF_INTEGERS.items() for of in (I32, I64)},
    **{("xchg", of): f"exch.b{8 * of.size}" for of in (I32, I64, F32, F64, PTR)},
    ("uinc_wrap", I32): "inc.u32",
    ("udec_wrap", I32): "dec.u32",
    ("fadd", F16): "add.noftz.f16",
    ("fadd", BF16): "add.noftz.bf16",
    ("fadd", F32): "add.f32",
    ("fadd", F64): "add.f64",
}
_FIRST_WITH_BFLOAT_ATOMICS = 90


def keep_system_scope(module: Module, capability: int) -> Module:
    """Return the module, or a copy of it if one of its atomics would lose its scope."""

    def would_lose_scope(atomic: Instruction) -> bool:
        return (
            atomic.opcode == "atomicrmw"
            and not atomic.ordering.startswith("syncscope")
            and atomic.address.type != Pointer(SHARED)  # only its own block can see it
            and (atomic.predicate, atomic.type) in _OPERATIONS
            and (atomic.type != BF16 or capability >= _FIRST_WITH_BFLOAT_ATOMICS)
        )

    if not any(would_lose_scope(each) for function in module.functions.values() for each in function.instructions()):
        return module
    module = module.copy()
    for function in module.functions.values():
        if function.blocks:
            rewrite(function, lambda builder, each: _as_assembly(builder, each) if would_lose_scope(each) else None)
    return module


def _as_assembly(builder: Builder, atomic: Instruction) -> Value:
    bits = Int(8 * atomic.type.size)
    operand = reinterpret(builder, atomic.operands[1], bits)
    if atomic.predicate == "sub":
        operand = builder.binary("sub", zero(bits), operand)
    template = f"atom.sys.{_OPERATIONS[atomic.predicate, atomic.type]} $0, [$1], $2;"
    assembly = Assembly(PTR, template, f"={CONSTRAINTS[bits]},l,{CONSTRAINTS[bits]},~{{memory}}", side_effects=True)
    old = builder.call(bits, assembly, builder.cast("addrspacecast", atomic.address, PTR), operand)
    return reinterpret(builder, old, atomic.type)
