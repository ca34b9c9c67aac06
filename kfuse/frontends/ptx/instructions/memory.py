"""Loads, stores and address conversions."""

import math
import re

from kfuse.frontends.ptx.datatypes import U64
from kfuse.frontends.ptx.instructions.rules import BITS, INTEGERS, Operation, Rules
from kfuse.frontends.ptx.syntax import SINK, Name
from kfuse.frontends.ptx.variables import ADDRESS_SPACES
from kfuse.ir.model import Instruction
from kfuse.ir.types import GENERIC, I64, PTR, SHARED, Int, Pointer, Type, Vector
from kfuse.ir.values import Value, integer

rule = Rules()

_PARAMETER_SPACES = ("param", "param::entry", "param::func")
_SPACES = ADDRESS_SPACES | {"shared::cta": SHARED}
_SCOPES = {"cta": 'syncscope("block") ', "cluster": 'syncscope("cluster") ', "gpu": 'syncscope("device") ', "sys": ""}
_LANES = {"v2": 2, "v4": 4, "v8": 8}
_EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")

SCOPES = " ".join(_SCOPES)
VECTORS = " ".join(_LANES)
_ANY_SPACE = " ".join((*_SPACES, *_PARAMETER_SPACES))
_SCALARS = f"b8 s8 u8 {BITS} {INTEGERS} f32 f64"
_HINTS = " ".join(
    (
        *("ca", "cg", "cs", "lu", "wb", "wt", "L2::cache_hint", "L2::64B", "L2::128B", "L2::256B"),
        *(f"{level}::{eviction}" for level in ("L1", "L2") for eviction in _EVICTIONS),
    )
)


def address_space(op: Operation) -> int:
    """Return the address space that the instruction's modifiers name, or the generic one."""
    name = op.choice((*_SPACES, *_PARAMETER_SPACES), "")
    return op.frame.parameter_space if name in _PARAMETER_SPACES else _SPACES.get(name, GENERIC)


def scoped(op: Operation, ordering: str, default: str | None = None) -> str:
    """Return an LLVM ordering in the instruction's scope."""
    return _SCOPES[op.choice(_SCOPES, default)] + ordering


def lane_count(op: Operation) -> int:
    return _LANES.get(op.choice(_LANES, ""), 1)


def expect_operands(op: Operation, count: int) -> None:
    """Allow for the cache policy, which is only a hint and is dropped."""
    op.expect_operands(count + 1 if op.has("L2::cache_hint") else count)


@rule("ld", f"{_SCALARS} b128", allows=f"{_ANY_SPACE} {VECTORS} {_HINTS} weak volatile cv nc")
@rule("ld", _SCALARS, allows=f"global shared shared::cta {_HINTS} relaxed acquire {SCOPES}")
@rule("ldu", f"{_SCALARS} b128", allows=f"global {VECTORS}")
def _load(op: Operation) -> None:
    expect_operands(op, 2)
    destinations, of = op.lanes(op.operands[0], lane_count(op)), _accessed_type(op)
    pointer = op.frame.pointer(op.operands[1], address_space(op))
    loaded = _emit_load(op, of, pointer, of.size) if op.used_bytes is None else _load_used_bytes(op, of, pointer)
    for lane, destination in enumerate(destinations):
        value = op.builder.extract(loaded, lane) if isinstance(of, Vector) else loaded
        op.frame.write(destination, value, signed=op.type.is_signed)


@rule("st", f"{_SCALARS} b128", allows=f"{_ANY_SPACE} {VECTORS} {_HINTS} weak volatile")
@rule("st", _SCALARS, allows=f"global shared shared::cta {_HINTS} relaxed release {SCOPES}")
def _store(op: Operation) -> None:
    expect_operands(op, 2)
    pointer, sources = op.frame.pointer(op.operands[0], address_space(op)), op.lanes(op.operands[1], lane_count(op))
    if SINK in sources:  # those lanes are not written
        for lane, source in enumerate(sources):
            if source != SINK:
                _emit_store(op, op.frame.read(source, op.type), op.builder.offset(pointer, lane * op.type.ir.size))
        return
    values = [op.frame.read(source, op.type) for source in sources]
    _emit_store(op, op.vector(op.type.ir, values) if len(values) > 1 else values[0], pointer)


@rule("prefetch prefetchu", allows=f"global local L1 L2 {' '.join(f'L2::{eviction}' for eviction in _EVICTIONS)}")
def _prefetch(op: Operation) -> None:
    """A hint, like the cache operators."""
    op.expect_operands(1)


@rule("cvta", "u32 u64", allows=f"to {_ANY_SPACE}")
def _convert_address(op: Operation) -> Value:
    op.expect_operands(2)
    builder, source = op.builder, op.operands[1]
    op.choice((*_SPACES, *_PARAMETER_SPACES))  # unlike a load, it must name a space
    specific = Pointer(address_space(op))
    before, after = (PTR, specific) if op.has("to") else (specific, PTR)
    is_variable = isinstance(source, Name) and not op.frame.register(source.text)
    address = builder.resize(op.read(1, U64 if is_variable else op.type), I64)
    pointer = builder.cast("addrspacecast", builder.cast("inttoptr", address, before), after)
    return builder.cast("ptrtoint", pointer, op.type.ir)


def _accessed_type(op: Operation) -> Type:
    return op.type.ir if lane_count(op) == 1 else Vector(lane_count(op), op.type.ir)


def _emit_load(op: Operation, of: Type, pointer: Value, align: int) -> Value:
    load = Instruction("load", of, operands=[pointer], align=align, flags=_flags(op), ordering=_ordering(op))
    load.invariant = op.has("nc") or op.opcode == "ldu"
    return op.builder.emit(load)


def _load_used_bytes(op: Operation, of: Type, pointer: Value) -> Value:
    """Read zero for the other bytes, which may lie outside the array or belong to another thread."""
    builder, whole = op.builder, Int(8 * of.size)
    result = integer(whole, 0)
    flags = f"{op.used_bytes:b}"[::-1][: of.size]  # a digit for each byte, in the order of their addresses
    for run in re.finditer("1+", flags):
        start = run.start()
        part = _emit_load(op, Int(8 * len(run[0])), builder.offset(pointer, start), math.gcd(start, of.size))
        result = builder.binary("or", result, builder.binary("shl", builder.resize(part, whole), 8 * start))
    return builder.cast("bitcast", result, of)


def _emit_store(op: Operation, value: Value, pointer: Value) -> None:
    store = Instruction("store", operands=[value, pointer], align=value.type.size)
    store.flags, store.ordering = _flags(op), _ordering(op)
    op.builder.emit(store)


def _flags(op: Operation) -> tuple[str, ...]:
    return ("volatile",) if op.has("volatile") or op.has("cv") else ()  # `.cv` fetches again each time


def _ordering(op: Operation) -> str:
    semantics = op.choice(("relaxed", "acquire", "release"), "")
    return semantics and scoped(op, "monotonic" if semantics == "relaxed" else semantics)
