"""Atomics and fences."""

from kfuse.frontends.ptx.instructions.memory import SCOPES, address_space, expect_operands, lane_count, scoped
from kfuse.frontends.ptx.instructions.rules import BITS, HALVES, Operation, Rules
from kfuse.ir.model import Instruction
from kfuse.ir.types import I1, Struct
from kfuse.ir.values import Value

rule = Rules()

_ORDERINGS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release", "acq_rel": "acq_rel"}
_COMMON = f"global shared shared::cta L2::cache_hint {SCOPES} {' '.join(_ORDERINGS)}"
_UNSIGNED_OPERATIONS = {
    **{name: name for name in ("and", "or", "xor", "add")},
    "exch": "xchg",
    "inc": "uinc_wrap",
    "dec": "udec_wrap",
    "min": "umin",
    "max": "umax",
}
_SIGNED_OPERATIONS = _UNSIGNED_OPERATIONS | {"min": "min", "max": "max"}
_MEMBAR_SCOPES = {"cta": 'syncscope("block") ', "gl": 'syncscope("device") ', "sys": ""}


@rule("atom red", "b32 b64 u32 u64 s32 s64", allows=f"{_COMMON} {' '.join(_UNSIGNED_OPERATIONS)}")
@rule("atom", "b128", needs="exch", allows=_COMMON)
@rule("atom red", f"f32 f64 {HALVES}", needs="add", allows=f"{_COMMON} noftz v2 v4 v8")
def _read_modify_write(op: Operation) -> None:
    builder, frame, count = op.builder, op.frame, lane_count(op)
    returns = op.opcode == "atom"
    expect_operands(op, 3 if returns else 2)
    address, sources = op.operands[1:3] if returns else op.operands[:2]
    operations = _SIGNED_OPERATIONS if op.type.is_signed else _UNSIGNED_OPERATIONS
    operation = "fadd" if op.type.is_float else operations[op.choice(operations)]
    pointer = frame.pointer(address, address_space(op))
    values = [frame.read(source, op.type) for source in op.lanes(sources, count)]
    ordering = _ordering(op)

    # LLVM 22's NVPTX drops the ordering of an `atomicrmw`, so fences have to carry it.
    if ordering in ("release", "acq_rel"):
        _emit_fence(op, scoped(op, "acq_rel", "gpu"))
    for lane, value in enumerate(values):  # each lane of a vector is an atomic of its own
        operands = [builder.offset(pointer, lane * value.type.size), value]
        update = Instruction("atomicrmw", value.type, operands=operands, predicate=operation, align=value.type.size)
        update.ordering = scoped(op, ordering, "gpu")
        old = builder.emit(update)
        if returns:
            frame.write(op.lanes(op.operands[0], count)[lane], old)
    if ordering in ("acquire", "acq_rel"):
        _emit_fence(op, scoped(op, "acq_rel", "gpu"))


@rule("atom", f"{BITS} b128", needs="cas", allows=_COMMON)
def _compare_and_swap(op: Operation) -> Value:
    expect_operands(op, 4)
    operands = [op.frame.pointer(op.operands[1], address_space(op)), op.read(2, op.type), op.read(3, op.type)]
    on_success = _ordering(op)
    on_failure = "acquire" if on_success in ("acquire", "acq_rel") else "monotonic"
    swap = Instruction("cmpxchg", Struct((op.type.ir, I1)), operands=operands, align=op.type.ir.size)
    swap.ordering = scoped(op, f"{on_success} {on_failure}", "gpu")
    return op.builder.extract(op.builder.emit(swap), 0)


@rule("fence", allows=f"sc acq_rel acquire release {SCOPES}")
def _fence(op: Operation) -> None:
    op.expect_operands(0)
    semantics = op.choice(("sc", "acq_rel", "acquire", "release"), "acq_rel")
    _emit_fence(op, scoped(op, "seq_cst" if semantics == "sc" else semantics))


@rule("membar", allows=" ".join(_MEMBAR_SCOPES))
def _memory_barrier(op: Operation) -> None:
    op.expect_operands(0)
    _emit_fence(op, _MEMBAR_SCOPES[op.choice(_MEMBAR_SCOPES)] + "seq_cst")


def _ordering(op: Operation) -> str:
    return _ORDERINGS[op.choice(_ORDERINGS, "relaxed")]


def _emit_fence(op: Operation, ordering: str) -> None:
    op.builder.emit(Instruction("fence", ordering=ordering))
